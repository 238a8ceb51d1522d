"""The predict command: its predictions, output formats and errors."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fewshard import Classifier
from tests.helpers.examples import UNEVEN_CLASS_SIZES, compute_reference_logits, write_photos


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_predictions_match_reference_in_every_format(train_checkpoint, store, cli):
    checkpoint = train_checkpoint()
    examples = write_photos("support", UNEVEN_CLASS_SIZES)
    queries = write_photos("new", UNEVEN_CLASS_SIZES, seed=1)
    names, logits = compute_reference_logits(checkpoint, examples, queries, store.preprocessing)
    Path("new/corrupt.jpg").write_bytes(b"\xff\xd8\xff half")
    Path("new/notes.txt").write_text("not an image")
    command = ["predict", "--ckpt", checkpoint, "--support", "support", "new", "missing.png"]

    exit_code, stdout, stderr = cli(*command, "--json", "--out", "saved.csv", "--picture", "nearest.png")
    result = json.loads(stdout)
    predictions = result["predictions"]
    assert exit_code == 0
    assert result["calibrated"]
    assert "corrupt.jpg" in stderr
    assert [failure["image"] for failure in result["unreadable"]] == ["new/corrupt.jpg", "missing.png"]
    assert [prediction["image"] for prediction in predictions] == list(map(str, queries))
    expected_labels = [[names[index] for index in row.argsort(descending=True)[:3]] for row in logits]
    assert [[candidate["label"] for candidate in prediction["top"]] for prediction in predictions] == expected_labels
    expected_scores = (logits * Classifier(checkpoint).fit("support").inverse_temperature).softmax(1).amax(1)
    assert [prediction["score"] for prediction in predictions] == pytest.approx(expected_scores.tolist(), abs=1e-3)

    rows = parse_csv(Path("saved.csv").read_text("utf-8-sig"))
    assert rows == parse_csv(cli(*command, "--csv")[1])
    assert rows[-1]["error"] == "no such file"
    assert {row[key] for row in rows[:-2] for key in ("label", "label 2")} == {"ant", "'=bee()", "çat, big", "dog"}
    assert len(cli(*command)[1].splitlines()) == 1 + len(queries)
    assert Image.open("nearest.png").height > 1000
    assert "already exists" in cli(*command, "--out", "saved.csv")[2]


@pytest.mark.parametrize(
    ("method", "class_sizes", "options", "message"),
    [
        ("proxynet", UNEVEN_CLASS_SIZES, [], "exactly 2 examples of each class, and =bee() has 3"),
        ("ctm", {"a": 2, "b": 2}, [], "exactly 4 classes"),
        ("protonet", {"a": 3}, [], "2 classes or more"),
        ("protonet", UNEVEN_CLASS_SIZES, ["--unknown", 0.05], "takes 19 held-out examples"),
        ("protonet", {"a": 30, "b": 1}, ["--unknown", 0.1], "these have 1: b"),
        ("protonet", UNEVEN_CLASS_SIZES, ["--unknown", 5], "such as 0.05"),
        ("protonet", UNEVEN_CLASS_SIZES, ["--backbone", "timm/resnet18"], "either --ckpt or --backbone"),
    ],
)
def test_predict_rejects_invalid_support_set_or_options(train_checkpoint, cli, method, class_sizes, options, message):
    write_photos("support", class_sizes)
    exit_code, _, stderr = cli(
        "predict", "--ckpt", train_checkpoint(method), "--support", "support", "support", *options
    )
    assert exit_code == 1
    assert message in stderr


def test_small_support_set_is_reported_as_uncalibrated(train_checkpoint, cli):
    write_photos("support", {"a": 2, "b": 2})
    assert "uncalibrated" in cli("predict", "--ckpt", train_checkpoint(), "--support", "support", "support")[2]


def test_prepare_suggests_predict_for_too_few_classes(cli):
    write_photos("two", {"a": 3, "b": 3})
    write_photos("four", UNEVEN_CLASS_SIZES)
    for source in ("two", "four"):
        assert "fewshard predict" in cli("prepare", "folder", "--source", source)[2]


def test_class_names_are_escaped_and_differ_from_rejection_label(train_checkpoint, cli):
    write_photos("support", {"-1": 4, "none of these": 4, "\x1b[31mred": 4, "-1+1": 4})
    Image.fromarray(np.random.default_rng(0).integers(0, 2, (6, 6, 3), np.uint8) * 255).save("noise.png")
    Path("\x1b]0;title\x07.png").write_text("unreadable")
    command = ["predict", "--ckpt", train_checkpoint(), "--support", "support", ".", "noise.png", "--unknown", 0.3]
    csv_output = cli(*command, "--csv")
    outputs = [csv_output, cli(*command), cli("prepare", "folder", "--source", "support"), cli("info", "\x1b")]
    for _, stdout, stderr in outputs:
        assert "\x1b" not in stdout + stderr
    labels = {row["image"]: row["label"] for row in parse_csv(csv_output[1])}
    assert labels["noise.png"] == "(none of these)"
    assert {"-1", "'-1+1", "none of these"} <= set(labels.values())
