"""Generates a small dataset of synthetic handwritten characters, so that fewshard can be tried with no download."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASS_COUNTS = {"train": 200, "val": 30, "test": 30}
IMAGES_PER_CLASS = 20
IMAGE_SIZE = 84
# Standard deviations of the noise between images of one class. A glyph's coordinates span -1 to 1.
POINT_JITTER = 0.08
STROKE_JITTER = 0.05
SLANT_JITTER = 0.1
SHIFT_JITTER = 0.09

# The cubic Bernstein polynomials at 14 points along a curve: [14, 4].
_CURVE_POSITIONS = np.linspace(0, 1, 14)[:, None]
_BEZIER_BASIS = (
    np.array([1, 3, 3, 1]) * _CURVE_POSITIONS ** np.arange(4) * (1 - _CURVE_POSITIONS) ** np.arange(3, -1, -1)
)


def draw_glyphs(output_directory: Path, seed: int = 0) -> None:
    """Write <split>/<class>/NN.png under `output_directory`, as a function of `seed`.

    A class is two to four cubic Bézier curves, in black on white.
    """
    rng = np.random.default_rng(seed)
    splits = [split for split, class_count in CLASS_COUNTS.items() for _ in range(class_count)]
    for class_index, split in enumerate(splits):
        stroke_count = rng.integers(2, 5)
        strokes = rng.uniform(-1, 1, (stroke_count, 4, 2))
        class_directory = output_directory / split / f"glyph{class_index:03d}"
        class_directory.mkdir(parents=True, exist_ok=True)
        for image_index in range(IMAGES_PER_CLASS):
            _render_glyph(strokes, rng).save(class_directory / f"{image_index:02d}.png", compress_level=1)


def _render_glyph(strokes: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Render the control points `strokes`, [strokes, 4, 2], with noise from `rng`."""
    points = rng.normal(strokes, POINT_JITTER) + rng.normal(0, STROKE_JITTER, (len(strokes), 1, 2))
    points = points @ rng.normal(np.eye(2), SLANT_JITTER) + rng.normal(0, SHIFT_JITTER, 2)
    line_width = int(rng.integers(3, 5))
    image = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), "white")
    canvas = ImageDraw.Draw(image)
    for curve in (_BEZIER_BASIS @ points * 0.42 + 0.5) * IMAGE_SIZE:
        canvas.line(curve.ravel().tolist(), fill="black", width=line_width)
    return image
