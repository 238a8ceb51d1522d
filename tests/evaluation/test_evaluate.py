"""The eval command: its scores, its result file, and invalid checkpoints."""

import json
import statistics
from pathlib import Path

import pytest
import torch

import fewshard
from fsl_train.models.model import FewShotModel
from pipeline.utils.errors import FewshardError
from tests.helpers.stores import GREY, RGB, make_store
from tests.references.backbones import build_reference_backbone


class CreatesFileOnUnpickling:
    def __reduce__(self):
        return Path("executed").touch, ()


@torch.no_grad()
def test_accuracies_match_reference_loop(store, checkpoint):
    options = {"way": 3, "shot": 2, "query": 4, "seed": 7}
    result = fewshard.evaluate(checkpoint, episodes=30, precision="fp32", **options)
    network = build_reference_backbone(fewshard.load_model(checkpoint).backbone)
    expected = []
    for batch in fewshard.episodes(store, "test", steps=30, **options):
        prototypes = torch.stack([network(images).flatten(1).mean(0) for images in batch.support[0]])
        predictions = torch.cdist(network(batch.query[0]).flatten(1), prototypes).argmin(1)
        expected.append(100 * (predictions == batch.query_labels[0]).double().mean().item())
    assert len(set(expected)) > 1
    assert result.accuracies == pytest.approx(expected)
    assert result.accuracy == pytest.approx(statistics.mean(expected))
    assert result.ci95 == pytest.approx(2.0452 * statistics.stdev(expected) / 30**0.5, rel=1e-4)  # t(29)
    saved_fields = json.loads(result.saved.read_text())
    assert saved_fields["accuracies"] == result.accuracies
    assert saved_fields["fingerprint"] == store.fingerprint


def test_each_image_is_embedded_once(store, checkpoint, monkeypatch):
    batch_sizes = []
    embed_images = FewShotModel.embed_images

    def record_batch_size(model, images):
        batch_sizes.append(len(images))
        return embed_images(model, images)

    monkeypatch.setattr(FewShotModel, "embed_images", record_batch_size)
    fewshard.evaluate(checkpoint, episodes=500)
    assert sum(batch_sizes) == len(store.get_rows("test"))


def test_existing_result_file_is_not_overwritten(checkpoint):
    first = fewshard.evaluate(checkpoint, episodes=5, seed=1)
    second = fewshard.evaluate(checkpoint, episodes=5, seed=2)
    assert json.loads(first.saved.read_text())["seed"] == 1
    assert json.loads(second.saved.read_text())["seed"] == 2
    with pytest.raises(FewshardError, match="already exists"):
        fewshard.evaluate(checkpoint, out=first.saved)


def test_checkpoint_preprocessing_is_applied_to_other_store(checkpoint, tmp_path):
    other_store = make_store(tmp_path / "larger", preprocessing=GREY.replace(size=40, resize=40, resample="nearest"))
    expected = fewshard.evaluate(checkpoint, episodes=20)
    actual = fewshard.evaluate(checkpoint, other_store, episodes=20)
    assert actual.accuracies == expected.accuracies
    assert actual.preprocessing == RGB.to_dict()
    assert actual.fingerprint == other_store.fingerprint != expected.fingerprint


@pytest.mark.parametrize("fault", ["truncated", "bit flip", "other format", "executable pickle", "newer version"])
def test_invalid_checkpoint_is_rejected_by_name(checkpoint, fault):
    path = Path("invalid.pt")
    content = bytearray(checkpoint.read_bytes())
    middle = len(content) // 2
    match fault:
        case "truncated":
            path.write_bytes(content[:middle])
        case "bit flip":
            content[middle] ^= 1
            path.write_bytes(content)
        case "other format":
            torch.save({"weight": 1}, path)
        case "executable pickle":
            torch.save(CreatesFileOnUnpickling(), path)
        case "newer version":
            torch.save({**torch.load(checkpoint, weights_only=True), "format_version": 99}, path)
    with pytest.raises(FewshardError, match=r"invalid\.pt (is corrupt|has format version 99)"):
        fewshard.evaluate(path)
    assert not Path("executed").exists()
