"""`eval --support`: leave-one-out and held-out accuracy, duplicates, and its options."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import fewshard
from pipeline.utils.errors import FewshardError
from tests.helpers.examples import UNEVEN_CLASS_SIZES, compute_reference_logits, write_near_duplicates, write_photos


def test_leave_one_out_matches_reference_and_ignores_exact_duplicates(train_checkpoint, store, cli):
    checkpoint = train_checkpoint()
    examples = write_photos("support", UNEVEN_CLASS_SIZES | {"lone": 1})
    misclassified = []
    for query in examples:
        if query.parent.name == "lone":
            continue
        others = [path for path in examples if path != query]
        names, logits = compute_reference_logits(checkpoint, others, [query], store.preprocessing)
        if names[logits.argmax()] != query.parent.name:
            misclassified.append(str(query))
    assert 0 < len(misclassified) < 14

    shutil.copy(misclassified[0], Path(misclassified[0]).with_name("copy.png"))
    command = ["eval", "--ckpt", checkpoint, "--support", "support"]
    result = json.loads(cli(*command, "--json")[1])
    assert [outcome["image"] for outcome in result["misclassified"]] == misclassified
    assert result["images"] == 14
    assert result["accuracy"] == pytest.approx(100 - 100 * len(misclassified) / 14)
    assert "only one example: lone" in result["notes"][0]

    shutil.copy(misclassified[0], "support/lone/conflict.png")
    assert "in two classes" in cli(*command)[2]


def test_queries_are_tested_unless_they_duplicate_examples(train_checkpoint, store):
    checkpoint = train_checkpoint()
    examples = write_photos("support", UNEVEN_CLASS_SIZES)
    queries = write_photos("queries", {"Ant": 6, "dog": 6}, seed=1)
    names, logits = compute_reference_logits(checkpoint, examples, queries, store.preprocessing)
    correct_count = sum(
        names[index] == path.parent.name.lower() for index, path in zip(logits.argmax(1), queries, strict=True)
    )
    shutil.copy("support/dog/0.png", "queries/dog/leak.png")
    result = fewshard.evaluate_support("support", "queries", checkpoint)
    assert result.images == 12
    assert result.accuracy == pytest.approx(100 * correct_count / 12)
    assert "leak.png" in result.notes[0]

    write_photos("queries", {"elk": 1})
    with pytest.raises(FewshardError, match="no examples in --support: elk"):
        fewshard.evaluate_support("support", "queries", checkpoint)


def test_near_duplicates_are_held_out_together(train_checkpoint):
    checkpoint = train_checkpoint()
    examples = write_photos("support", dict.fromkeys("abcd", 6))
    queries = write_photos("new", dict.fromkeys("abcd", 20), seed=1)

    def measure_support(**options):
        result = fewshard.evaluate_support("support", checkpoint=checkpoint, **options)
        threshold = fewshard.Classifier(checkpoint, **options).fit("support").compute_rejection_threshold(0.1)
        return {"accuracy": result.accuracy, "image_count": result.images, "threshold": threshold}

    baseline = measure_support()
    write_near_duplicates(examples)
    assert measure_support() == pytest.approx(baseline, rel=0.03)
    with_duplicates = measure_support(keep_duplicates=True)
    assert with_duplicates["accuracy"] > baseline["accuracy"]
    assert with_duplicates["image_count"] == 48
    assert with_duplicates["threshold"] > baseline["threshold"]

    Image.open(examples[0]).save("new/a/leak.jpg", quality=80, subsampling=0)
    result = fewshard.evaluate_support("support", "new", checkpoint)
    assert result.images == len(queries)
    assert "leak.jpg" in result.notes[0]


def test_eval_passes_model_options_with_support(train_checkpoint, cli):
    write_photos("support", UNEVEN_CLASS_SIZES)
    command = ["eval", "--support", "support", "--device", "cpu", "--precision", "fp32", "--keep-duplicates"]
    assert cli(*command, "--ckpt", train_checkpoint())[0] == 0
    assert "conv4 has no pretrained weights" in cli(*command, "--backbone", "conv4")[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--support", "support", "--way", 2], "--way has no effect with --support"),
        (["--keep-duplicates"], "--keep-duplicates has no effect without --support"),
        (["--columns", "path,label"], "--columns has no effect without --support"),
    ],
)
def test_eval_rejects_options_of_other_mode(train_checkpoint, cli, options, message):
    write_photos("support", UNEVEN_CLASS_SIZES)
    assert message in cli("eval", "--ckpt", train_checkpoint(), *options)[2]
