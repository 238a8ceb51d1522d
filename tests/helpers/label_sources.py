"""Writes one small labelled dataset into `data` in any layout, and checks how it is read."""

import json
from pathlib import Path

import fewshard
from pipeline.inputs import open_labelled_files
from pipeline.sources.labels.labelling import LabelOptions
from tests.helpers.layouts import generate_photo, get_class_names, save_image

SPLIT_BY_CLASS = {"ash": "train", "beech": "train", "cedar": "val", "elm": "val", "fir": "test", "oak": "test"}
CLASS_NAMES = list(SPLIT_BY_CLASS)
SOURCE_SPLITS = {"train": ["ash", "beech"], "val": ["cedar", "elm"], "test": ["fir", "oak"]}
HASHED_SPLITS = {"train": ["ash", "elm"], "val": ["cedar", "oak"], "test": ["beech", "fir"]}
PHASES = ("base", "val", "novel")
# The fields that path and line templates may use.
SAMPLES = [
    {
        "name": name,
        "class_index": class_index,
        "index_in_split": class_index % 2,
        "image_index": image_index,
        "id": f"{class_index}{image_index}",
        "split": SPLIT_BY_CLASS[name],
        "phase": PHASES[class_index // 2],
        "image_split": ("train", "test")[image_index % 2],  # divides every class, as in ordinary classification
    }
    for class_index, name in enumerate(CLASS_NAMES)
    for image_index in range(4)
]


def write_images(path_template, samples=SAMPLES):
    """Write an image for each of `samples`, at the path that `path_template` gives it."""
    for sample in samples:
        image = generate_photo(f"{path_template}{sample['id']}", (12, 12))
        save_image(image, Path("data", path_template.format(**sample)))


def write_lines(path_template, line_template, header=None):
    """Append `line_template` for each sample to the file at `path_template`. A new file starts with `header`."""
    for sample in SAMPLES:
        path = Path("data", path_template.format(**sample))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            if header and not file.tell():
                file.write(f"{header}\n")
            file.write(f"{line_template.format(**sample)}\n")


def write_json(name, content):
    """Write `content` as the JSON file `name`."""
    Path("data", name).write_text(json.dumps(content))


def prepare_store(source="data", **options):
    """Prepare `source` as a `folder` dataset with `options`, replacing the previous store."""
    return fewshard.prepare("folder", source, "store", size=12, overwrite=True, **options)


def get_stored_labels(store):
    """Return the file stem and the class of each image in `store`, sorted."""
    class_names = (image_class.name for image_class in store.classes for _ in range(image_class.images))
    stems = (Path(origin).stem for origin in store.origins)
    return sorted(zip(stems, class_names, strict=True))


def assert_labels_and_splits(expected_splits, source="data", stem_field="id", **options):
    """Assert that `prepare` and `--support` both give SAMPLES their classes, and `prepare` the `expected_splits`."""
    expected_labels = sorted((str(sample[stem_field]), sample["name"]) for sample in SAMPLES)
    store = prepare_store(source, **options)
    assert get_class_names(store) == expected_splits, get_class_names(store)
    assert get_stored_labels(store) == expected_labels, get_stored_labels(store)
    with open_labelled_files(Path(source), LabelOptions(**options)) as (files, labels, _):
        support_labels = sorted(zip((Path(file.name).stem for file in files), labels, strict=True))
    assert support_labels == expected_labels, support_labels
