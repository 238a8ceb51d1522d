"""Renders `predict --picture`: query images beside their nearest examples."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont

from fsl_train.inference.classifier import Classifier, ScoredImage
from pipeline.images.codec import to_pil_image
from pipeline.inputs import DecodeResult, ImageInput, decode_images, get_input_name
from pipeline.utils.text import make_printable

NEIGHBOR_COUNT = 5  # examples beside each query
MAX_CAPTION_LENGTH = 20  # characters in a line
# In pixels.
CELL_SIZE = 128
CAPTION_HEIGHT = 36
MARGIN = 10
FONT_SIZE = 12
COLUMN_WIDTH = CELL_SIZE + MARGIN
ROW_HEIGHT = CELL_SIZE + CAPTION_HEIGHT


def render_nearest_examples(
    classifier: Classifier, queries: Sequence[ScoredImage], captions: Sequence[str], example_files: Iterable[ImageInput]
) -> Image.Image:
    """Return an image with a row for each of `queries` and its entry of `captions`.

    The row continues with the `example_files` whose embeddings in `classifier` have the largest cosines with its own.
    """
    support_set = classifier.support_set
    file_by_name = {get_input_name(file, 0): file for file in example_files}
    unit_vectors = F.normalize(support_set.embeddings.flatten(1).float())
    neighbor_count = min(NEIGHBOR_COUNT, len(unit_vectors))
    width = (1 + neighbor_count) * COLUMN_WIDTH + 3 * MARGIN
    canvas = Image.new("RGB", (width, len(queries) * ROW_HEIGHT + MARGIN), "white")
    font = ImageFont.load_default(FONT_SIZE)

    def draw_cell(image: DecodeResult, label: str, left: int, top: int) -> None:
        if image.pixels is not None:
            canvas.paste(to_pil_image(image.pixels).resize((CELL_SIZE, CELL_SIZE)), (left, top))
        lines = (" ".join(make_printable(line).split())[:MAX_CAPTION_LENGTH] for line in (label, Path(image.name).name))
        ImageDraw.Draw(canvas).text((left, top + CELL_SIZE + 2), "\n".join(lines), "black", font, spacing=2)

    for row, (query, caption) in enumerate(zip(queries, captions, strict=True)):
        assert query.embedding is not None
        top = MARGIN + row * ROW_HEIGHT
        draw_cell(query.image, caption, MARGIN, top)
        indices = (unit_vectors @ query.embedding.flatten().float()).topk(neighbor_count).indices.tolist()
        files = (file_by_name[support_set.names[index]] for index in indices)
        neighbors = decode_images(files, classifier.preprocessing)
        for column, (index, image) in enumerate(zip(indices, neighbors, strict=True), start=1):
            draw_cell(image, str(support_set.labels[index]), 3 * MARGIN + column * COLUMN_WIDTH, top)
    return canvas
