"""Few-shot image classification: prepare a store, train on it, and test on episodes.

Each name is imported when it is first used, so importing this module is instant.
"""

import os
import pkgutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from episodes.episode_shards import freeze as freeze
    from fsl_train.checkpoint import load_model as load_model
    from fsl_train.evaluation.evaluate import evaluate as evaluate
    from fsl_train.experiments.compare import compare as compare
    from fsl_train.experiments.conformance import check as check
    from fsl_train.experiments.hessian import hessian as hessian
    from fsl_train.experiments.preview import draw_episode as draw_episode
    from fsl_train.experiments.report import report as report
    from fsl_train.experiments.sweep.run import sweep as sweep
    from fsl_train.inference.classifier import Classifier as Classifier
    from fsl_train.inference.evaluate_support import evaluate_support as evaluate_support
    from fsl_train.inference.export import export as export
    from fsl_train.inference.predict import predict as predict
    from fsl_train.models.backbones.base import Variant as Variant
    from fsl_train.models.methods.base import Method as Method
    from fsl_train.models.plugins import load_plugin as load_plugin
    from fsl_train.models.plugins import register_backbone as register_backbone
    from fsl_train.models.plugins import register_method as register_method
    from fsl_train.ops.reference_mode import use_reference_ops as use_reference_ops
    from fsl_train.training.data import episodes as episodes
    from fsl_train.training.train import train as train
    from pipeline.locate import open_store as open_store
    from pipeline.prepare import prepare as prepare
    from pipeline.publish import pull as pull
    from pipeline.publish import push as push
    from pipeline.utils.config import BaseConfig as Options  # noqa: F401
    from pipeline.utils.errors import FewshardError as FewshardError

_EXPORTS = {
    "Classifier": "fsl_train.inference.classifier:Classifier",
    "FewshardError": "pipeline.utils.errors:FewshardError",
    "Method": "fsl_train.models.methods.base:Method",
    "Options": "pipeline.utils.config:BaseConfig",
    "Variant": "fsl_train.models.backbones.base:Variant",
    "check": "fsl_train.experiments.conformance:check",
    "compare": "fsl_train.experiments.compare:compare",
    "draw_episode": "fsl_train.experiments.preview:draw_episode",
    "episodes": "fsl_train.training.data:episodes",
    "evaluate": "fsl_train.evaluation.evaluate:evaluate",
    "evaluate_support": "fsl_train.inference.evaluate_support:evaluate_support",
    "export": "fsl_train.inference.export:export",
    "freeze": "episodes.episode_shards:freeze",
    "hessian": "fsl_train.experiments.hessian:hessian",
    "load_model": "fsl_train.checkpoint:load_model",
    "load_plugin": "fsl_train.models.plugins:load_plugin",
    "open_store": "pipeline.locate:open_store",
    "predict": "fsl_train.inference.predict:predict",
    "prepare": "pipeline.prepare:prepare",
    "pull": "pipeline.publish:pull",
    "push": "pipeline.publish:push",
    "register_backbone": "fsl_train.models.plugins:register_backbone",
    "register_method": "fsl_train.models.plugins:register_method",
    "report": "fsl_train.experiments.report:report",
    "sweep": "fsl_train.experiments.sweep.run:sweep",
    "train": "fsl_train.training.train:train",
    "use_reference_ops": "fsl_train.ops.reference_mode:use_reference_ops",
}
__all__ = list(_EXPORTS)

# OpenMP reads this when torch is imported. Its default lets an idle thread spin for milliseconds, which makes a step
# several times slower as soon as anything else, a decoding thread included, needs a core.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'fewshard' has no attribute {name!r}")
    return pkgutil.resolve_name(_EXPORTS[name])


def __dir__() -> list[str]:
    return sorted(_EXPORTS)


def _reject_shadowed_packages() -> None:
    """Raise if a user's module would be imported in place of one of our packages."""
    for name in ("pipeline", "episodes", "fsl_train"):
        spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
        origin = spec and spec.origin
        if origin and Path(origin).resolve() != (Path(__file__).parent / name / "__init__.py").resolve():
            raise ImportError(
                f"{origin} shadows fewshard's own package {name!r}. Rename it, or take its directory off sys.path.",
                name=name,
                path=origin,
            )


if __name__ in ("__main__", "__mp_main__"):  # `python -m fewshard`, and the workers that it spawns
    from fewshard_launcher import main

    if __name__ == "__main__":
        main()
else:
    _reject_shadowed_packages()
