"""The public `check`: the conformance checks that every method and backbone must pass, built in or from a plugin."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fsl_train.checkpoint import Checkpoint, StoreReference
from fsl_train.experiments.graph_safety import assert_capturable
from fsl_train.models.backbones import BACKBONES, get_backbone_builder
from fsl_train.models.methods import METHODS
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import EvaluationConfig, Recipe, Stage
from fsl_train.runtime.process import configure_process
from fsl_train.training.memory import declares_cuda_graph
from pipeline.images.preprocessing import Preprocessing
from pipeline.utils.errors import get_choice, get_error_message

EPISODE_COUNT = 2
# The next three differ, so that swapped axes change a shape.
WAY = 3
SHOT = 2
QUERY_COUNT = 4
DEFAULT_METHOD = "protonet"
DEFAULT_BACKBONE = "conv4"


class ModelFixture:
    """A newly initialised model of `method` on `backbone`, with random episodes of `size` x `size` images."""

    def __init__(self, method: str, backbone: str, size: int) -> None:
        self.recipe = Recipe(
            method=method,
            backbone=backbone,
            images=Preprocessing(size=size, resize=size, channels=3, mean=(0, 0, 0), std=(1, 1, 1)),
            test=EvaluationConfig(way=WAY, shot=SHOT),
            stages=(Stage(name="check", steps=1),),
        )
        self.model = FewShotModel.create_initialized(self.recipe)
        self.support = self.generate_images(EPISODE_COUNT, WAY, SHOT)
        self.query = self.generate_images(EPISODE_COUNT, QUERY_COUNT)
        # The initial running statistics shrink the features layer by layer, until all logits are nearly equal.
        for module in self.model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.momentum = 1.0
        self.compute_logits(self.support[:1], self.query[:1])

    def generate_images(self, *shape: int) -> Tensor:
        """Return random images, [*`shape`, 3, size, size], each with its own mean colour."""
        size = self.recipe.images.size
        return torch.randn(*shape, 3, size, size) + torch.randn(*shape, 3, 1, 1)

    @torch.no_grad()
    def compute_logits(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the model's logits for `query`, given `support` and its `mask`, without gradients."""
        return self.model(support, query, mask)


def _assert_logits_close(actual: Tensor, expected: Tensor, message: str) -> None:
    spread = (expected - expected.mean(-1, keepdim=True)).abs().max()
    tolerance = 1e-3 * spread + 1e-5 * expected.abs().max()
    if actual.shape != expected.shape or not (actual - expected).abs().max() <= tolerance:
        raise AssertionError(message)


def _check_logit_shape(fixture: ModelFixture) -> None:
    head = fixture.model.eval().head
    other_way = WAY if head.fixed_way else WAY + 1
    other_shot = SHOT if head.fixed_shot else SHOT - 1
    for way, shot in ((WAY, SHOT), (other_way, other_shot)):
        logits = fixture.compute_logits(fixture.generate_images(1, way, shot), fixture.query[:1])
        expected_shape = [1, QUERY_COUNT, way]
        if list(logits.shape) != expected_shape or not logits.isfinite().all():
            raise AssertionError(f"at {way}-way {shot}-shot, expected finite {expected_shape}: got {logits.shape}")


def _check_query_independence(fixture: ModelFixture) -> None:
    if fixture.model.head.transductive:
        return
    fixture.model.eval()
    support = fixture.support[:1]
    expected = fixture.compute_logits(support, fixture.query[:1])[:, :2]
    changed_query = torch.cat([3 * fixture.generate_images(1, 1), fixture.query[:1, :2]], 1)
    _assert_logits_close(
        fixture.compute_logits(support, changed_query)[:, 1:], expected, "other queries change the logits"
    )


def _check_episode_independence(fixture: ModelFixture) -> None:
    fixture.model.eval()
    episodes = zip(fixture.support, fixture.query, strict=True)
    expected = torch.cat([fixture.compute_logits(support[None], query[None]) for support, query in episodes])
    _assert_logits_close(
        fixture.compute_logits(fixture.support, fixture.query), expected, "other episodes change the logits"
    )


def _check_support_mask(fixture: ModelFixture) -> None:
    fixture.model.eval()
    support = fixture.support[:1]
    query = fixture.query[:1]
    mask = torch.ones(1, WAY, SHOT, dtype=torch.bool)
    actual = fixture.compute_logits(support, query, mask)
    _assert_logits_close(actual, fixture.compute_logits(support, query), "an all-true mask changes the logits")

    mask[0, 1, -1] = False
    changed_support = support.clone()
    changed_support[0, 1, -1] = fixture.generate_images()
    actual = fixture.compute_logits(changed_support, query, mask)
    _assert_logits_close(actual, fixture.compute_logits(support, query, mask), "a masked image changes the logits")


def _check_checkpoint_round_trip(fixture: ModelFixture) -> None:
    checkpoint = Checkpoint(
        recipe=fixture.recipe,
        store=StoreReference(path="", fingerprint="", variant={}),
        trained_on=[],
        seed=0,
        versions={},
        weights=dict(fixture.model.eval().state_dict()),
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.pt")
        checkpoint.save(path)
        reloaded_model = Checkpoint.load(path).build_model()
    support = fixture.support[:1]
    query = fixture.query[:1]
    with torch.no_grad():
        actual = reloaded_model(support, query)
    _assert_logits_close(
        actual, fixture.compute_logits(support, query), "the reloaded model differs: is all its state saved?"
    )


def _check_gradients(fixture: ModelFixture) -> None:
    model = fixture.model.train()
    labels = torch.arange(QUERY_COUNT)[None] % WAY
    model.head.loss(model(fixture.support[:1], fixture.query[:1]), labels).mean().backward()
    invalid_names = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not _is_valid_gradient(name, parameter.grad)
    ]
    if invalid_names:
        raise AssertionError(f"no finite, non-zero gradient for {', '.join(invalid_names)}")


def _is_valid_gradient(parameter_name: str, gradient: Tensor | None) -> bool:
    if gradient is None or not gradient.isfinite().all():
        return False
    # A bias can cancel exactly: before batch norm, or when it shifts all logits equally.
    return bool(gradient.any()) or parameter_name.endswith("bias")


def _check_cuda_graph_declaration(fixture: ModelFixture) -> None:
    for stage in (
        Stage(name="episodes", steps=1, episodes=EPISODE_COUNT, way=WAY, shot=SHOT, query=QUERY_COUNT),
        Stage(name="classes", kind="classes", steps=1, batch=QUERY_COUNT),
    ):
        if declares_cuda_graph(fixture.model, stage):
            assert_capturable(fixture.model, stage)


# By their keys in the result of `check`.
CHECKS: dict[str, Callable[[ModelFixture], None]] = {
    "logits have the right shape": _check_logit_shape,
    "queries are independent": _check_query_independence,
    "episodes are independent": _check_episode_independence,
    "masked supports are ignored": _check_support_mask,
    "a checkpoint round trips": _check_checkpoint_round_trip,
    "every parameter gets a gradient": _check_gradients,
    "a declared CUDA graph can be captured": _check_cuda_graph_declaration,
}


def check(method: str, backbone: str, size: int = 84) -> dict[str, str | None]:
    """Run the checks on `method` with `backbone`, on random images of `size` x `size` pixels.

    Return each check's name with its failure message, or with None if it passes.
    """
    configure_process()
    get_choice(METHODS, method, "method")
    get_backbone_builder(backbone)
    failures: dict[str, str | None] = dict.fromkeys(CHECKS)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        fixture = ModelFixture(method, backbone, size)
        for name, run_check in CHECKS.items():
            try:
                run_check(fixture)
            except (AssertionError, RuntimeError) as error:
                failures[name] = get_error_message(error)
    return failures


def list_models_to_check(method: str | None, backbone: str | None) -> list[tuple[str, str]]:
    """Return the (method, backbone) pairs to check: `method` on `backbone`, with a default for either.

    With neither, return each method of a plugin on the default backbone, and each backbone with the default method.
    """
    plugin_models = [(name, DEFAULT_BACKBONE) for name in METHODS.added]
    plugin_models += [(DEFAULT_METHOD, name) for name in BACKBONES.added]
    if plugin_models and not (method or backbone):
        return plugin_models
    return [(method or DEFAULT_METHOD, backbone or DEFAULT_BACKBONE)]
