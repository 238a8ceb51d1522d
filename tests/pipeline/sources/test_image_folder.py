"""The `folder` dataset: which files it reads, and how it names classes and stores."""

import json
import os
import re
import subprocess
import sys
import unicodedata
import zipfile
from pathlib import Path

import pytest

import fewshard
from pipeline.prepare import prepare
from pipeline.store import Store
from pipeline.utils.errors import FewshardError
from tests.helpers.label_sources import SOURCE_SPLITS, prepare_store, write_images, write_lines
from tests.helpers.layouts import generate_photo, get_class_names, save_image, write_archive, write_class_directories

CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]


def test_split_directories_match_in_any_case_under_wrapper_directories():
    directories = ["test/x/TRAIN/cat", "test/x/TRAIN/train", "test/x/Valid/dog", "test/x/Test/eel"]
    store = prepare("folder", [write_class_directories(Path("pets"), directories)])
    assert get_class_names(store) == {"train": ["cat", "train"], "val": ["dog"], "test": ["eel"]}
    assert store.path == Path("stores/pets")
    assert store.get_variant()["name"] == "pets"


def test_prepare_reads_one_archive_per_split():
    source = write_class_directories(Path("pets"), ["train/cat", "train/ant", "validation/dog", "test/eel"])
    archives = [write_archive(split, Path(f"zips/{split.name}.zip"), prefix="images") for split in source.iterdir()]
    store = prepare("folder", archives)
    assert store.fingerprint == prepare("folder", [source]).fingerprint
    assert store.path == Path("stores/zips")


def test_class_names_include_group_directory():
    source = write_class_directories(Path("signs"), ["train/A/one", "train/B/one", "val/C/one", "test/D/one"])
    store = prepare("folder", [source], keep_duplicates=True)
    assert get_class_names(store) == {"train": ["A/one", "B/one"], "val": ["C/one"], "test": ["D/one"]}


def test_class_names_are_preserved():
    names = ["007", "7", "Crème [b] brûlée.v1", "猫"]
    source = write_class_directories(Path("x"), [*(f"train/{name}" for name in names), "val/a"])
    (source / "val/a").rename(source / "val" / os.fsdecode(b"caf\xe9"))
    assert get_class_names(prepare("folder", [source])) == {"train": names, "val": ["caf\\udce9"], "test": []}


def test_hidden_and_unrelated_files_are_ignored_and_counted(capsys):
    source = write_class_directories(Path("pets"), CLASS_NAMES)
    expected = prepare("folder", [source], Path("clean")).fingerprint
    write_archive(source, source / "copy.zip")
    for name in ("__MACOSX/cat/0.png", "cat/.thumb.png", ".cache/cat/0.png"):
        save_image(generate_photo(name), source / name)
    (source / "cat/notes.txt").write_text("unrelated")
    (source / "cat/loop").symlink_to(source.resolve())
    (source / "cat/0.png").rename(source / "cat/0.JPG")
    assert prepare("folder", [source]).fingerprint == expected
    assert "Ignored 5 " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train/cat", "test/cat", "val/dog"], "more than one of train, val and test: cat"),
        (["train/0", "train/1", "test/0", "test/1"], "only numbered.*--class-split pool.*--class-split separate"),
        (["train/cat", "train/dog", "test/Cat"], "Other classes are not.*--class-split pool"),
        (["train/cat", "holdout/cat"], "outside train, val and test.*--class-split pool"),
        (["train/cat", "test/dog", "extra/eel"], "outside train, val and test: pets/extra/eel/0.png"),
        (["", *CLASS_NAMES], "beside the class directories, not in one: pets/0.png"),
        (["cat", "dog"], "only 2"),
        ([""], "only 1"),
    ],
)
def test_prepare_rejects_ambiguous_layout(directories, message):
    with pytest.raises(FewshardError, match=message):
        prepare("folder", [write_class_directories(Path("pets"), directories)])


@pytest.mark.parametrize("options", [{"split_seed": 1}, {"class_split": "separate"}, {"columns": "a,b"}])
def test_prepare_rejects_option_with_no_effect(options):
    source = write_class_directories(Path("pets"), ["train/ant", "val/bee", "test/cat"])
    with pytest.raises(FewshardError, match="has no effect"):
        prepare("folder", [source], **options)


def test_images_are_detected_by_content_regardless_of_extension():
    source = write_class_directories(Path("pets"), CLASS_NAMES)
    expected = prepare("folder", [source], Path("clean")).fingerprint
    for index, name in enumerate(["0", "1.dat", "2.HEIC"]):
        (source / f"cat/{index}.png").rename(source / "cat" / name)
    save_image(generate_photo("raw"), source / "cat/3.nef", format="TIFF")
    store = prepare("folder", [source])
    assert store.fingerprint == expected
    assert store.audit.passed_over == 1


def test_self_referencing_link_is_one_unreadable_image():
    write_images("{name}/{id}.png")
    for name in ("loop.png", "loop"):
        Path("data/ash", name).symlink_to(name)
    assert [skipped.path for skipped in prepare_store(skip_bad=True).manifest.skipped] == ["data/ash/loop.png"]


def test_macos_zip_has_same_class_names():
    source = write_class_directories(Path("pets"), ["crème", "猫", "dog"])
    with zipfile.ZipFile("mac.zip", "w") as archive:
        for file in source.glob("*/*"):
            archive.write(file, unicodedata.normalize("NFD", file.as_posix()))
    data = bytearray(Path("mac.zip").read_bytes())
    for signature, flag_offset in ((b"PK\x03\x04", 7), (b"PK\x01\x02", 9)):
        for match in re.finditer(signature, bytes(data)):
            data[match.start() + flag_offset] &= ~8  # clears the UTF-8 flag
    Path("mac.zip").write_bytes(data)
    assert prepare("folder", [Path("mac.zip")]).fingerprint == prepare("folder", [source]).fingerprint


@pytest.mark.parametrize("source", ["données", "données.tar", "données/étiquettes.csv"])
def test_manifest_is_independent_of_locale(source):
    write_images("é{name}/猫{id}.png")
    if source.endswith(".csv"):
        write_lines("étiquettes.csv", "é{name}/猫{id}.png,é{name}", "path,label")
    write_archive(Path("data").rename("données"), Path("données.tar"))
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, Path(fewshard.__file__).with_name("cli.py"), "prepare", "folder", source, "--size", "12"]
    subprocess.run(command, env=environment, check=True)
    assert Store(next(Path("stores").iterdir())).manifest == prepare_store(source).manifest


def test_dry_run_decodes_no_image_and_writes_nothing(cli):
    write_images("images/{name}/{id}.png")
    write_lines("{split}.txt", "{name}")
    Path("data/images/ash/00.png").write_text("corrupt")
    exit_code, summary, _ = cli("prepare", "folder", "data", "--dry-run")
    assert exit_code == 0
    assert "Splits: from data/test.txt" in summary
    assert "24 images of 6 classes" in summary
    _, json_output, _ = cli("prepare", "folder", "data", "--dry-run", "--json")
    assert json.loads(json_output)["classes"] == SOURCE_SPLITS
    assert os.listdir() == ["data"]
    _, _, stderr = cli("prepare", "folder", "data")
    assert summary in stderr
