"""Small stores of generated images, written by the real writer, and a way to edit their manifests."""

import io
import json

import numpy as np
from PIL import Image

from pipeline.images.codec import read_image
from pipeline.images.preprocessing import Preprocessing
from pipeline.store import Store
from pipeline.store.manifest import MANIFEST_FILE, SourceMetadata
from pipeline.store.writer import StoreWriter
from pipeline.utils.checksums import compute_json_digest

RGB = Preprocessing(size=24, resize=24, channels=3, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
GREY = Preprocessing(size=24, resize=24, channels=1, mean=(1.0,), std=(-1.0,))
CLASS_SIZES = {"train": [8] * 6, "val": [6] * 4, "test": [6] * 4}


def generate_encoded_image(rng, size, mode="RGB", image_format="PNG"):
    """Return a file of `size`, `mode` and `image_format` with blobs from `rng`, which a wrong crop or flip changes."""
    coarse_pixels = rng.integers(0, 256, (6, 6, 3), np.uint8)
    image = Image.fromarray(coarse_pixels).resize(size, Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    image.convert(mode).save(buffer, image_format)
    return buffer.getvalue()


def make_store(directory, class_sizes=CLASS_SIZES, preprocessing=RGB, dataset="folder", size_range=(18, 70), seed=0):
    """Write a store of JPEG and PNG images, in colour and greyscale, into `directory`, and return it.

    `class_sizes` lists the splits in order. Widths and heights are sampled from the inclusive range `size_range`.
    """
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    writer = StoreWriter(directory, preprocessing, sum(map(sum, class_sizes.values())))
    for split, image_counts in class_sizes.items():
        for class_index, image_count in enumerate(image_counts):
            class_name = f"{split}{class_index}"
            for image_index in range(image_count):
                size = tuple(rng.integers(*size_range, 2, endpoint=True).tolist())
                mode = "L" if image_index % 3 == 2 else "RGB"
                image_format = "JPEG" if image_index % 2 else "PNG"
                data = generate_encoded_image(rng, size, mode, image_format)
                writer.add(split, class_name, read_image(data, preprocessing), f"{class_name}/{image_index}")
    writer.finish(SourceMetadata(dataset=dataset, name="blobs", kind="photos", terms="none", class_split="generated"))
    return Store(directory)


def rewrite_manifest(directory, modify_fields):
    """Call `modify_fields` on the JSON of the manifest in `directory`, and save that with a valid checksum."""
    path = directory / MANIFEST_FILE
    fields = json.loads(path.read_text())
    del fields["checksum"]
    modify_fields(fields)
    path.write_text(json.dumps({**fields, "checksum": compute_json_digest(fields)}))
