"""Renders an episode's model inputs as one image."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from episodes.batch import Batch
from pipeline.images.codec import to_pil_image
from pipeline.images.preprocessing import Preprocessing

# Sizes are in pixels.
CELL_SIZE = 84
CELL_GAP = 10
CELL_STRIDE = CELL_SIZE + CELL_GAP
MARGIN = 3 * CELL_GAP  # to the left of the support images, and again to the left of the queries
HEADER_HEIGHT = 28
BORDER_WIDTH = 3
FONT_SIZE = 15

BACKGROUND_COLOR = "#eeeeee"
CORRECT_COLOR = "#2e7d32"
INCORRECT_COLOR = "#d32f2f"

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def denormalize_images(images: torch.Tensor, preprocessing: Preprocessing) -> np.ndarray:
    """Undo the normalisation of `preprocessing` on `images` [n, C, H, W], and return uint8 [n, H, W, C]."""
    mean = torch.tensor(preprocessing.mean)
    std = torch.tensor(preprocessing.std)
    pixels = (images.cpu().permute(0, 2, 3, 1) * std + mean) * 255
    return pixels.round().clamp(0, 255).byte().numpy()


def render_episode(batch: Batch, preprocessing: Preprocessing, predictions: Sequence[int] = ()) -> Image.Image:
    """Render the first episode of `batch`, with one row per class: its support images, then its queries.

    `preprocessing` gives the normalisation to undo. `predictions`, one label per query, add coloured borders.
    """
    pixels = denormalize_images(batch.images[0], preprocessing)
    labels = batch.labels[0].tolist()
    support_count = batch.way * batch.shot
    width = len(labels) // batch.way * CELL_STRIDE + 2 * MARGIN
    height = batch.way * CELL_STRIDE + HEADER_HEIGHT
    canvas = Image.new("RGB", (width, height), BACKGROUND_COLOR)
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(FONT_SIZE)
    _draw_header(draw, font, batch.shot, has_predictions=bool(predictions))
    next_columns = [0] * batch.way
    for index, label in enumerate(labels):
        is_query = index >= support_count
        left = (2 * MARGIN if is_query else MARGIN) + next_columns[label] * CELL_STRIDE
        top = HEADER_HEIGHT + label * CELL_STRIDE
        next_columns[label] += 1
        draw.text((MARGIN / 2, top + CELL_SIZE / 2), str(label + 1), "black", font, anchor="mm")
        canvas.paste(to_pil_image(pixels[index]).resize((CELL_SIZE, CELL_SIZE), Image.Resampling.NEAREST), (left, top))
        if predictions and is_query:
            _draw_prediction(draw, font, left, top, predictions[index - support_count], label)
    return canvas


def _draw_header(draw: ImageDraw.ImageDraw, font: Font, shot: int, has_predictions: bool) -> None:
    query_title = "queries: green if right, red with the class chosen" if has_predictions else "queries"
    draw.text((MARGIN, 5), "support", "black", font)
    draw.text((2 * MARGIN + shot * CELL_STRIDE, 5), query_title, "black", font)


def _draw_prediction(draw: ImageDraw.ImageDraw, font: Font, left: int, top: int, prediction: int, label: int) -> None:
    """Draw a border around the cell at (`left`, `top`), and write `prediction` in it if that differs from `label`."""
    extent = CELL_SIZE + BORDER_WIDTH - 1
    border = (left - BORDER_WIDTH, top - BORDER_WIDTH, left + extent, top + extent)
    draw.rectangle(border, outline=CORRECT_COLOR if prediction == label else INCORRECT_COLOR, width=BORDER_WIDTH)
    if prediction != label:
        draw.text((left + 3, top), str(prediction + 1), INCORRECT_COLOR, font)
