"""Tests of the cosine classifiers."""

import pytest
import torch

from fsl_train.models.layers.classifiers import WeightNormClassifier
from tests.references.baseline import ReferenceClassifier


@pytest.mark.parametrize("class_count", [200, 201])
def test_weight_norm_classifier_matches_torch_weight_norm(class_count):
    classifier = WeightNormClassifier(12, class_count).double()
    vectors = torch.randn(5, 12, dtype=torch.float64)
    reference = ReferenceClassifier(classifier.weight)
    for module in (classifier, reference):
        module(vectors).logsumexp(1).sum().backward()
    reference_gain, reference_weight = reference.parameters()
    tolerances = {"rtol": 1e-6, "atol": 1e-7}  # the classifier's gains are initialised from fp32 norms
    torch.testing.assert_close(classifier(vectors), reference(vectors), **tolerances)
    torch.testing.assert_close(classifier.weight.grad, reference_weight.grad, **tolerances)
    torch.testing.assert_close(classifier.gain.grad, reference_gain.grad.flatten(), **tolerances)
