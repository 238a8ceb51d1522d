"""Exported ONNX models, against the classifier in PyTorch."""

from pathlib import Path

import numpy as np
import pytest

import fewshard
from fsl_train.models.methods import METHODS
from pipeline.utils.errors import FewshardError
from tests.helpers.examples import UNEVEN_CLASS_SIZES, read_pixels, write_photos

BATCH_SIZES = (1, 2, 14)


def export_session(checkpoint, **options):
    """Export `checkpoint`, check that the file holds no source path, and return its inference session."""
    onnxruntime = pytest.importorskip("onnxruntime")
    fewshard.export("model.onnx", checkpoint, **options)
    assert bytes(Path(fewshard.__file__).parent) not in Path("model.onnx").read_bytes()
    return onnxruntime.InferenceSession("model.onnx")


@pytest.fixture
def queries():
    return write_photos("new", UNEVEN_CLASS_SIZES, seed=1)


def test_exported_embeddings_match_for_any_batch_size(train_checkpoint, store, queries):
    write_photos("support", UNEVEN_CLASS_SIZES)
    session = export_session(train_checkpoint())
    classifier = fewshard.Classifier(train_checkpoint()).fit("support")
    for batch_size in BATCH_SIZES:
        batch = queries[:batch_size]
        [embeddings] = session.run(None, {"pixels": read_pixels(batch, store.preprocessing)})
        assert np.allclose(embeddings, [scored.embedding for scored in classifier.stream_logits(batch)], atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_exported_classifier_matches_for_any_batch_size(train_checkpoint, store, queries, method):
    write_photos("support", dict.fromkeys(UNEVEN_CLASS_SIZES, 2) if method == "proxynet" else UNEVEN_CLASS_SIZES)
    unknown = 0.5 if method == "protonet" else None
    session = export_session(train_checkpoint(method), support="support", unknown=unknown)
    classifier = fewshard.Classifier(train_checkpoint(method)).fit("support")
    for batch_size in BATCH_SIZES:
        batch = queries[:batch_size]
        probabilities, _, labels = session.run(None, {"pixels": read_pixels(batch, store.preprocessing)})
        assert np.allclose(probabilities, classifier.predict_proba(batch), atol=2e-3)
        expected_labels = classifier.predict(batch, unknown)
        assert labels.tolist() == [label or "none of these" for label in expected_labels]
    assert unknown is None or None in expected_labels


@pytest.mark.parametrize(
    ("options", "flag"), [({"unknown": 0.1}, "--unknown"), ({"skip_unlabelled": True}, "--skip-unlabelled")]
)
def test_export_rejects_support_options_without_support(options, flag):
    with pytest.raises(FewshardError, match=f"{flag} has no effect without --support"):
        fewshard.export("model.onnx", "best.pt", **options)
