"""`prepare folder` from a CSV of paths and labels."""

import csv
import io
import shutil
from pathlib import Path

import pytest

from pipeline.prepare import prepare
from pipeline.utils.errors import FewshardError
from tests.helpers.layouts import get_class_names, write_archive, write_class_directories

LABELS = ["007", "7", 'crème; "b", c']
ROWS = [
    (f"images/{directory}/{index}.png", label) for directory, label in zip("abc", LABELS, strict=True) for index in "01"
]


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


VALID_CSV = format_csv([("path", "label"), *ROWS])


@pytest.fixture(autouse=True)
def image_directories(isolated_environment):
    write_class_directories(Path("set/images"), "abc", images_per_class=2)


def prepare_from_csv(text, *other_sources, name="labels.csv", **options):
    Path("set", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return prepare("folder", [Path("set", name), *other_sources], Path("out"), overwrite=True, **options)


def test_csv_gives_same_store_as_class_directories():
    for directory, label in zip("abc", LABELS, strict=True):
        shutil.copytree(f"set/images/{directory}", f"tree/{label}")
    store = prepare_from_csv(VALID_CSV)
    assert sorted(image_class.name for image_class in store.classes) == LABELS
    assert store.fingerprint == prepare("folder", [Path("tree")]).fingerprint


CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + VALID_CSV,
    "semicolons": format_csv([("path", "label"), *ROWS], delimiter=";", lineterminator="\r\n"),
    "tabs": format_csv([("path", "label"), *ROWS], delimiter="\t"),
    "headings": format_csv([(" Class ", "Notes", "File Name"), *((label, "", path) for path, label in ROWS[::-1])]),
    "letter case of paths": VALID_CSV.replace("images", "IMAGES").replace(".png", ".PNG"),
    "empty rows": "\n,\n" + VALID_CSV.replace("\n", "\n,\n\n"),
    "title": "My birds, 2024\n\n" + VALID_CSV,
    "backslashes": VALID_CSV.replace("images/", ".\\images/").replace("/", "\\"),
    "no-break spaces": VALID_CSV.replace("; ", ";\xa0", 1),
    "no header": format_csv(ROWS),
    "duplicate row": VALID_CSV + format_csv(ROWS[:1]),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variant_gives_same_store(name):
    assert prepare_from_csv(CSV_VARIANTS[name]).fingerprint == prepare_from_csv(VALID_CSV).fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.encode("cp1252"), r"not UTF-8 text \(line 6\)"),
        (VALID_CSV + "images/a/0.png,\n", "line 8 has no label"),
        (VALID_CSV + "images/a/0.png,a,b\n", "line 8 has more cells"),
        (VALID_CSV + 'images/a/0.png,"a\npics/a/1.png,a\n', "quote left open"),
        (VALID_CSV + "images/a/9.png,7\n", r"--skip-bad:\n  images/a/9.png: no such file"),
        (VALID_CSV.replace("images/", "C:/Users/me/"), "None of the images.*second --source"),
        (VALID_CSV.replace("path,label", "wo,was"), "no header.*--columns"),
        (VALID_CSV.replace("path,label", "path,label,class"), "'label' or 'class'.*--columns"),
        ("path,label,split\npics/a/0.png,a,dev\n", "line 2 has the split 'dev'"),
        ("path,label\n", "no rows"),
        ("", "no header"),
    ],
)
def test_prepare_rejects_invalid_csv_with_cause(text, message):
    with pytest.raises(FewshardError, match=message):
        prepare_from_csv(text)


def test_csv_accepts_custom_columns_and_absolute_paths():
    text = format_csv([("Wo", "Was"), *((Path("set", path).resolve(), label) for path, label in ROWS)])
    assert prepare_from_csv(text, columns="wo,was").fingerprint == prepare_from_csv(VALID_CSV).fingerprint


def test_splits_come_from_column_or_file_names():
    split_by_label = dict(zip(LABELS, ["Test", "train", "validation"], strict=True))
    store = prepare_from_csv(
        format_csv([("path", "label", "split"), *((*row, split_by_label[row[1]]) for row in ROWS)])
    )
    assert get_class_names(store) == {"train": ["7"], "val": LABELS[2:], "test": ["007"]}
    for label, split in split_by_label.items():
        Path(f"set/{split}.csv").write_text(format_csv(row for row in ROWS if row[1] == label), "utf-8")
    csv_paths = [Path(f"set/{split}.csv") for split in split_by_label.values()]
    assert prepare("folder", csv_paths).fingerprint == store.fingerprint


def test_csv_resolves_images_in_other_source_or_same_archive():
    expected = prepare_from_csv(VALID_CSV).fingerprint
    Path("flat/images").mkdir(parents=True)
    for path, _ in ROWS:
        shutil.copy(f"set/{path}", f"flat/images/{path.replace('/', '-')}")
    Path("flat/labels.csv").write_text(VALID_CSV.replace("/", "-"), "utf-8")
    for index, source in enumerate([Path("flat"), write_archive(Path("flat"), Path("flat.zip"))]):
        assert prepare("folder", [source], Path(f"out{index}")).fingerprint == expected
    archive = write_archive(Path("set/images").rename("images"), Path("images.tar"))
    assert prepare_from_csv(VALID_CSV, archive).fingerprint == expected
    with pytest.raises(FewshardError, match=r"0\.png could be"):
        prepare_from_csv(VALID_CSV.replace("images/a/", ""), archive)
