"""The demo's synthetic dataset."""

from pathlib import Path

import numpy as np

from pipeline.prepare import prepare
from pipeline.sources import synthetic
from pipeline.store.readers import PixelReader
from tests.helpers.layouts import read_directory_contents


def test_glyphs_are_seeded_and_prepare_as_drawings(monkeypatch):
    monkeypatch.setattr(synthetic, "CLASS_COUNTS", {"train": 10, "val": 2, "test": 2})
    for name, seed in {"first": 0, "same-seed": 0, "other-seed": 1}.items():
        synthetic.draw_glyphs(Path(name), seed)
    contents = read_directory_contents(Path("first"))
    assert read_directory_contents(Path("same-seed")) == contents
    assert read_directory_contents(Path("other-seed")) != contents

    store = prepare("folder", [Path("first")], kind="drawings")
    assert store.preprocessing.mean == (1,)
    assert store.preprocessing.std == (-1,)
    assert store.get_variant()["kind"] == "drawings"
    pixels = PixelReader(store, ["train"]).read(np.array(store.get_rows("train")))
    assert pixels.shape == (200, 28, 28, 1)
    assert np.median(pixels) == 255

    vectors = pixels.reshape(10, 20, -1) / 255
    predicted = ((vectors[:, 1:, None] - vectors[:, 0]) ** 2).sum(-1).argmin(-1)  # one-shot nearest neighbour
    accuracy = (predicted == np.arange(10)[:, None]).mean()
    assert 0.2 < accuracy < 0.8  # learnable, and not trivial
