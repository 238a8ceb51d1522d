"""The built-in recipes, and reading a recipe file with what it extends."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from pipeline.utils.errors import FewshardError, get_choice

TomlTable = dict[str, Any]
MAX_TOML_DEPTH = 32
BUILTIN_RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.toml"))}


def parse_toml(text: str) -> TomlTable:
    """Parse `text`, and raise ValueError if it nests deeper than the recursive code that reads it can follow."""
    depth_error = ValueError(f"it nests tables or arrays over {MAX_TOML_DEPTH} levels deep")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise depth_error from None
    level: list[Any] = [table]
    for _ in range(MAX_TOML_DEPTH):
        containers = (value for value in level if isinstance(value, dict | list))
        level = [child for value in containers for child in (value.values() if isinstance(value, dict) else value)]
    if level:
        raise depth_error
    return table


def get_recipe_path(name: str | Path) -> Path:
    """Return the file of the recipe `name`, which is a built-in recipe's name or a path."""
    if str(name) not in BUILTIN_RECIPES and (Path(name).is_file() or Path(name).suffix == ".toml"):
        return Path(name)
    return get_choice(BUILTIN_RECIPES, str(name), "recipe")


def read_recipe(name: str | Path) -> TomlTable:
    """Return the table of the recipe `name`, with `extends` expanded at the top level and in each [on.*] table."""
    path = get_recipe_path(name)
    try:
        table = parse_toml(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FewshardError(f"Cannot read the recipe {path}: {error}") from None
    overlays = table.get("on")
    if isinstance(overlays, dict):
        table["on"] = {
            key: _expand_extends(overlay) if isinstance(overlay, dict) else overlay for key, overlay in overlays.items()
        }
    return _expand_extends(table)


def format_recipe(name: str | Path) -> str:
    """Return the recipe `name` as editable TOML: the file's own text, unless it has `extends` to expand."""
    table = read_recipe(name)
    text = get_recipe_path(name).read_text("utf-8-sig")
    return (text if tomllib.loads(text) == table else tomli_w.dumps(table)).rstrip()


def describe_recipes() -> dict[str, str]:
    """Return the description of each built-in recipe, by name."""
    return {name: read_recipe(name)["description"] for name in BUILTIN_RECIPES}


def merge_tables(base: TomlTable, changes: TomlTable) -> TomlTable:
    """Return `base` with `changes`. Tables merge key by key; any other value, such as the stages, is replaced."""
    return base | {
        key: merge_tables(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


def _expand_extends(table: TomlTable) -> TomlTable:
    if "extends" not in table:
        return table
    base = read_recipe(get_choice(BUILTIN_RECIPES, str(table["extends"]), "recipe to extend"))
    return merge_tables(base, {key: value for key, value in table.items() if key != "extends"})
