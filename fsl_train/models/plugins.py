"""Registration of user-defined methods and backbones, and loading of the Python files that define them."""

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsl_train.models.backbones import BACKBONES
from fsl_train.models.methods import METHODS
from fsl_train.models.methods.base import Method
from fsl_train.models.registry import Registry
from pipeline.utils.errors import FewshardError

_loaded_paths: list[Path] = []


def register_method[T](name: str) -> Callable[[T], T]:
    """Return a decorator that registers a subclass of `Method` under `name`."""

    def register_class(method: T) -> T:
        is_method = isinstance(method, type) and issubclass(method, Method)
        return _register_entry(METHODS, name, method, has_valid_type=is_method)

    return register_class


def register_backbone[T](name: str) -> Callable[[T], T]:
    """Return a decorator that registers a backbone builder, a function of (input channels, `Variant`), under `name`."""
    return lambda builder: _register_entry(BACKBONES, name, builder, has_valid_type=callable(builder))


def _register_entry[T](registry: Registry[Any], name: str, entry: T, has_valid_type: bool) -> T:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w+-]*", name):
        raise FewshardError(f"Cannot register {name!r}: a name may contain only letters, digits, +, - and _.")
    if not has_valid_type:
        raise FewshardError(
            f"Cannot register {name}: a method must subclass fewshard.Method, and a backbone must be callable."
        )
    # Running the same definition again, as in a notebook, replaces it.
    previous_entry = registry.added.get(name, entry)
    if name in registry.built_in or _get_source_path(previous_entry) != _get_source_path(entry):
        raise FewshardError(f"The name {name} is already registered. Use another name.")
    registry.added[name] = entry
    return entry


def _get_source_path(entry: Any) -> str:
    """Return the path of the file that defines `entry`, or its module's name if the module has no file."""
    entry = getattr(entry, "func", entry)  # unwraps a functools.partial
    return getattr(sys.modules.get(entry.__module__), "__file__", None) or entry.__module__


def load_plugin(path: str | Path) -> None:
    """Execute the plugin file at `path`, unless it is already loaded.

    An exception in the plugin's code propagates with its traceback, which the plugin's author needs.
    """
    path = Path(path).resolve()
    if path in _loaded_paths:
        return
    spec = importlib.util.spec_from_file_location(f"fewshard_plugin_{len(_loaded_paths)}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FewshardError(f"The plugin {path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    previous_count = len(METHODS) + len(BACKBONES)
    spec.loader.exec_module(module)
    if len(METHODS) + len(BACKBONES) == previous_count:
        raise FewshardError(f"{path} registers nothing. Use @fewshard.register_method or @fewshard.register_backbone.")
    _loaded_paths.append(path)


def get_loaded_plugins() -> list[Path]:
    """Return the paths of the loaded plugin files, in loading order."""
    return list(_loaded_paths)


def get_plugin_paths(method: str, backbone: str) -> tuple[str, ...]:
    """Return the paths of the files that define `method` and `backbone`, omitting built-in ones.

    A checkpoint records these paths only to report them to the user.
    """
    entries = METHODS.added.get(method), BACKBONES.added.get(backbone)
    return tuple(sorted({_get_source_path(entry) for entry in entries if entry is not None}))
