"""The demo command: runs `prepare`, `train` and `evaluate` on synthetic glyphs."""

import tempfile
import time
from pathlib import Path

import torch

from episodes.draws import Augment
from episodes.loaders import open_loader
from episodes.sampler import EpisodeSampler, Shape
from episodes.visualization import render_episode
from fsl_train.checkpoint import Checkpoint
from fsl_train.evaluation.evaluate import EvalResult, evaluate
from fsl_train.runtime.process import configure_process
from fsl_train.training.train import train
from pipeline.prepare import prepare
from pipeline.sources.synthetic import draw_glyphs
from pipeline.store import Store
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import get_unique_path, open_atomically

STEPS = 400
PREVIEW_SHAPE = Shape(way=6, shot=1, query=8)


def run_demo(out: Path | None) -> tuple[EvalResult, Path]:
    """Write a store and a run to the directory `out`, and return the test's result and an image of one episode."""
    configure_process()
    output_directory = out or get_unique_path(Path("demo") / time.strftime("%Y%m%d-%H%M%S"))
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise FewshardError(f"{output_directory} already exists. Choose another --out.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        logger.info("Drawing glyphs")
        glyph_directory = Path(temporary_directory, "glyphs")
        draw_glyphs(glyph_directory)
        store = prepare("folder", [glyph_directory], output_directory / "store", kind="drawings")
    checkpoint_path = train(store, way=48, steps=STEPS, out=output_directory / "run").checkpoint
    result = evaluate(checkpoint_path)
    image_path = output_directory / "episode.png"
    _save_episode_image(store, checkpoint_path, image_path)
    return result, image_path


@torch.no_grad()
def _save_episode_image(store: Store, checkpoint_path: Path, output_path: Path) -> None:
    loader = open_loader("zarr", store, ["test"], store.preprocessing, Augment(), torch.device("cpu"))
    (batch,) = loader.batches(EpisodeSampler(store, ["test"], PREVIEW_SHAPE, 0), 0, 1, 1)
    model = Checkpoint.load(checkpoint_path).build_model()
    predictions = model(batch.support, batch.query)[0].argmax(-1)
    with open_atomically(output_path) as file:
        render_episode(batch, store.preprocessing, predictions.tolist()).save(file, "PNG")
