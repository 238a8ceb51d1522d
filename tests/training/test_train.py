"""The public `train`: creating a run on a tiny store."""

from pathlib import Path

import pytest
import torch

import fewshard
from fsl_train.models.methods import METHODS
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import hold_lock
from tests.helpers.runs import assert_same_run, load_weights, read_run_metrics
from tests.helpers.stores import make_store


class AdaptingHead(fewshard.Method):
    """Takes one gradient step on the prototypes, as MAML-style heads do."""

    def forward(self, support, query, mask=None):
        with torch.enable_grad():
            prototypes = support.mean(2) + torch.zeros((), requires_grad=True)
            inner_loss = (support.flatten(1, 2) @ prototypes.mT).logsumexp(-1).mean()
            (gradient,) = torch.autograd.grad(inner_loss, prototypes, create_graph=self.training)
        return query @ (prototypes - gradient).mT


def test_one_step_writes_complete_run_directory(store):
    result = fewshard.train(store, steps=1)
    assert result.run.parent == Path("runs")
    assert result.steps == 1
    assert {"best.pt", "last.pt", "recipe.toml", "metrics.jsonl"} <= {path.name for path in result.run.iterdir()}
    assert torch.load(result.checkpoint, weights_only=True)["store"]["fingerprint"] == store.fingerprint
    for split in ("train", "val"):
        assert {"loss", "accuracy"} <= read_run_metrics(result.run, split)[0].keys()


def test_run_depends_on_seed_and_not_on_global_generator(store):
    rng_state = torch.get_rng_state()
    first = fewshard.train(store, steps=4, seed=1)
    assert torch.equal(rng_state, torch.get_rng_state())
    torch.manual_seed(123)
    same_seed = fewshard.train(store, steps=4, seed=1)
    other_seed = fewshard.train(store, steps=4, seed=2)
    assert len({first.run, same_seed.run, other_seed.run}) == 3
    assert_same_run(first.run, same_seed.run)
    assert read_run_metrics(first.run, "train") != read_run_metrics(other_seed.run, "train")


def test_existing_run_is_neither_overwritten_nor_opened_twice(store):
    result = fewshard.train(store, steps=2, out="run")
    contents = {path: path.read_bytes() for path in result.run.iterdir() if path.name != ".lock"}
    with pytest.raises(FewshardError, match="already exists"):
        fewshard.train(store, steps=2, out="run")
    with hold_lock(Path("run/.lock"), Path("run")), pytest.raises(FewshardError, match="Another command"):
        fewshard.train(out="run", resume=True)
    assert fewshard.train(out="run", resume=True) == result
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_init_inherits_weights_and_trained_classes(store, tmp_path):
    parent = fewshard.train(store, backbone="conv4", steps=2)
    other_store = make_store(tmp_path / "other", {"train": [8] * 3, "val": [6] * 4}, seed=5)
    child = fewshard.train(other_store, method="protonet", steps=1, init=parent.checkpoint, settings={"lr": 1e-12})
    name = "backbone.1.conv.weight"
    torch.testing.assert_close(load_weights(child.checkpoint)[name], load_weights(parent.checkpoint)[name])
    with pytest.raises(FewshardError, match="trained on 6 of the 6 train classes"):
        fewshard.evaluate(child.checkpoint, store, split="train")
    with pytest.raises(FewshardError, match=r"does not fit.*Add --backbone conv4"):
        fewshard.train(store, backbone="conv6", steps=1, init=parent.checkpoint)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shot": 4, "query": 5}, "needs 9 images"),
        ({"way": 7}, "needs 7 classes"),
        ({"test_way": 5}, "Validation.*needs 5 classes"),
        ({"loader": "tfrecord"}, "Unknown loader"),
        ({"device": "cuda:99"}, "no device"),
        ({"steps": 0}, "from 1 to"),
        ({"steps": 10**400}, "from 1 to"),
        ({"settings": {"steps": 10**400}}, "less than or equal"),
        ({"episodes": 0}, "episodes"),
        ({"settings": {"images.size": 4}}, "cannot take 4 px"),
        ({"method": "ctm", "way": 4, "test_way": 3}, "only at the way"),
        ({"method": "proxynet", "shot": 2, "settings": {"test.shot": 1}}, "only at the shot"),
    ],
)
def test_invalid_options_are_rejected_before_run_directory_is_created(store, options, message):
    with pytest.raises(FewshardError, match=message):
        fewshard.train(store, **options)
    assert not Path("runs").exists()


def test_head_with_inner_gradient_step_trains(store, monkeypatch):
    monkeypatch.setitem(METHODS.added, "adapting", AdaptingHead)
    lines = read_run_metrics(fewshard.train(store, method="adapting", steps=30).run, "train")
    assert lines[-1]["loss"] < lines[0]["loss"]
