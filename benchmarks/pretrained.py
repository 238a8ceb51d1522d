"""Measures pretrained backbones on a store's classes: accuracy, calibration, and rejection of unknown classes."""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import fewshard
from benchmarks.tools import format_markdown_table
from fsl_train.inference.classifier import Classifier
from fsl_train.inference.support_set import SupportSet
from pipeline.store import Store
from pipeline.store.readers import SampleReader

TEST_EPISODES = 2000
TRIAL_COUNT = 200
SHOT = 5
FALSE_REJECTION_RATE = 0.1
HEADER = ["backbone", "split", "1-shot", "5-shot", "accuracy", "mean score", "known rejected", "unknown rejected"]


def measure_open_set(store: Store, split: str, backbone: str) -> list[float]:
    """Return the last four columns of `HEADER` for `backbone` on `split` of `store`, as mean percentages."""
    rows = np.array(store.get_rows(split))
    images = [Image.open(io.BytesIO(data)) for _, data in SampleReader(store, [split]).read(rows)]
    labels = store.class_starts.searchsorted(rows, "right")
    classifier = Classifier(backbone=backbone).fit(images, labels.astype(str).tolist())
    all_examples = classifier.support_set
    rng = np.random.default_rng(0)
    trials = [_run_open_set_trial(classifier, all_examples, rng) for _ in range(TRIAL_COUNT)]
    return (100 * np.mean(trials, 0)).tolist()


def _run_open_set_trial(classifier: Classifier, all_examples: SupportSet, rng: np.random.Generator) -> list[float]:
    """Fit `classifier` to a random half of the classes, and query it with the rest of `all_examples`."""
    labels = np.array(all_examples.labels)
    known_classes = rng.permutation(np.array(all_examples.classes))[: len(all_examples.classes) // 2]
    support_indices = np.concatenate(
        [rng.choice(np.flatnonzero(labels == label), SHOT, replace=False) for label in known_classes]
    )
    classifier._set_support_set(
        SupportSet(all_examples.embeddings[support_indices], labels[support_indices].tolist(), [], [])
    )
    logits = classifier.bind_model()(all_examples.embeddings).cpu()
    is_rejected = (logits.amax(1) < classifier.compute_rejection_threshold(FALSE_REJECTION_RATE)).numpy()
    is_correct = np.array(classifier.classes)[logits.argmax(1).numpy()] == labels
    is_unknown = ~np.isin(labels, known_classes)
    is_known_query = ~is_unknown
    is_known_query[support_indices] = False
    top_scores = classifier.compute_probabilities(logits[torch.from_numpy(is_known_query)]).max(1)
    return [
        is_correct[is_known_query].mean(),
        top_scores.mean(),
        is_rejected[is_known_query].mean(),
        is_rejected[is_unknown].mean(),
    ]


def measure_backbone(store: Store, split: str, backbone: str) -> list[str]:
    """Return the table row of `backbone` on `split` of `store`."""
    row = [f"`{backbone}`", split]
    for shot in (1, 5):
        with tempfile.TemporaryDirectory() as directory:
            output_path = Path(directory, "result.json")
            result = fewshard.evaluate(
                store=store, backbone=backbone, split=split, shot=shot, episodes=TEST_EPISODES, out=output_path
            )
        row.append(f"{result.accuracy:.1f} ± {result.ci95:.1f}")
    return row + [f"{percentage:.1f}" for percentage in measure_open_set(store, split, backbone)]


def main() -> None:
    """Run the benchmark with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Store)
    parser.add_argument("backbones", nargs="+", metavar="timm/NAME")
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    rows = [measure_backbone(options.store, options.split, backbone) for backbone in options.backbones]
    print(format_markdown_table(HEADER, rows))


if __name__ == "__main__":
    main()
