"""Tests that `prepare` is deterministic and atomic for every dataset, and validates its arguments."""

import errno
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from pipeline import decoding
from pipeline.prepare import prepare
from pipeline.sources import DATASETS
from pipeline.store import Store, writer
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import create_directory_atomically
from tests.helpers import layouts
from tests.helpers.layouts import generate_photo, read_directory_contents, save_image
from tests.helpers.subprocesses import run_python

OUTPUT_DIRECTORY = Path("stores/pets")


def test_output_is_independent_of_thread_count_and_task_size(monkeypatch):
    source = layouts.write_omniglot(Path("omniglot"))
    expected = read_directory_contents(prepare("omniglot", [source], threads=1).path)
    monkeypatch.setattr("pipeline.decoding.MAX_TASK_SAMPLES", 5)
    for thread_count in (1, 2, 7):
        store = prepare("omniglot", [source], Path(f"out{thread_count}"), threads=thread_count)
        assert read_directory_contents(store.path) == expected


def test_worker_processes_write_the_same_store_as_threads(monkeypatch):
    source = layouts.write_omniglot(Path("omniglot"))
    (source / "images_background/Greek/character01/0001_02.png").write_text("<html>")
    expected = read_directory_contents(prepare("omniglot", [source], threads=2, skip_bad=True).path)
    monkeypatch.setattr(decoding, "MIN_SAMPLES_FOR_PROCESSES", 1)
    monkeypatch.setattr(decoding, "MAX_TASK_SAMPLES", 7)
    monkeypatch.setattr(decoding, "map_ahead", Mock(side_effect=AssertionError))
    store = prepare("omniglot", [source], Path("processes"), threads=2, skip_bad=True)
    assert read_directory_contents(store.path) == expected


def test_fingerprint_depends_on_pixels_names_splits_and_preprocessing(pets):
    def compute_fingerprint(**options):
        return prepare("folder", [pets], overwrite=True, **options).fingerprint

    fingerprints = [
        compute_fingerprint(),
        compute_fingerprint(size=32),
        compute_fingerprint(resample="bilinear"),
        compute_fingerprint(fit="crop"),
    ]
    (pets / "train/dog").rename(pets / "train/doe")
    fingerprints.append(compute_fingerprint())
    (pets / "train/doe").rename(pets / "val/doe")
    fingerprints.append(compute_fingerprint())
    save_image(generate_photo("another", (20, 16)), pets / "test/fox/0.png")
    fingerprints.append(compute_fingerprint())
    assert len(set(fingerprints)) == len(fingerprints)


def test_store_is_replaced_only_with_overwrite(pets):
    expected = read_directory_contents(prepare("folder", [pets]).path)
    with pytest.raises(FewshardError, match="--overwrite"):
        prepare("folder", [pets], size=8)
    assert read_directory_contents(OUTPUT_DIRECTORY) == expected
    assert prepare("folder", [pets], size=8, overwrite=True).preprocessing.size == 8
    assert list(OUTPUT_DIRECTORY.parent.iterdir()) == [OUTPUT_DIRECTORY]


def test_overwrite_deletes_only_store_files(pets):
    prepare("folder", [pets])
    (OUTPUT_DIRECTORY / "shards/notes.txt").write_text("unrelated")
    Path("app").mkdir()
    Path("app/manifest.json").write_text("{}")
    expected = read_directory_contents(Path())
    messages = {OUTPUT_DIRECTORY: "notes.txt", pets: "not a store", Path("app"): "cannot determine", Path(): "current"}
    for output_directory, message in messages.items():
        with pytest.raises(FewshardError, match=message):
            prepare("folder", [pets], output_directory, overwrite=True)
    assert read_directory_contents(Path()) == expected


def test_all_unreadable_images_are_listed_and_the_old_store_is_kept(pets):
    expected = read_directory_contents(prepare("folder", [pets]).path)
    (pets / "train/cat/1.png").write_text("<html>")
    (pets / "val/eel/link.png").symlink_to("nowhere")
    (pets / "test/fox/2.png").write_bytes((pets / "test/fox/2.png").read_bytes()[:200])
    with pytest.raises(FewshardError, match=r"(?s)cat/1.png: not an image.*link.png: empty.*fox/2.png: .*truncated"):
        prepare("folder", [pets], overwrite=True)
    assert read_directory_contents(OUTPUT_DIRECTORY) == expected
    assert list(OUTPUT_DIRECTORY.parent.iterdir()) == [OUTPUT_DIRECTORY]


def test_skip_bad_continues_and_records_skipped_files(pets, capsys):
    expected_fingerprint = prepare("folder", [pets], Path("clean")).fingerprint
    for name in ("train/cat/bad.png", "val/owl/bad.png"):
        (pets / name).parent.mkdir(exist_ok=True)
        (pets / name).write_text("<html>")
    assert prepare("folder", [pets], skip_bad=True).fingerprint == expected_fingerprint
    assert [(file.path, file.cause) for file in Store(OUTPUT_DIRECTORY).manifest.skipped] == [
        ("pets/train/cat/bad.png", "not an image"),
        ("pets/val/owl/bad.png", "not an image"),
    ]
    assert "not in the store: owl" in capsys.readouterr().err


def test_benchmark_with_a_skipped_image_is_partial(monkeypatch):
    monkeypatch.setattr(DATASETS["cub"], "standard_counts", (5, 10))
    source = layouts.write_cub(Path("cub"))
    assert "partial" not in prepare("cub", [source], Path("complete")).get_variant()
    (source / "images/003.Ani/Ani_0.jpg").write_text("<html>")
    assert prepare("cub", [source], skip_bad=True).get_variant()["partial"] == "5 of 5 classes, 9 of 10 images"


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(OSError(errno.ENOSPC, "No space left on device"), FewshardError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_full_disk_or_interrupt_leaves_no_files(pets, monkeypatch, error, expected_type):
    def raise_error(path):
        raise error

    monkeypatch.setattr(writer, "_sync_and_hash_file", raise_error)
    with pytest.raises(expected_type):
        prepare("folder", [pets])
    assert not list(OUTPUT_DIRECTORY.parent.iterdir())


def test_insufficient_disk_space_is_rejected_before_decoding(pets, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(FewshardError, match="MB free"):
        prepare("folder", [pets])


def test_killed_process_leaves_no_store_and_the_next_run_cleans_up(pets):
    script = """
import os, pipeline.prepare, pipeline.store.writer
pipeline.store.writer._sync_and_hash_file = lambda path: os._exit(9)
pipeline.prepare.prepare("folder", "pets")
"""
    assert run_python(script) == 9
    assert not OUTPUT_DIRECTORY.exists()
    prepare("folder", [pets]).verify()
    assert list(OUTPUT_DIRECTORY.parent.iterdir()) == [OUTPUT_DIRECTORY]


def test_interrupt_between_the_two_renames_keeps_the_old_store(pets, monkeypatch):
    expected_fingerprint = prepare("folder", [pets]).fingerprint
    original_rename = Path.rename

    def interrupt_final_rename(path, target):
        if path.name == "content":
            raise KeyboardInterrupt
        return original_rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupt_final_rename)
    with pytest.raises(KeyboardInterrupt):
        prepare("folder", [pets], size=8, overwrite=True)
    assert Store(OUTPUT_DIRECTORY).fingerprint == expected_fingerprint


def test_concurrent_writer_of_one_store_is_rejected(pets):
    with create_directory_atomically(OUTPUT_DIRECTORY) as (content_directory, _):
        (content_directory / "first").touch()
        with pytest.raises(FewshardError, match="Another command"):
            prepare("folder", [pets])
    assert (OUTPUT_DIRECTORY / "first").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": "mnist"}, "Choose from: omniglot, miniimagenet, cub, folder"),
        ({"dataset": "cub"}, "Found no cub images in pets"),
        ({"dataset": "cub", "kind": "drawings"}, "--kind has no effect on cub"),
        ({"crop": "box"}, "--crop has no effect on folder"),
        ({"kind": "paintings"}, "'photos' or 'drawings'"),
        ({"dataset": "cub", "class_split": "ravi"}, "Choose from: closerlook, feat, learn2learn"),
        ({"dataset": "cub", "keep_duplicates": True}, "--keep-duplicates has no effect on cub"),
        ({"size": 0}, "size"),
        ({"resample": "smooth"}, "'nearest'"),
        ({"threads": 0}, "--threads"),
        ({"source": []}, "needs --source"),
        ({"source": [Path("pets"), Path("pest")]}, "pest does not exist"),
        ({"out": Path("pets/train/cat/0.png/store")}, "Not a directory"),
    ],
)
def test_invalid_argument_is_named(pets, arguments, message):
    with pytest.raises(FewshardError, match=message):
        prepare(**{"dataset": "folder", "source": [pets], **arguments})
    assert not list(Path().glob("stores/*"))


def test_pipeline_never_imports_torch(pets):
    script = """
import importlib, pkgutil, pipeline
for module in pkgutil.walk_packages(pipeline.__path__, "pipeline."):
    importlib.import_module(module.name)
pipeline.prepare.prepare("folder", "pets").verify()
assert "torch" not in sys.modules
"""
    assert run_python(script) == 0
