"""How a stage is fitted to the free memory, and which models may run as a CUDA graph."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from torch import nn

import fewshard
from fsl_train.models.backbones import BACKBONES
from fsl_train.models.layers.conv_block import ConvBlock
from fsl_train.models.methods import METHODS
from fsl_train.training import memory, plan
from pipeline.utils.errors import FewshardError
from tests.helpers.steps import build_step_components

MEASURED_RUN = """
import re, sys, psutil, fewshard
from fsl_train.training import memory

def get_free_bytes(_):
    print(psutil.Process().memory_info().rss)
    return float(sys.argv[2])

memory.get_free_bytes = get_free_bytes
settings = {"images.size": 84, "precision": "fp32", "test.query": 1, "test.shot": 1}
fewshard.train(sys.argv[1], method="protonet", backbone="resnet12", way=6, shot=2, query=4, steps=2, settings=settings)
# getrusage would report the test runner's peak if that is higher: a child inherits it.
print(1024 * int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]))
"""

PLUGIN = """
from torch import nn
import fewshard

class UndeclaredBackbone(nn.Sequential):
    def __init__(self, channels, variant):
        super().__init__(nn.Conv2d(channels, 4, 5, 4))

class DeclaredBackbone(UndeclaredBackbone):
    supports_cuda_graph = True

class UndeclaredMethod(fewshard.Method):
    def forward(self, support, query, mask=None):
        return query @ support.mean(2).mT

class DeclaredMethod(UndeclaredMethod):
    supports_cuda_graph = True

fewshard.register_backbone("undeclared")(UndeclaredBackbone)
fewshard.register_backbone("declared")(DeclaredBackbone)
fewshard.register_method("undeclared")(UndeclaredMethod)
fewshard.register_method("declared")(DeclaredMethod)
"""


class BackboneWithoutCheckpointing(nn.Sequential):
    """Rejects gradient checkpointing in the way that some timm models do."""

    def __init__(self, channels, variant):
        super().__init__(nn.Conv2d(channels, 4, 5, 4))

    def set_grad_checkpointing(self, enable=True):
        assert not enable, "gradient checkpointing not supported"


def build_deep_backbone(channels, variant):
    return nn.Sequential(*(ConvBlock(in_channels, 16, pool=False) for in_channels in [channels, *[16] * 5]))


def mock_free_bytes(monkeypatch, free_bytes):
    monkeypatch.setattr(memory, "get_free_bytes", lambda _: free_bytes)


def test_less_memory_enables_recomputation_and_then_suggests_smaller_shape(store, monkeypatch, capsys):
    monkeypatch.setitem(BACKBONES.added, "deep", build_deep_backbone)
    options = {"method": "protonet", "backbone": "deep", "shot": 2, "steps": 1}
    recomputed = []
    with pytest.raises(FewshardError, match="GB are free") as caught:
        for power in range(30):
            mock_free_bytes(monkeypatch, 8e7 * 0.8**power)
            fewshard.train(store, way=6, query=6, **options)
            recomputed.append("Recomputing" in capsys.readouterr().err)
    assert recomputed == sorted(recomputed)
    assert set(recomputed) == {False, True}
    way, query = map(int, re.search(r"--way (\d+) --query (\d+) fits", caught.value.message).groups())
    assert fewshard.train(store, way=way, query=query, **options).steps == 1


def test_step_over_half_of_free_memory_disables_pixel_cache(store, monkeypatch):
    open_loader = Mock(wraps=plan.open_loader)
    monkeypatch.setattr(plan, "open_loader", open_loader)
    with pytest.raises(FewshardError, match="GB are free"):
        for power in range(30):
            mock_free_bytes(monkeypatch, 2e8 * 0.6**power)
            fewshard.train(store, method="protonet", steps=1, settings={"recompute": False})
    may_cache_pixels = [call.args[-1] for call in open_loader.call_args_list]
    assert may_cache_pixels[0] is True
    assert may_cache_pixels[-1] is False


def test_peak_memory_with_recomputation_stays_within_free_memory(store):
    free_bytes = 1.4e9
    environment = os.environ | {"PYTHONPATH": str(Path(fewshard.__file__).parent)}
    command = [sys.executable, "-c", MEASURED_RUN, store.path, str(free_bytes)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert "Recomputing" in result.stderr
    initial_bytes, peak_bytes = map(int, result.stdout.split())
    assert peak_bytes - initial_bytes < free_bytes


@pytest.mark.parametrize("settings", [{}, {"recompute": True}])
def test_backbone_that_rejects_gradient_checkpointing_trains(store, monkeypatch, settings):
    monkeypatch.setitem(BACKBONES.added, "unsupported", BackboneWithoutCheckpointing)
    assert fewshard.train(store, method="protonet", backbone="unsupported", steps=1, settings=settings).steps == 1


@pytest.mark.parametrize("backbone", ["declared", "undeclared"])
@pytest.mark.parametrize("method", ["declared", "undeclared"])
def test_cuda_graph_needs_flag_of_both_plugin_backbone_and_method(store, monkeypatch, method, backbone):
    monkeypatch.setattr(BACKBONES, "added", {})
    monkeypatch.setattr(METHODS, "added", {})
    Path("plugin.py").write_text(PLUGIN)
    fewshard.load_plugin("plugin.py")
    model, _, _ = build_step_components(store, method=method, backbone=backbone)
    assert model.supports_cuda_graph is (method == backbone == "declared")
