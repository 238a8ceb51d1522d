"""Tests that the exports, the commands' options and the flags in error messages match the public functions."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer

import cli
import fewshard
from pipeline.utils.errors import get_parameter_name

ROOT = Path(fewshard.__file__).parent
COMMANDS = typer.main.get_group(cli.app).commands
# The public functions behind each command that does not simply call the function of its own name.
COMMAND_FUNCTIONS = {
    "demo": [],
    "eval": ["evaluate", "evaluate_support"],
    "info": ["open_store", "draw_episode"],
    "recipes": [],
    "verify": ["open_store"],
}
# Options that the command line handles itself: the format and file of its output, and what it loads first.
COMMON_CLI_OPTIONS = {"as_json", "plugins"}
CLI_OPTIONS = {"compare": {"out"}, "info": {"episode"}, "predict": {"as_csv", "out"}}
RENAMED_ARGUMENTS = {("prepare", "sources"): "source", ("sweep", "grid"): "name_or_file"}  # all are positional
FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*")


def get_named_parameters(function):
    """Return the parameters of `function` by name, without *args and **kwargs."""
    return {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def read_declared_exports():
    """Return the imports that fewshard.py declares for type checkers, as {name: "module:attribute"}."""
    tree = ast.parse(Path(fewshard.__file__).read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    return {alias.asname: f"{node.module}:{alias.name}" for node in imports for alias in node.names}


def find_message_flags(path):
    """Return the flags in the string literals of the module at `path`, except for its docstrings.

    Messages are often assembled before the `raise`, so this covers more than the arguments of FewshardError.
    """
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    literals = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return {flag for literal in literals if isinstance(literal, str) for flag in FLAG_PATTERN.findall(literal)}


@pytest.mark.parametrize("command_name", [name for name in COMMANDS if COMMAND_FUNCTIONS.get(name) != []])
def test_command_options_match_function_parameters(command_name):
    function_names = COMMAND_FUNCTIONS.get(command_name, [command_name])
    signatures = [get_named_parameters(getattr(fewshard, name)) for name in function_names]
    for option in COMMANDS[command_name].params:
        if option.name in COMMON_CLI_OPTIONS | CLI_OPTIONS.get(command_name, set()):
            continue
        name = RENAMED_ARGUMENTS.get((command_name, option.name), option.name)
        parameters = [signature[name] for signature in signatures if name in signature]
        assert parameters, f"{name} is not a parameter of {' or '.join(function_names)}."
        if option.default is not None:
            for parameter in parameters:
                assert parameter.default == option.default, f"The defaults of {name} differ."


def test_all_and_dir_list_every_export():
    expected = sorted(read_declared_exports())
    assert {"Classifier", "FewshardError", "prepare", "train"} <= set(expected)
    assert sorted(fewshard.__all__) == expected
    assert dir(fewshard) == expected


def test_every_export_resolves_to_its_declared_object():
    for name, target in read_declared_exports().items():
        assert getattr(fewshard, name) is pkgutil.resolve_name(target), name


def test_unknown_attribute_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'missing'"):
        _ = fewshard.missing


def test_flags_in_error_messages_map_to_public_parameters():
    functions = filter(inspect.isfunction, (getattr(fewshard, name) for name in fewshard.__all__))
    valid_names = {name for function in functions for name in get_named_parameters(function)}
    valid_names |= {f"fewshard.{name}()" for name in fewshard.__all__}  # an option may be a function, as --plugin is
    # cli.py is excluded: its messages never reach a Python caller.
    paths = [path for package in ("pipeline", "episodes", "fsl_train") for path in (ROOT / package).rglob("*.py")]
    flag_paths = {flag: path for path in paths for flag in find_message_flags(path)}
    assert {"--ckpt", "--out", "--plugin", "--set"} <= flag_paths.keys()
    assert {flag: path for flag, path in flag_paths.items() if get_parameter_name(flag) not in valid_names} == {}
