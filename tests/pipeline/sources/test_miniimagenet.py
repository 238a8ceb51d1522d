"""miniImageNet's class split and source layouts."""

import csv
import io
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.prepare import prepare
from pipeline.sources import miniimagenet
from pipeline.utils.errors import FewshardError
from tests.helpers import layouts
from tests.helpers.layouts import get_class_names, read_published_split, read_zarr_pixels, write_archive


@pytest.fixture
def source():
    return layouts.write_miniimagenet(Path("mini"))


def test_directories_archives_and_cache_pickles_have_one_fingerprint(source):
    store = prepare("miniimagenet", [source])
    assert get_class_names(store) == layouts.MINIIMAGENET_CLASSES
    files = [file for split in ("train", "val", "test") for file in sorted(source.glob(f"{split}/*/*"))]
    np.testing.assert_array_equal(read_zarr_pixels(store), np.stack([Image.open(file) for file in files]))
    Path("flat").mkdir()
    for file in files:
        shutil.copy(file, "flat")
    source_lists = [
        *([write_archive(source, Path(f"mini.{suffix}"), "a/b")] for suffix in ("tar", "tar.gz", "tar.xz", "zip")),
        [write_archive(split, Path(f"archives/miniimagenet-{split.name}.tgz")) for split in source.iterdir()],
        [Path("archives")],
        [write_archive(Path("archives"), Path("nested.zip"))],
        [Path("flat")],
        layouts.write_cache_pickles(source, Path("pickles")),
        [write_archive(Path("pickles"), Path("mini-imagenet.tar.gz"))],
    ]
    for index, sources in enumerate(source_lists):
        assert prepare("miniimagenet", sources, Path(f"out{index}")).fingerprint == store.fingerprint, sources


def test_category_pickles_parquet_and_ilsvrc_have_one_fingerprint(source):
    expected = prepare("miniimagenet", [source]).fingerprint
    ilsvrc, list_paths = layouts.write_ilsvrc(source, Path("ILSVRC"))
    for directory in ilsvrc.glob("train/*"):
        write_archive(directory, Path(f"tars/{directory.name}.tar"), prefix="")
    write_archive(Path("tars"), Path("archives/ILSVRC2012_img_train.tar"), prefix="")
    pickles = layouts.write_category_pickles(source, Path("pickles"))
    parquet = layouts.write_parquet_files(source, Path("hub"), sorted(miniimagenet.SPLIT_BY_WNID))
    cases = [
        ("pickles", [pickles]),
        ("pickles", [write_archive(pickles, Path("download.zip"), "a/b")]),
        ("parquet", [parquet]),
        ("parquet", [write_archive(parquet, Path("hub.tar"))]),
        ("ilsvrc", [ilsvrc, *list_paths]),
        ("ilsvrc", [Path("archives"), *list_paths]),
    ]
    for index, (form, sources) in enumerate(cases):
        store = prepare("miniimagenet", sources, Path(f"out{index}"))
        assert store.fingerprint == expected, sources
        assert store.get_variant()["form"] == form, sources


def test_ilsvrc_requires_lists_and_complete_classes(source, monkeypatch):
    ilsvrc, list_paths = layouts.write_ilsvrc(source, Path("ILSVRC"))
    monkeypatch.setattr(miniimagenet, "IMAGES_PER_CLASS", 4)
    with pytest.raises(FewshardError, match=r"has 8 images.*train\.csv"):
        prepare("miniimagenet", [ilsvrc])
    for file in list(ilsvrc.glob("train/n01532829/*"))[:2]:
        file.unlink()
    with pytest.raises(FewshardError, match="refer to image 7 of n01532829"):
        prepare("miniimagenet", [ilsvrc, *list_paths])


def test_lists_select_flat_images_regardless_of_list_names(source):
    Path("flat/images").mkdir(parents=True)
    for split, list_name in {"train": "train", "val": "test", "test": "val"}.items():
        files = [Path(shutil.copy(file, "flat/images")) for file in source.glob(f"{split}/*/*")]
        lines = "".join(f"{file.name},{file.name[:9]}\n" for file in files)
        Path(f"flat/{list_name}.csv").write_text(f"filename,label\n{lines}")
    layouts.save_image(layouts.generate_photo("unlisted"), Path("flat/images/n0153282900000099.jpg"))
    expected = prepare("miniimagenet", [source]).fingerprint
    assert prepare("miniimagenet", [Path("flat")], Path("out")).fingerprint == expected


def test_split_depends_on_class_and_not_on_directory(source):
    (source / "test/n01930112").rename(source / "train/n01930112")
    assert get_class_names(prepare("miniimagenet", [source])) == layouts.MINIIMAGENET_CLASSES


def test_prepare_rejects_two_different_copies(source):
    with pytest.raises(FewshardError, match=r"both as images .* and as pickles"):
        prepare("miniimagenet", [source, *layouts.write_cache_pickles(source, Path("pickles"))])
    other_image = layouts.save_image(layouts.generate_photo("other"), Path("other/n0153282900000001.jpg"))
    with pytest.raises(FewshardError, match="different copies of one image"):
        prepare("miniimagenet", [source, other_image.parent])


def test_split_has_published_class_counts():
    assert Counter(miniimagenet.SPLIT_BY_WNID.values()) == {"train": 64, "val": 16, "test": 20}


@pytest.mark.real_data
@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_split_matches_published_list(real_data, split):
    rows = csv.DictReader(io.StringIO(read_published_split(real_data, f"miniimagenet_ravi/{split}.csv")))
    assert {row["label"] for row in rows} == set(miniimagenet.WNIDS[split].split())
