"""timm's models, as `timm/<name>`, with weights from the Hugging Face Hub."""

import re
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from fsl_train.models.backbones.base import Variant
from pipeline.utils.errors import FewshardError, get_error_message

TIMM_PREFIX = "timm/"
DEFAULT_PRETRAINED_BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"
DINOV2_IMAGE_SIZES = {"size": 224, "resize": 256}  # as evaluated in its paper; timm's 518 px costs seven times as much


class TimmBackbone(nn.Module):
    """The timm model `name`. It is built with random weights, so that loading a checkpoint needs no download."""

    def __init__(self, name: str, in_channels: int, variant: Variant) -> None:
        super().__init__()
        self.name = name
        self.has_global_pool = variant.has_global_pool
        self._model_arguments: dict[str, Any] = {
            "model_name": name.removeprefix(TIMM_PREFIX),
            "num_classes": 0,
            "in_chans": in_channels,
        }
        if _get_pretrained_config(name).fixed_input_size:
            self._model_arguments["img_size"] = variant.size
        if variant.native_embedding:
            self._model_arguments |= get_native_arguments(name)
        if not self.has_global_pool:  # feature maps come before any projection
            self._model_arguments["num_classes"] = 0
        self.network = _import_timm().create_model(**self._model_arguments)

    def load_pretrained_weights(self) -> None:
        """Load the weights from the Hugging Face Hub or its local cache."""
        try:
            pretrained_network = _import_timm().create_model(pretrained=True, **self._model_arguments)
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            causes = [cause for cause in (error, error.__cause__) if isinstance(cause, Exception)]
            details = "; ".join(f"{type(cause).__name__}: {get_error_message(cause)}" for cause in causes)
            raise FewshardError(
                f"Could not load the weights of {self.name} from the Hugging Face Hub. {details}\n"
                "Without a network, set HF_HOME to a cache that contains them."
            ) from error
        self.network.load_state_dict(pretrained_network.state_dict())

    def set_grad_checkpointing(self, enable: bool) -> None:
        """Set gradient checkpointing to `enable`, if the model supports it."""
        with suppress(AssertionError):  # raised by a timm model that does not support it
            self.network.set_grad_checkpointing(enable)

    def get_checkpoint_boundaries(self) -> list[nn.Module]:
        """Return the modules whose outputs timm lists as features. A checkpointed segment lies between two."""
        modules = dict(self.network.named_modules())
        names = (feature.get("module") for feature in getattr(self.network, "feature_info", ()))
        return [modules[name] for name in names if name in modules]

    def forward(self, x: Tensor) -> Tensor:
        """Return the features [n, C, H, W] of the images `x`. With global pooling, H and W are 1."""
        if self.has_global_pool:
            return self.network(x)[..., None, None]
        return self.network.forward_intermediates(x, indices=1, norm=True, intermediates_only=True)[0]


def is_pretrained(name: str | None) -> bool:
    """Return whether the backbone `name` refers to a timm model."""
    return name is not None and name.startswith(TIMM_PREFIX)


def get_native_arguments(name: str) -> dict[str, Any]:
    """Return the arguments of `timm.create_model` that the authors' embedding of model `name` needs, if any."""
    config = _get_pretrained_config(name)
    architecture = config.architecture
    tag = config.tag or ""
    arguments: dict[str, Any] = {}
    if re.match(r"vit_.*dinov3", architecture):
        arguments["global_pool"] = "token"
    # timm stores a contrastive model's image projection as its classifier, until fine-tuning replaces it.
    if re.search("clip|pe_core", f"{architecture}.{tag}") and "ft_" not in tag and config.num_classes:
        arguments["num_classes"] = config.num_classes
    if "quickgelu" in str(config.notes) and "quickgelu" not in architecture:
        arguments["model_name"] = f"{architecture.replace('_clip_', '_clip_quickgelu_')}.{tag}"
    return arguments


def get_pretrained_preprocessing(name: str) -> dict[str, Any]:
    """Return the fields of `Preprocessing` for the input that the timm model `name` expects."""
    config = _get_pretrained_config(name)
    channels, size = config.input_size[:2]
    return {
        "size": size,
        "resize": max(size, int(size / config.crop_pct)),
        "fit": "squash" if config.crop_mode == "squash" else "crop",
        "resample": config.interpolation,
        "channels": channels,
        "mean": config.mean,
        "std": config.std,
        **(DINOV2_IMAGE_SIZES if "dinov2" in name else {}),
    }


def get_pretraining_warnings(backbone: str) -> list[str]:
    """Return the notes that every result of `backbone` must include. There are none unless it is pretrained."""
    if not is_pretrained(backbone):
        return []
    return [
        f"Outside data: {backbone} was pretrained on other images, which may contain these classes. ImageNet contains "
        "all of miniImageNet's and many of CUB's, so do not compare with models trained from scratch."
    ]


def _get_pretrained_config(name: str) -> Any:
    timm = _import_timm()
    model_name = name.removeprefix(TIMM_PREFIX)
    config = None
    # `name` may come from an untrusted checkpoint. timm would load "hf-hub:..." or "local-dir:..." from that source.
    if re.fullmatch(r"\w[\w.-]*", model_name):
        with suppress(RuntimeError):  # a known model with an unknown tag
            config = timm.get_pretrained_cfg(model_name)
    if config is None or not config.has_weights:
        raise FewshardError(
            f"timm has no pretrained model {model_name!r}. timm.list_pretrained() lists the valid names."
        )
    return config


def _import_timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise FewshardError(
            'Pretrained backbones need timm. Install it with `pip install ".[timm]"` in a checkout of fewshard, or use '
            "a checkpoint of your own with --ckpt."
        ) from None
    return timm
