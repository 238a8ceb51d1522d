"""Comparison of an optimised network with its reference network, in fp64."""

import torch

from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import Recipe


def build_model(method, size=16, way=5, shot=5, backbone="conv4", **options):
    """Return a seeded model of `method` with `options`, for images of `size` pixels and tests of `way` and `shot`."""
    torch.manual_seed(0)
    table = {
        "method": method,
        "backbone": backbone,
        "options": options,
        "images": {"size": size, "resize": size, "channels": 3, "mean": [0.5] * 3, "std": [0.5] * 3},
        "test": {"way": way, "shot": shot},
        "stages": [{"name": "episodes", "steps": 1}],
    }
    return FewShotModel(Recipe.parse(table, "the test's recipe"))


def assert_matches_reference(model, reference_factory, size=16, sizes=None):
    """Assert that `model` and `reference_factory(model)` give equal logits, losses and gradients.

    The images have `size` pixels. `sizes` lists each episode's class sizes, by default two 3-way 2-shot episodes.
    """
    model = model.double()
    reference = reference_factory(model)
    class_sizes = torch.tensor(sizes or [[2, 2, 2]] * 2)
    mask = torch.arange(class_sizes.max()) < class_sizes[..., None]
    support = torch.randn(*mask.shape, 3, size, size, dtype=torch.float64)
    query = torch.randn(len(mask), 4, 3, size, size, dtype=torch.float64)
    labels = torch.randint(mask.shape[1], query.shape[:2])

    logits = model(support, query, mask if sizes else None)
    model.head.loss(logits, labels).sum().backward()
    for index, classes in enumerate(support):
        if sizes:
            maps = [reference.backbone(images[:count]) for images, count in zip(classes, sizes[index], strict=True)]
            expected_logits = reference.compute_logits(maps, reference.backbone(query[index]))
        else:
            expected_logits = reference(classes, query[index])
        torch.testing.assert_close(logits[index], expected_logits, rtol=1e-8, atol=1e-9)
        expected_loss = reference.loss(expected_logits, labels[index])
        torch.testing.assert_close(model.head.loss(logits, labels)[index], expected_loss)
        expected_loss.backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-7, atol=1e-9)
    assert all(parameter.grad.abs().max() > 1e-9 for parameter in reference.parameters() if parameter.ndim > 1)


def count_parameters(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
