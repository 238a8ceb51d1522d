"""The benchmarks' inputs: a store's images as files for the peer, and synthetic stores where there is no real data."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import fewshard
from pipeline.store import Store
from pipeline.store.readers import SampleReader
from pipeline.utils.concurrency import map_ahead

# The image size, file extension, classes a split and images a class.
SYNTHETIC_STORES = {"photos": (84, "jpg", 20, 200), "drawings": (105, "png", 100, 20)}


def export_for_peer(store: Store, split: str, output_directory: Path) -> Path:
    """Write the encoded images of `split` in `store` to `output_directory`, one directory a class, if not yet done.

    Return the path of their EasySet specification.
    """
    specification_path = output_directory / "specs.json"
    if specification_path.exists():
        return specification_path
    reader = SampleReader(store, [split])
    class_directories = []
    for label in store.get_labels(split):
        class_directory = output_directory / str(label)
        class_directory.mkdir(parents=True)
        class_directories.append(class_directory)
        rows = np.arange(*store.class_starts[label : label + 2])
        for index, (extension, data) in enumerate(reader.read(rows)):
            (class_directory / f"{index}.{extension}").write_bytes(data)
    specification = {
        "class_names": [directory.name for directory in class_directories],
        "class_roots": list(map(str, class_directories)),
    }
    specification_path.write_text(json.dumps(specification))
    return specification_path


def generate_photos(output_directory: Path, image_count: int, size: tuple[int, int], class_count: int = 100) -> Path:
    """Write `image_count` distinct JPEGs of `size` in `class_count` classes, and return `output_directory`.

    Added noise makes them as costly to decode as photographs.
    """
    noise = Image.effect_noise(size, 40).convert("RGB")

    def write_class(label: int) -> None:
        rng = np.random.default_rng(label)
        class_directory = output_directory / f"kind-{label}"
        class_directory.mkdir(parents=True)
        for index in range(label, image_count, class_count):
            image = Image.blend(_generate_pattern(rng).resize(size, Image.Resampling.BILINEAR), noise, 0.15)
            image.save(class_directory / f"{index}.jpg", quality=90)

    list(map_ahead(write_class, range(min(class_count, image_count))))
    return output_directory


def generate_store(kind: str, output_directory: Path) -> Store:
    """Prepare a store of random images in `output_directory`, which is useful only for timing.

    They have miniImageNet's size and format if `kind` is "photos", and Omniglot's if it is "drawings".
    """
    size, extension, class_count, images_per_class = SYNTHETIC_STORES[kind]
    source_directory = output_directory / "files"
    rng = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for class_index in range(class_count):
            class_directory = source_directory / split / f"{split}{class_index}"
            class_directory.mkdir(parents=True)
            for image_index in range(images_per_class):
                image = _generate_pattern(rng).resize((size, size))
                if kind == "drawings":
                    image = image.convert("L").point(lambda level: 255 if level > 70 else 0)
                image.save(class_directory / f"{image_index}.{extension}")
    return fewshard.prepare("folder", source_directory, output_directory / "store", kind=kind, quiet=True)


def _generate_pattern(rng: np.random.Generator) -> Image.Image:
    return Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8))
