"""A sweep's worker processes."""

import os
from pathlib import Path

import pytest

from fsl_train.models import plugins
from fsl_train.models.backbones import BACKBONES

PLUGIN_SOURCE = """
import os
from torch import nn
from fsl_train.models.plugins import register_backbone

class CrashingConv(nn.Conv2d):
    def forward(self, x):
        if os.getpid() != PARENT_PID:
            os._exit(1)
        return super().forward(x)

@register_backbone("small")
def build_small_backbone(channels, variant):
    open(f"pid-{os.getpid()}", "w").close()
    return nn.Conv2d(channels, 2, 8, stride=8)

@register_backbone("crashing")
def build_crashing_backbone(channels, variant):
    return CrashingConv(channels, 2, 8, stride=8)
"""


def test_workers_load_plugins_divide_jobs_and_recover_from_crash(run_sweep, monkeypatch, pytestconfig):
    monkeypatch.setattr(BACKBONES, "added", {})
    monkeypatch.setattr(plugins, "_loaded_paths", [])
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    Path("plugin.py").write_text(PLUGIN_SOURCE.replace("PARENT_PID", str(os.getpid())))
    plugins.load_plugin("plugin.py")
    body = """
        [axes.kind]
        first = { backbone = "small", finetune.lr = 0.01 }
        other = { backbone = "small", lr = 0.02 }
        crashes = { backbone = "crashing" }
        last = { backbone = "small", finetune.lr = 0.03 }
    """
    parallel = run_sweep(body, device="cpu,cpu")
    assert parallel.failed == ["kind=crashes"]
    assert "process died" in parallel.text
    assert len(list(Path().glob("pid-*"))) >= 3
    serial = run_sweep(body, out="serial", only=["kind=last"])
    assert serial.cells[0].accuracy == pytest.approx(parallel.cells[3].accuracy)

    Path("plugin.py").write_text("# edited")
    assert run_sweep(body, out="serial", only=["kind=last"]).cells[0].runs != serial.cells[0].runs
