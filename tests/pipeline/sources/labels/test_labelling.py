"""How label files and directories are selected and combined, through both `prepare folder` and `--support`."""

import json
from pathlib import Path

import pytest

import fewshard
from pipeline.utils.errors import FewshardError
from tests.helpers.label_sources import (
    CLASS_NAMES,
    HASHED_SPLITS,
    SAMPLES,
    SOURCE_SPLITS,
    assert_labels_and_splits,
    get_stored_labels,
    prepare_store,
    write_images,
    write_lines,
)
from tests.helpers.layouts import generate_photo, get_class_names, save_image


def test_classes_missing_from_held_out_lists_are_in_train():
    write_images("{name}/{id}.png")
    write_lines("{split}.txt", "{name}")
    Path("data/train.txt").unlink()
    assert_labels_and_splits(SOURCE_SPLITS)


def test_numbered_classes_of_two_sources_are_not_merged():
    write_images("{phase}_site/{index_in_split}/{id}.png")
    with pytest.raises(FewshardError, match="each have a class 0"):
        prepare_store(sorted(Path("data").iterdir()))
    assert len(prepare_store().classes) == 6


def test_unlabelled_test_images_of_kaggle_layout_are_skipped(capsys):
    write_images("train_images/{id}.png")
    write_images("test_images/t{id}.png")
    write_lines("train.csv", "{id}.png,{name}", "image_id,label")
    write_lines("test.csv", "t{id}.png", "image_id")
    write_lines("sample_submission.csv", "t{id}.png,ash", "image_id,label")
    assert_labels_and_splits(HASHED_SPLITS)
    assert "with no label (24): data/test_images/t00.png" in capsys.readouterr().err


def test_file_labels_one_split_and_directories_label_another():
    write_images("train/{name}/images/{id}.png", SAMPLES[::2])
    write_images("val/images/{id}.png", SAMPLES[1::2])
    lines = (f"{sample['id']}.png\t{sample['name']}\t0\t3\t9\t9\n" for sample in SAMPLES[1::2])
    Path("data/val/val_annotations.txt").write_text("".join(lines))
    assert_labels_and_splits(HASHED_SPLITS)


def test_label_conflict_names_both_origins_and_labels_from_resolves_it():
    write_images("{name}/{id}.png")
    write_lines("labels.csv", "{name}/{id}.png,{name}", "path,label")
    text = Path("data/labels.csv").read_text()
    Path("data/labels.csv").write_text(text.replace("00.png,ash", "00.png,oak"))
    message = r"labels\.csv labels data/ash/00\.png 'oak', and its directory 'ash'.*--labels-from"
    with pytest.raises(FewshardError, match=message):
        prepare_store()
    assert_labels_and_splits(HASHED_SPLITS, labels_from="directories")
    assert ("00", "oak") in get_stored_labels(prepare_store(labels_from="labels.csv"))

    Path("data/labels.csv").write_text(text)
    Path("data/labels_old.csv").write_text(text.replace(",ash", ",rowan"))
    with pytest.raises(FewshardError, match=r"labels\.csv gives .* 'ash', and data/labels_old\.csv gives it 'rowan'"):
        prepare_store()
    assert_labels_and_splits(HASHED_SPLITS, labels_from="labels.csv")


def test_prepare_rejects_split_file_that_contradicts_split_directories():
    write_images("{image_split}/{name}/{id}.png")
    write_lines("{split}.txt", "{name}")
    with pytest.raises(FewshardError, match=r"test\.txt puts .* in test, and its directory in train"):
        prepare_store()
    assert_labels_and_splits(SOURCE_SPLITS, labels_from="*.txt")


def test_error_suggests_unrecognised_label_column():
    write_images("part{image_index}/{id}.png")
    write_lines("train_labels.csv", "{id},{name}", "Bild,Art")
    with pytest.raises(FewshardError, match=r"train_labels\.csv.*'Art'.*--columns"):
        prepare_store()
    assert_labels_and_splits(HASHED_SPLITS, columns="Bild,Art")


def test_missing_image_does_not_resolve_to_same_name_in_other_directory():
    write_images("{name}/{image_index}.png")
    write_lines("labels.csv", "{name}/{image_index}.png,{name}", "path,label")
    for name in CLASS_NAMES[1:]:
        Path("data", name, "0.png").unlink()
    with pytest.raises(FewshardError, match=r"beech/0\.png: no such file"):
        prepare_store()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"version": 1}'),
        ("a.txt", "Dear reader"),
        ("a.xlsx", "PK"),
        ("train.txt", "yew"),
        ("a.json", "[" * 10**5),
    ],
    ids=lambda value: value[:10],
)
def test_prepare_rejects_unusable_explicit_label_file_by_name(name, text):
    write_images("{name}/{id}.png")
    Path(name).write_text(text)
    with pytest.raises(FewshardError, match=name):
        prepare_store([name, "data"])


def test_thumbnails_stores_and_runs_inside_source_are_not_classes(monkeypatch):
    for template in ("{name}/{id}.png", "{name}/@eaDir/{id}.png/SYNOPHOTO_THUMB_M.png", "#recycle/{id}.png"):
        write_images(template)
    monkeypatch.chdir("data")
    store = fewshard.prepare("folder", ".", size=16)
    run_directory = fewshard.train(store, method="protonet", steps=1).run
    save_image(generate_photo("plot"), run_directory / "hessian.png")
    assert fewshard.prepare("folder", ".", size=16, overwrite=True).fingerprint == store.fingerprint
    assert get_class_names(store) == HASHED_SPLITS


def test_support_rejects_same_source_and_accepts_same_option_as_prepare(store, cli):
    write_images("{split}/{index_in_split}/{id}.png")
    run_directory = fewshard.train(store, steps=1).run
    command = ["eval", "--support", "data", "--ckpt", run_directory]
    _, _, stderr = cli(*command)
    assert "--class-split separate" in stderr
    _, stdout, _ = cli(*command, "--class-split", "separate", "--json")
    expected = {image_class.name for image_class in prepare_store(class_split="separate").classes}
    assert set(json.loads(stdout)["classes"]) == expected
    assert fewshard.Classifier(run_directory).fit("data", class_split="pool").classes == ["0", "1"]


def test_image_in_unsupported_format_is_reported(store):
    write_images("{name}/{id}.png")
    save_image(generate_photo("yew"), Path("data/yew/0.jp2"))
    assert [skipped.path for skipped in prepare_store().manifest.skipped] == ["data/yew/0.jp2"]
    result = fewshard.predict("data", "data", fewshard.train(store, steps=1).run)
    assert result.unreadable == [{"image": "data/yew/0.jp2", "cause": "unsupported format"}]
    assert "0.jp2" in result.notes[0]
