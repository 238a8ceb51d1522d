"""Applies --set to a recipe's table, and records each key by its full path so that nothing else is adjusted."""

import copy
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from fsl_train.recipes.loading import MAX_TOML_DEPTH, TomlTable, merge_tables, parse_toml
from fsl_train.recipes.schema import KEYS_BY_KIND, Stage
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError

# Such as ("test", "way"), or ("stages", 0, "lr") for the first stage's.
type KeyPath = tuple[str | int, ...]

_SCHEDULE_KEYS = ("hold", "period", "factor")


class RecipeOverrides(BaseConfig):
    """The options of `train` that select and change a recipe."""

    recipe: str | Path | None = None
    method: str | None = None
    backbone: str | None = None
    way: int | None = None
    shot: int | None = None
    query: int | None = None
    episodes: int | None = None
    steps: int | None = None
    test_way: int | None = None
    settings: dict[str, Any] = Field(default_factory=dict)


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse each KEY=VALUE of `pairs`, where VALUE is TOML or a bare word."""
    settings = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator:
            raise FewshardError(f"--set takes KEY=VALUE, such as lr=0.01, not {pair!r}.")
        try:
            settings[key.strip()] = parse_toml(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key.strip()] = text.strip()
        except ValueError as error:
            raise FewshardError(f"Cannot read the value of --set {key}: {error}.") from None
    return settings


def apply_settings(table: TomlTable, settings: Mapping[str, Any]) -> set[KeyPath]:
    """Write `settings` into `table`, and return the paths that they set."""
    paths: set[KeyPath] = set()
    for key, value in settings.items():
        indices, components = _find_targets(table, key)
        changes = value
        for component in reversed(components):
            changes = {component: changes}
        for index in indices:
            target = table if index is None else table["stages"][index]
            prefix: KeyPath = () if index is None else ("stages", index)
            if components == ["schedule"] and value != target.get("schedule"):
                for name in _SCHEDULE_KEYS:  # they belonged to the schedule that is replaced
                    if (*prefix, name) not in paths:
                        target.pop(name, None)
            target.update(merge_tables(target, copy.deepcopy(changes)))
            paths.update(_iterate_paths(changes, prefix))
    return paths


def _find_targets(table: TomlTable, key: str) -> tuple[Sequence[int | None], list[str]]:
    """Return the indices of the stages that `key` addresses, or [None] for the top level, and its path in them.

    `lr` means every stage's, `stages.pretrain.lr` one stage's, and any other key is a path from the top.
    """
    components = key.split(".")
    stages = table["stages"]
    if len(components) > MAX_TOML_DEPTH:
        raise FewshardError(
            f"A key of --set has at most {MAX_TOML_DEPTH} components, and this one has {len(components):,}."
        )
    if components[0] == "stages" and len(components) > 2:
        return _find_stages_by_name(stages, components[1], key), components[2:]
    if components[0] in Stage.model_fields:
        return _find_stages_by_field(stages, components[0], key), components
    return [None], components


def _find_stages_by_name(stages: list[TomlTable], name_or_index: str, key: str) -> list[int]:
    indices = [index for index, stage in enumerate(stages) if name_or_index in (str(index), stage["name"])]
    if not indices:
        names = ", ".join(stage["name"] for stage in stages)
        raise FewshardError(f"Cannot set {key}: the recipe's stages are {names}.")
    return indices


def _find_stages_by_field(stages: list[TomlTable], field: str, key: str) -> list[int]:
    """Return the indices of the `stages` whose kind takes `field`. They are unparsed tables, not `Stage` records."""
    stage_kinds = [stage.get("kind", "episodes") for stage in stages]
    kinds = [kind for kind, fields in KEYS_BY_KIND.items() if field in fields] or list(KEYS_BY_KIND)
    if field == "episodes" and "episodes" in stage_kinds:
        kinds = ["episodes"]
    indices = [index for index, kind in enumerate(stage_kinds) if kind in kinds]
    if not indices:
        raise FewshardError(f"{key} would have no effect: the recipe has no stage of kind {kinds[0]}.")
    return indices


def _iterate_paths(table: TomlTable, prefix: KeyPath) -> Iterator[KeyPath]:
    for key, value in table.items():
        yield (*prefix, key)
        if isinstance(value, dict):
            yield from _iterate_paths(value, (*prefix, key))
