"""Tests of freeze, and of loading, evaluating and training on its episode files and episode shards."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fewshard
from episodes.episode_file import EpisodeFileSampler, open_episode_file
from fsl_train.training import trainer
from pipeline.utils.errors import FewshardError
from tests.helpers.loaders import SOURCE_CROP, TAR_LOADERS, create_loader
from tests.helpers.runs import assert_same_run
from tests.helpers.stores import make_store

pytestmark = pytest.mark.usefixtures("small_shards")

SHAPE_OPTIONS = {"way": 3, "shot": 2, "query": 2}


@pytest.mark.parametrize("tar_loader", [None, *TAR_LOADERS])
def test_frozen_evaluation_matches_live_evaluation(default_store, tar_loader):
    """Test an episode file if `tar_loader` is None, and otherwise episode shards without their store."""
    with_images = tar_loader is not None
    loader = tar_loader or "auto"
    frozen_path = "frozen {1,2}#"  # has characters that are special in URLs and in webdataset's paths
    options = {"episodes": 30, "seed": 4, **SHAPE_OPTIONS}
    checkpoint = fewshard.train(method="protonet", steps=3).checkpoint
    expected = fewshard.evaluate(checkpoint, loader=loader, **options)
    fewshard.freeze(out=frozen_path, with_images=with_images, **options)
    if with_images:
        shutil.rmtree("stores")
    actual = fewshard.evaluate(checkpoint, frozen=frozen_path, loader=loader)
    assert len(set(expected.accuracies)) > 1
    assert actual.accuracies == expected.accuracies
    assert actual.seed == 4
    assert actual.fingerprint == expected.fingerprint
    assert actual.loss == pytest.approx(expected.loss, rel=1e-6)


@pytest.mark.parametrize("loader", TAR_LOADERS)
@pytest.mark.parametrize(("first_id", "rank_slice"), [(0, slice(None)), (7, slice(1, 3))])
def test_shard_batches_match_store_batches_from_any_episode_with_wraparound(store, loader, first_id, rank_slice):
    fewshard.freeze(store, split="train", episodes=11, out="shards", with_images=True, **SHAPE_OPTIONS)
    sampler = EpisodeFileSampler(open_episode_file("shards"), store)
    assert len(sampler.store.manifest.episodes) > 2
    shard_batches = create_loader(loader, sampler.store, SOURCE_CROP).batches(sampler, first_id, 8, 3, rank_slice)
    store_batches = create_loader(loader, store, SOURCE_CROP).batches(sampler, first_id, 8, 3, rank_slice)
    for actual, expected in zip(shard_batches, store_batches, strict=True):
        assert torch.equal(actual.images, expected.images)


def test_training_on_episode_file_matches_live_training(default_store):
    fewshard.freeze(split="train", episodes=40, seed=3, out="train.npz", **SHAPE_OPTIONS)
    actual = fewshard.train(frozen="train.npz", steps=12, episodes=2)
    expected = fewshard.train(seed=3, steps=12, episodes=2, **SHAPE_OPTIONS)
    assert_same_run(actual.run, expected.run)


@pytest.mark.parametrize("loader", TAR_LOADERS)
def test_resumed_training_on_shards_without_store_matches_live_training(default_store, loader, monkeypatch):
    options = {"steps": 6, "episodes": 2, "loader": loader}
    expected = fewshard.train(method="protonet", test_way=3, settings={"test.query": 2}, **SHAPE_OPTIONS, **options)
    for split in ("train", "val"):
        fewshard.freeze(split=split, episodes=20, out=split, with_images=True, **SHAPE_OPTIONS)
    shutil.rmtree("stores")

    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer.Trainer, "_validate_model", lambda *_: 1 / 0)
        fewshard.train(frozen=["train", "val"], out="interrupted", **options)
    assert_same_run(fewshard.train(out="interrupted", resume=True).run, expected.run)

    unvalidated = fewshard.train(frozen="train", **options)
    assert unvalidated.validation is None
    assert unvalidated.checkpoint.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--ckpt", "run", "--frozen", "test", "--store", "other"], "frozen from another store"),
        (["eval", "--ckpt", "run", "--frozen", "test", "--way", 2], "frozen with --way 3"),
        (["eval", "--ckpt", "run", "--frozen", "test", "--episodes", 6], "holds only 5"),
        (["eval", "--ckpt", "run", "--frozen", "train"], "was trained on"),
        (["eval", "--ckpt", "run", "--frozen", "other"], "Pass it to --store"),
        (["eval", "--ckpt", "run", "--store", "train"], "it to --frozen"),
        (["eval", "--ckpt", "run", "--frozen", "run/best.pt"], "not an episode file"),
        (["train", "--frozen", "test"], "never trained or selected on"),
        (["train", "--frozen", "train", "--steps", 6], "--steps to about 5"),
        (["train", "--frozen", "train", "--steps", 2, "--loader", "zarr"], "no pixel array"),
        (["train", "--frozen", "train", "--steps", 2, "--method", "baseline++"], "exactly one stage"),
        (["train", "--repeat"], "no effect"),
        (["train", "--resume", "--out", "run", "--frozen", "train"], "another --frozen"),
        (["freeze", "--out", "test"], "already exists"),
        (["freeze", "--out", "new", "--way", 2, "--query", 1, "--episodes", 10**9], "at most"),
    ],
)
def test_cli_rejects_invalid_frozen_episode_arguments(default_store, cli, arguments, message):
    make_store(Path("other"), seed=1)
    fewshard.train(steps=1, out="run")
    fewshard.freeze(split="train", episodes=5, out="train", with_images=True, **SHAPE_OPTIONS)
    fewshard.freeze(split="test", episodes=5, out="test", **SHAPE_OPTIONS)
    exit_code, _, stderr = cli(*arguments)
    assert exit_code == 1
    assert message in stderr


def test_repeat_allows_more_steps_than_frozen_episodes(default_store, cli):
    exit_code, _, _ = cli("freeze", "--split", "train", "--query", 1, "--episodes", 2, "--out", "train.npz")
    assert exit_code == 0
    _, stdout, _ = cli("train", "--frozen", "train.npz", "--method", "protonet", "--steps", 5, "--repeat", "--json")
    assert json.loads(stdout)["steps"] == 5


def test_freeze_estimates_shard_size_and_checks_disk_space(store, capsys, monkeypatch):
    written_bytes = fewshard.freeze(store, out="shards", episodes=400, with_images=True, **SHAPE_OPTIONS).bytes
    estimated_bytes = 1e6 * float(re.search(r"about (\d+) MB", capsys.readouterr().err)[1])
    assert 0.9 * written_bytes < estimated_bytes < 1.2 * written_bytes
    disk_usage = shutil.disk_usage(".")._replace(free=written_bytes // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    with pytest.raises(FewshardError, match="MB free"):
        fewshard.freeze(store, out="more-shards", episodes=400, with_images=True, **SHAPE_OPTIONS)


def test_documented_third_party_readers_read_frozen_episodes(store):
    shutil.copytree(store.path, "stores/miniimagenet")
    fewshard.freeze(out="test.npz", **SHAPE_OPTIONS)
    fewshard.freeze(out="test-shards", episodes=2, with_images=True, **SHAPE_OPTIONS)
    page = (Path(fewshard.__file__).parent / "docs" / "frozen.md").read_text()
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)

    (batch,) = fewshard.episodes(split="test", steps=1, **SHAPE_OPTIONS)
    assert namespace["labels"].tolist() == namespace["about"]["labels"] == batch.labels[0].tolist()
    expected_sizes = [tuple(size) for size in store.source_sizes[batch.rows[0]]]
    assert [image.size for image in namespace["pictures"]] == expected_sizes
    red_channel = (namespace["pixels"][..., 0] / 255 - store.preprocessing.mean[0]) / store.preprocessing.std[0]
    assert np.allclose(red_channel, batch.images[0, :, 0], atol=1e-5)
