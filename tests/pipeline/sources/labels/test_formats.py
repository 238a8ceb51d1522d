"""Published formats of label and split files, through both `prepare folder` and `--support`."""

import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest

from pipeline.utils.errors import FewshardError
from tests.helpers.label_sources import (
    CLASS_NAMES,
    HASHED_SPLITS,
    PHASES,
    SAMPLES,
    SOURCE_SPLITS,
    assert_labels_and_splits,
    prepare_store,
    write_images,
    write_json,
    write_lines,
)
from tests.helpers.layouts import get_class_names, write_archive


class TextFormat(NamedTuple):
    image_template: str
    label_files: list[tuple[str, ...]]  # the arguments of write_lines
    expected_splits: dict[str, list[str]]


TEXT_FORMATS = {
    "easyfsl's CSV": TextFormat(
        "images/{name}/{id}.png", [("{split}.csv", "{name},{id}.png", "class_name,image_name")], SOURCE_SPLITS
    ),
    "Meta-Album": TextFormat(
        "images/{id}.png", [("labels.csv", "{id}.png,{name},trees", "FILE_NAME,CATEGORY,SUPER_CATEGORY")], HASHED_SPLITS
    ),
    "Hugging Face's CSV": TextFormat(
        "part{image_index}/{id}.png",
        [("metadata.csv", "part{image_index}/{id}.png,{name}", "file_name,label")],
        HASHED_SPLITS,
    ),
    "Hugging Face's JSONL": TextFormat(
        "{split}/{id}.png",
        [("{split}/metadata.jsonl", '{{"file_name": "{id}.png", "label": "{name}"}}')],
        SOURCE_SPLITS,
    ),
    "ids with no extension": TextFormat(
        "train_images/{id}.png", [("train.csv", "{id},{name}", "image_id,species")], HASHED_SPLITS
    ),
    "paths from another machine": TextFormat(
        "media/1/{id}.png", [("export.csv", "7,{name},C:\\Users\\me\\1\\{id}.png", "id,choice,image")], HASHED_SPLITS
    ),
    "class indices": TextFormat(
        "{name}/{id}.png", [("{split}.txt", "{name}/{id}.png {index_in_split}")], SOURCE_SPLITS
    ),
    "list with spaces": TextFormat("my photos/{id}.png", [("list.txt", "my photos/{id}.png {name}")], HASHED_SPLITS),
    "file names of another copy": TextFormat(
        "images/{name}/{id}.png", [("{split}.csv", "{name},x_{id}.JPEG", "class_name,image_name")], SOURCE_SPLITS
    ),
    "class lists": TextFormat("{name}/{id}.png", [("splits/{split}.txt", "{name}")], SOURCE_SPLITS),
    "image lists": TextFormat("images/{name}/{id}.png", [("meta/{image_split}.txt", "{name}/{id}")], HASHED_SPLITS),
    "class table": TextFormat("{name}/{id}.png", [("classes.csv", "{name},{split}", "class,split")], SOURCE_SPLITS),
    "classes and superclasses": TextFormat("{name}/{id}.png", [("{split}.csv", "{name},tree")], SOURCE_SPLITS),
    "separate label and split files": TextFormat(
        "{id}.png", [("labels.csv", "{id}.png,{name}"), ("{split}_classes.txt", "{name}")], SOURCE_SPLITS
    ),
    "split column": TextFormat(
        "x/{id}.png", [("a.tsv", "x/{id}.png\t{name}\t{split}", "filepath\tlabels\tdata set")], SOURCE_SPLITS
    ),
    "unrelated files": TextFormat(
        "{name}/{id}.png",
        [
            ("README.txt", "See {id}.png for more."),
            ("{name}/{id}.txt", "0 0.5 0.5 1 1"),
            ("metadata.csv", "{id}.png,{image_split}", "file,by"),
        ],
        HASHED_SPLITS,
    ),
}


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize("format_name", TEXT_FORMATS)
def test_text_label_file_in_source_is_used(format_name, is_archived):
    image_template, label_files, expected_splits = TEXT_FORMATS[format_name]
    write_images(image_template)
    for arguments in label_files:
        write_lines(*arguments)
    source = write_archive(Path("data"), Path("archive.zip")) if is_archived else "data"
    assert_labels_and_splits(expected_splits, source)


def select_samples(split):
    return [sample for sample in SAMPLES if sample["split"] == split]


def write_easyfsl_json():
    for split, names in SOURCE_SPLITS.items():
        roots = [f"./data/CUB/images/{name}" for name in names]
        write_json(f"{split}.json", {"class_names": names, "class_roots": roots})


def write_closer_look_json():
    for split, phase in zip(SOURCE_SPLITS, PHASES, strict=True):
        samples = select_samples(split)
        paths = ["/home/user/CUB/images/{name}/{image_index}.png".format(**sample) for sample in samples]
        labels = [sample["class_index"] for sample in samples]
        write_json(f"{phase}.json", {"label_names": CLASS_NAMES, "image_labels": labels, "image_names": paths})


def write_coop_json():
    content = {split: [] for split in SOURCE_SPLITS}
    for sample in SAMPLES:
        path = "{name}/{image_index}.png".format(**sample)
        content[sample["split"]].append([path, sample["class_index"], sample["name"]])
    write_json("split_zhou.json", content)


def write_class_list_json():
    write_json("splits.json", SOURCE_SPLITS)


@pytest.mark.parametrize(
    "write_split_files", [write_easyfsl_json, write_closer_look_json, write_coop_json, write_class_list_json]
)
def test_json_split_file_is_used(write_split_files):
    write_images("images/{name}/{image_index}.png")
    write_split_files()
    assert_labels_and_splits(SOURCE_SPLITS, stem_field="image_index")


def test_json_object_maps_paths_to_labels():
    write_images("images/{id}.png")
    write_json("labels.json", {f"{sample['id']}.png": sample["name"] for sample in SAMPLES})
    assert_labels_and_splits(HASHED_SPLITS)


def test_one_hot_columns_give_label_and_errors_name_line():
    write_images("{id}.png")
    lines = [f"filename, {', '.join(CLASS_NAMES)}, note"]
    for sample in SAMPLES:
        one_hot_cells = ", ".join(str(int(name == sample["name"])) for name in CLASS_NAMES)
        lines.append(f"{sample['id']}.png, {one_hot_cells}, sunny")
    path = Path("data/_classes.csv")
    path.write_text("\n".join(lines))
    assert_labels_and_splits(HASHED_SPLITS)

    path.write_text(path.read_text().replace("1, 0", "1, 1", 1))
    with pytest.raises(FewshardError, match="line 2 marks 2 classes"):
        prepare_store()
    path.write_text(path.read_text().replace("1, 1", "1, N/A", 1))
    with pytest.raises(FewshardError, match="line 2 has 'N/A' under 'beech'"):
        prepare_store()


def test_webdataset_shards_give_labels_and_splits():
    write_images("{id}.png")
    write_lines("{id}.cls", "{name}")
    Path("shards").mkdir()
    for sample in SAMPLES:
        with tarfile.open(f"shards/trees-{sample['split']}-{sample['image_index']:06d}.tar", "a") as shard:
            for suffix in ("png", "cls"):
                shard.add(f"data/{sample['id']}.{suffix}", f"{sample['id']}.{suffix}")
    assert_labels_and_splits(SOURCE_SPLITS, "shards")
    assert get_class_names(prepare_store(sorted(Path("shards").iterdir()))) == SOURCE_SPLITS
