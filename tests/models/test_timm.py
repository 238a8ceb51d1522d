"""Tests of timm backbones, with real weights from the Hugging Face Hub."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fewshard
from fsl_train.checkpoint import Checkpoint
from fsl_train.models.backbones.timm import DEFAULT_PRETRAINED_BACKBONE, TimmBackbone, get_native_arguments
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.training import memory
from pipeline.utils.errors import FewshardError
from tests.helpers.examples import UNEVEN_CLASS_SIZES, write_photos
from tests.helpers.runs import assert_same_run
from tests.helpers.stores import make_store

timm = pytest.importorskip("timm")
RESNET = "timm/resnet18.a1_in1k"
SMALL_SETTINGS = {"images.size": 32, "precision": "fp32"}


def test_embeddings_match_timm_with_its_preprocessing():
    paths = write_photos("support", {"a": 2, "b": 1})
    for path in paths:
        Image.open(path).resize((333, 250)).save(path)
    network = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        expected = network(torch.stack([transform(Image.open(path)) for path in paths]))
    actual = fewshard.Classifier(backbone=RESNET, precision="fp32").fit("support").support_set.embeddings
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_predict_eval_and_export_need_no_checkpoint_and_warn_of_pretraining(store, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    queries = write_photos("support", UNEVEN_CLASS_SIZES)[:2]
    flags = ["--backbone", RESNET, "--json"]
    commands = [
        ["predict", "--support", "support", *queries],
        ["eval", "--support", "support"],
        ["eval", "--store", store.path, "--way", 2, "--shot", 1, "--query", 1, "--episodes", 2],
        ["export", "--support", "support", "--out", "model.onnx"],
    ]
    assert all("Outside data" in json.loads(cli(*command, *flags)[1])["notes"][0] for command in commands)
    page = (Path(fewshard.__file__).parent / "docs" / "export.md").read_text()
    namespace = {}
    Image.open(queries[0]).save("new.jpg", "PNG")
    exec(page.split("```python\n")[1].split("```")[0], namespace)
    expected = fewshard.Classifier(backbone=RESNET, precision="fp32").fit("support").predict_proba(queries[0])
    assert isinstance(namespace["session"], onnxruntime.InferenceSession)
    assert np.allclose(namespace["probabilities"], expected, atol=0.02)


def test_fine_tuning_starts_from_pretrained_weights_and_its_checkpoint_needs_no_download(store, monkeypatch):
    run = fewshard.train(store, backbone=RESNET, steps=2, settings=SMALL_SETTINGS)
    pretrained = Checkpoint.from_pretrained(RESNET)
    fine_tuned = Checkpoint.load(run.checkpoint)
    differences = [float((fine_tuned.weights[name] - value).abs().max()) for name, value in pretrained.weights.items()]
    assert 0 < max(differences) < 1e-3
    assert fine_tuned.recipe.images.resample == "bicubic"
    monkeypatch.setattr(TimmBackbone, "load_pretrained_weights", lambda _: pytest.fail("downloaded the weights"))
    assert fewshard.evaluate(run.checkpoint, episodes=2).outside_data


def test_frozen_backbone_embeds_every_image_once_across_commands(store, monkeypatch):
    batch_sizes = []
    compute_features = FewShotModel.compute_features

    def record_batch_size(model, images):
        batch_sizes.append(len(images))
        return compute_features(model, images)

    settings = {
        **SMALL_SETTINGS,
        "freeze_backbone": True,
        "augment.flip": False,
        "lr": 0.01,
        "options.learn_scale": True,
    }
    options = {"backbone": RESNET, "steps": 10, "settings": settings}
    with monkeypatch.context() as patch:
        patch.setattr(FewShotModel, "compute_features", record_batch_size)
        cached_run = fewshard.train(store, **options)
        result = fewshard.evaluate(cached_run.checkpoint, episodes=20)
        assert sum(size for size in batch_sizes if size > 2) == store.class_starts[-1]  # the rest are memory probes
        batch_sizes.clear()
        assert_same_run(fewshard.train(store, **options).run, cached_run.run)
        assert fewshard.evaluate(cached_run.checkpoint, episodes=20).accuracies == result.accuracies
        assert max(batch_sizes) <= 2
    for path in Path("cache/features").iterdir():
        if not path.suffix:  # corrupt the cached features
            path.write_bytes(bytes(path.stat().st_size))
    assert fewshard.evaluate(cached_run.checkpoint, episodes=20).accuracies == result.accuracies
    for module in ("training.trainer", "evaluation.scoring"):
        monkeypatch.setattr(f"fsl_train.{module}.should_cache_features", lambda *_: False)
    uncached_run = fewshard.train(store, **options)
    actual, expected = (Checkpoint.load(run.checkpoint).weights for run in (uncached_run, cached_run))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert fewshard.evaluate(uncached_run.checkpoint, episodes=20).accuracy == pytest.approx(result.accuracy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "timm/nope"}, "no pretrained model"),
        ({"backbone": "timm/resnet18.nope"}, "no pretrained model"),
        ({"backbone": "timm/local-dir:/tmp/model"}, "no pretrained model"),
        ({"backbone": RESNET, "settings": {"freeze_backbone": True}}, "nothing to train"),
        ({"method": "frn", "settings": {"freeze_backbone": True}}, "random weights"),
    ],
)
def test_train_rejects_invalid_backbone_options(store, options, message):
    with pytest.raises(FewshardError, match=message):
        fewshard.train(store, **options)


def test_timm_backbone_passes_conformance_checks_with_feature_maps():
    assert not any(fewshard.check("frn", RESNET, 64).values())


def test_failed_download_reports_underlying_error(monkeypatch):
    create_model = timm.create_model

    def create_model_or_overflow(*arguments, pretrained=False, **options):
        if pretrained:
            raise OverflowError("timeout is too large")
        return create_model(*arguments, **options)

    monkeypatch.setattr(timm, "create_model", create_model_or_overflow)
    with pytest.raises(FewshardError, match="OverflowError: timeout is too large"):
        fewshard.Classifier(backbone=RESNET)


@pytest.mark.parametrize(
    ("name", "reference_name", "arguments"),
    [
        ("vit_small_patch16_dinov3.lvd1689m", None, {"global_pool": "token", "img_size": 32}),
        ("vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224.openai", {"img_size": 32}),
        ("vit_xsmall_patch16_clip_224.tinyclip_yfcc15m", None, {"img_size": 32}),
        ("fastvit_mci0.apple_mclip", None, {}),
    ],
)
@torch.no_grad()
def test_model_returns_native_embedding_unless_recipe_disables_it(store, name, reference_name, arguments):
    recipe = resolve_recipe(RecipeOverrides(backbone=f"timm/{name}", settings=SMALL_SETTINGS), store)
    images = torch.randn(2, 3, 32, 32)
    network = timm.create_model(reference_name or name, **arguments).eval()
    embeddings = []
    for model in (FewShotModel(recipe), FewShotModel(recipe.replace(native_embedding=False))):
        model.backbone.network.load_state_dict(network.state_dict(), strict=False)
        embeddings.append(model.eval().embed_images(images))
    torch.testing.assert_close(embeddings[0], network(images))
    assert embeddings[0].shape != embeddings[1].shape or not torch.allclose(*embeddings, atol=1e-3)


@pytest.mark.parametrize("name", [RESNET, DEFAULT_PRETRAINED_BACKBONE, "timm/vit_base_patch16_clip_224.openai_ft_in1k"])
def test_other_models_need_no_native_arguments(name):
    assert get_native_arguments(name) == {}


def test_transformer_checkpoints_per_block_with_equal_gradients(store):
    recipe = resolve_recipe(RecipeOverrides(backbone=DEFAULT_PRETRAINED_BACKBONE, settings={"images.size": 56}), store)
    model = FewShotModel(recipe).train()
    images = torch.randn(2, 3, 56, 56)
    probe_images = torch.randn(2 * memory.PROBE_IMAGE_COUNT, 3, 56, 56)
    kept_bytes, recomputed_bytes = memory._measure_backbone_bytes(model, probe_images)
    assert recomputed_bytes < kept_bytes / 5
    gradients = []
    for gradient_checkpointing, expected_call_count in ((False, 1), (True, 2)):
        model.gradient_checkpointing = gradient_checkpointing
        calls = []
        with model.backbone.network.blocks[0].register_forward_pre_hook(lambda *_, calls=calls: calls.append(1)):
            gradients.append(torch.autograd.grad(model.embed_images(images)[:, 0].sum(), list(model.parameters())))
        assert len(calls) == expected_call_count
    torch.testing.assert_close(*gradients)


def test_sweep_reports_its_conditions_in_every_format(tmp_path):
    store = make_store(tmp_path / "cub", dataset="cub")
    store.manifest.replace(source=store.manifest.source.replace(partial="14 of 200 classes")).write(store.path)
    cell = "steps = 1\nimages.size = 32\neval.episodes = 2\nflip_average = true"
    Path("grid.toml").write_text(f'[cell]\n{cell}\n[axes]\nbackbone = ["{RESNET}", "conv4"]')
    result = fewshard.sweep("grid.toml", stores=str(store.path))
    for name in ("results.md", "results.tex", "results.csv", "sweep.json"):
        text = (result.out / name).read_text()
        assert all(phrase in text for phrase in ("Outside data", "Test-time augmentation", "14 of 200 classes"))
    assert [cell.conditions["outside_data"] for cell in result.cells] == [True, False]
