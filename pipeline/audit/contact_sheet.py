"""Renders titled strips of stored images into one contact sheet."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipeline.images.codec import to_pil_image

# In pixels.
CELL_SIZE = 84
MARGIN = 4
TITLE_HEIGHT = 20
FONT_SIZE = 13

MIN_COLUMNS = 5
MAX_TITLE_LENGTH = 120


def render_contact_sheet(strips: Sequence[tuple[str, Sequence[np.ndarray]]]) -> Image.Image:
    """Render `strips` from top to bottom. Each is a title and a sequence of uint8 [size, size, channels] images."""
    column_count = max(MIN_COLUMNS, *(len(images) for _, images in strips))
    column_width = CELL_SIZE + MARGIN
    strip_height = TITLE_HEIGHT + CELL_SIZE
    sheet = Image.new("RGB", (column_count * column_width + MARGIN, len(strips) * strip_height + MARGIN), "#eeeeee")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(FONT_SIZE)
    for strip_index, (title, images) in enumerate(strips):
        top = strip_index * strip_height
        draw.text((MARGIN, top + MARGIN), " ".join(title.split())[:MAX_TITLE_LENGTH], "black", font)
        for column, pixels in enumerate(images):
            resample = Image.Resampling.NEAREST if len(pixels) < CELL_SIZE else Image.Resampling.BICUBIC
            cell = to_pil_image(pixels).resize((CELL_SIZE, CELL_SIZE), resample)
            sheet.paste(cell, (MARGIN + column * column_width, top + TITLE_HEIGHT))
    return sheet
