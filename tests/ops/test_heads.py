"""Tests of the heads' fused CPU kernels against the reference networks in fp64."""

import copy
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fsl_train.models.layers.relation import RelationModule
from fsl_train.models.layers.relation3d import Relation3d
from fsl_train.models.methods.dn4 import DN4
from fsl_train.ops import heads, use_reference_ops
from fsl_train.ops.cpu import neighbors, relation, relation3d
from fsl_train.ops.cpu.vectors import has_avx2
from tests.helpers.relation_checks import randomize_norms
from tests.references.proxynet import ReferenceRelation3d
from tests.references.relationnet import ReferenceRelationModule

requires_avx2 = pytest.mark.skipif(not has_avx2(), reason="the neighbour search requires AVX2")


@pytest.fixture
def launches(monkeypatch):
    """Fuse inputs of any size, disable gradients, and return a mock that records the kernel launches."""
    torch.manual_seed(0)
    monkeypatch.setattr(heads, "MIN_FUSED_MULTIPLICATIONS", 0)
    launch_kernel = Mock(wraps=relation.launch_kernel)
    for module in (neighbors, relation, relation3d):
        monkeypatch.setattr(module, "launch_kernel", launch_kernel)
    with torch.no_grad():
        yield launch_kernel


@pytest.fixture(params=[1, 3])
def thread_count(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(original_count)


def generate_descriptors(*shape):
    return F.normalize(torch.randn(shape), dim=-1)


@pytest.mark.usefixtures("thread_count")
@pytest.mark.parametrize(("shape", "query_count"), [((1, 1, 16), 1), ((2, 3, 64), 2), ((5, 4, 48), 4)])
def test_relation3d_matches_conv3d(launches, shape, query_count):
    module = randomize_norms(Relation3d(shape[2])).eval()
    reference = copy.deepcopy(ReferenceRelation3d(module)).eval()
    proxies = torch.randn(2, 2, *shape)
    queries = torch.randn(2, query_count, *shape)
    episodes = zip(proxies.double().movedim(-1, 2), queries.double().movedim(-1, 2), strict=True)
    expected = torch.stack([reference(*episode) for episode in episodes])
    assert expected.min() > 0
    assert_close(module.float()(proxies, queries), expected.float())
    assert launches.called


@pytest.mark.usefixtures("thread_count")
@pytest.mark.parametrize(
    ("shape", "is_fused"),
    [((21, 21, 32), True), ((18, 19, 16), True), ((17, 18, 16), False), ((18, 22, 16), False), ((18, 18, 8), False)],
)
def test_relation_module_matches_reference(launches, shape, is_fused):
    module = randomize_norms(RelationModule((shape[2], *shape[:2]))).eval()
    reference = copy.deepcopy(ReferenceRelationModule(module)).eval()
    classes = torch.randn(2, 3, 3, *shape)
    queries = torch.randn(2, 3, *shape)  # 27 pairs, which is more than one block
    pairs = torch.cat(torch.broadcast_tensors(classes[:, None], queries[:, :, None, None]), -1)
    expected = reference.layers(pairs.double().flatten(0, 3).movedim(-1, 1)).view(2, 3, 3, 3)
    assert expected.std() > 1e-3
    assert_close(module.float()(classes, queries), expected.float())
    assert launches.called == is_fused


@requires_avx2
@pytest.mark.usefixtures("thread_count")
@pytest.mark.parametrize(("position_count", "k"), [(1, 3), (7, 1), (7, 16), (49, 3)])
def test_dn4_matches_topk_on_valid_supports(launches, position_count, k):
    support = generate_descriptors(2, 2, 3, position_count, 32)
    support[:, :, 2] = support[:, :, 1]  # ties
    query = generate_descriptors(2, 5, position_count, 32)
    mask = torch.tensor([[[1, 1, 1], [0, 1, 0]], [[1, 0, 1], [0, 1, 1]]], dtype=torch.bool)
    logits = DN4(DN4.Options(k=k), (32, position_count, 1), 2, 3)(support, query, mask)
    for episode, class_index in torch.ones(2, 2).nonzero():
        descriptors = support[episode, class_index][mask[episode, class_index]].flatten(0, 1)
        cosines = query[episode].double() @ descriptors.double().T
        expected = cosines.topk(min(k, len(descriptors))).values.sum((1, 2))
        assert_close(logits[episode, :, class_index], expected.float(), rtol=1e-6, atol=1e-4)
    assert launches.called


@requires_avx2
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_cosines_do_not_overflow(launches, dtype, sign):
    support = torch.eye(16, dtype=dtype)[None]
    logits = heads.sum_nearest_cosines(support, torch.ones(1, 16, dtype=torch.bool), sign * support, 1)
    assert logits.tolist() == [[16 if sign == 1 else 0]]


def test_dn4_does_not_fuse_non_finite_descriptors(launches):
    support = generate_descriptors(2, 9, 16)
    support[0, 0] = torch.nan
    assert not heads.should_fuse_neighbor_search(support, generate_descriptors(2, 9, 16), 3)


def test_bf16_inputs_give_fp32_results(launches):
    cases = [
        (Relation3d(32), torch.randn(1, 2, 3, 3, 32), torch.randn(1, 2, 3, 3, 32)),
        (RelationModule((16, 18, 18)), torch.randn(1, 2, 1, 18, 18, 16), torch.randn(1, 2, 18, 18, 16)),
    ]
    for module, classes, queries in cases:
        expected = randomize_norms(module).float().eval()(classes, queries)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(module(classes.bfloat16(), queries.bfloat16()), expected, rtol=0, atol=0.02)
    assert launches.call_count == 4


def test_gradients_reference_mode_training_and_fp64_use_torch(launches):
    module = Relation3d(32).eval()
    maps = torch.randn(1, 2, 3, 3, 32)
    with torch.enable_grad():
        module(maps, maps)
    with use_reference_ops():
        module(maps, maps)
    module.train()(maps, maps)
    module.eval().double()(maps.double(), maps.double())
    assert not launches.called


@torch.no_grad()
def test_small_inputs_are_not_fused():
    maps = torch.zeros(1, 1, 21, 21, 64)
    assert not heads.should_fuse_relation3d(maps, maps, torch.zeros(1, 4, 3, 3, 3))
    assert not heads.should_fuse_relation(maps, maps, torch.zeros(64, 64, 3, 3))
    assert not heads.should_fuse_neighbor_search(torch.zeros(5, 441, 64), torch.zeros(1, 441, 64), 3)
