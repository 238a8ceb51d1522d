"""Labelled image directories and small trained checkpoints, for tests of classifiers."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fewshard
from pipeline.images.codec import read_image
from tests.helpers.stores import generate_encoded_image

UNEVEN_CLASS_SIZES = {"ant": 5, "=bee()": 3, "çat, big": 4, "dog": 2}


def write_photos(directory, class_sizes, seed=0):
    """Write `class_sizes[name]` images to `directory`/name, and return the sorted paths of all images there.

    An image blends its class's pattern, which depends only on the lower-case name, with a pattern drawn from `seed`.
    """
    noise_rng = np.random.default_rng(seed)
    for name, count in class_sizes.items():
        class_pattern = _generate_pattern(np.random.default_rng(list(name.lower().encode())))
        Path(directory, name).mkdir(parents=True)
        for index in range(count):
            Image.blend(class_pattern, _generate_pattern(noise_rng), 0.6).save(Path(directory, name, f"{index}.png"))
    return sorted(Path(directory).glob("*/*.png"))


def write_near_duplicates(paths):
    """Write a JPEG copy beside each of `paths`."""
    for path in paths:
        Image.open(path).save(path.with_name(f"{path.stem}_copy.jpg"), quality=90, subsampling=0)


def read_pixels(paths, preprocessing):
    """Return the images at `paths` after `preprocessing`, as uint8 [n, H, W, C]."""
    return np.stack([read_image(path.read_bytes(), preprocessing).pixels for path in paths])


def read_normalized_images(paths, preprocessing):
    """Return the images at `paths` after `preprocessing`, as normalised float32 [n, C, H, W]."""
    images = (read_pixels(paths, preprocessing) / 255 - preprocessing.mean) / preprocessing.std
    return torch.tensor(images).float().permute(0, 3, 1, 2)


@torch.no_grad()
def compute_reference_logits(checkpoint, examples, queries, preprocessing):
    """Return the class names of `examples` and the logits of `queries`, by Euclidean ProtoNet one image at a time."""
    model = fewshard.load_model(checkpoint)

    def embed_paths(paths):
        return torch.stack([model.backbone(read_normalized_images([path], preprocessing)).flatten() for path in paths])

    names = sorted({path.parent.name for path in examples})
    prototypes = [embed_paths(path for path in examples if path.parent.name == name).mean(0) for name in names]
    return names, -model.head.scale * torch.cdist(embed_paths(queries), torch.stack(prototypes)) ** 2


@pytest.fixture(scope="session")
def train_checkpoint(store, tmp_path_factory):
    """Return the function from a method's name to its checkpoint, which is trained once."""
    checkpoints = {}

    def get_checkpoint(method="protonet"):
        if method not in checkpoints:
            options = {"method": method, "shot": 2, "steps": 12, "settings": {"precision": "fp32"}}
            result = fewshard.train(store, **options, out=tmp_path_factory.mktemp("run"), quiet=True)
            checkpoints[method] = result.checkpoint
        return checkpoints[method]

    return get_checkpoint


def _generate_pattern(rng):
    return Image.open(io.BytesIO(generate_encoded_image(rng, (40, 30))))
