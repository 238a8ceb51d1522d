"""Tests of the Python parameter names that FewshardError adds to its message."""

import pytest

from pipeline.utils.errors import FewshardError, get_error_message


@pytest.mark.parametrize(
    ("message", "parameters"),
    [
        ("Choose another --out.", "--out is `out`"),
        ("--skip-bad skips them.", "--skip-bad is `skip_bad`"),
        ("Pass a model (--ckpt).", "--ckpt is `checkpoint`"),
        ("Pass --out or --overwrite, not --out alone.", "--out is `out`, --overwrite is `overwrite`"),
        ("Run `fewshard prepare cub --crop box`, or pass --store.", "--store is `store`"),
    ],
)
def test_str_names_the_python_parameter_of_each_flag(message, parameters):
    assert str(FewshardError(message)) == f"{message} (In Python, {parameters}.)"


@pytest.mark.parametrize(
    "message",
    [
        "The store is corrupt.",
        "Cannot read photos/cat--final.png.",
        "Cannot read photos/--draft.",
        "Cannot read --draft.png.",
        "Cannot read --my-photo.png.",
        "--csv has no effect with --json.",
        "Make one with: fewshard prepare cub --crop box",
        "Cannot read --draft/cat.png.",
        "Run `fewshard prepare cub --crop box` first.",
        "Continue with: fewshard train --resume --out runs/first",
    ],
)
def test_str_ignores_file_names_and_quoted_commands(message):
    assert str(FewshardError(message)) == message


def test_message_has_no_python_parameters():
    error = FewshardError("Choose another --out.")
    assert error.message == "Choose another --out."
    assert get_error_message(error) == "Choose another --out."
    assert get_error_message(ValueError("invalid --out")) == "invalid --out"
