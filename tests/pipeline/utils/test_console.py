"""Tests of the package's logger."""

import logging
import sys

import pytest

from pipeline.utils.console import logger, suppress_output


def test_application_handler_receives_messages_with_their_levels(caplog):
    logger.info("first %s", "message")
    logger.warning("100% of the second")
    assert caplog.record_tuples == [
        ("fewshard", logging.INFO, "first message"),
        ("fewshard", logging.WARNING, "100% of the second"),
    ]


def test_message_is_printed_once_to_stderr_without_markup(capsys):
    logger.info("[bold]photo[/bold] :smile:")
    assert capsys.readouterr() == ("", "[bold]photo[/bold] :smile:\n")


@pytest.mark.parametrize("stream_name", ["stdout", "stderr"])
def test_message_is_printed_once_if_the_root_logger_also_prints(capsys, monkeypatch, stream_name):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(getattr(sys, stream_name))])
    logger.info("message")
    assert "".join(capsys.readouterr()) == "message\n"


def test_suppress_output_hides_messages_inside_the_block(capsys, caplog):
    with suppress_output():
        logger.warning("hidden")
        with suppress_output(False):
            logger.info("hidden by the outer block")
    with suppress_output(False):
        logger.info("visible")
    assert capsys.readouterr().err == "visible\n"
    assert caplog.messages == ["visible"]


def test_suppress_output_ends_with_an_exception(caplog):
    with pytest.raises(KeyboardInterrupt), suppress_output():
        raise KeyboardInterrupt
    logger.info("visible")
    assert caplog.messages == ["visible"]


def test_control_characters_are_escaped_for_every_handler(capsys, caplog):
    logger.info("Cannot read %s:\n  next line", "\x1b[31mred\x07.png")
    expected = "Cannot read \\x1b[31mred\\x07.png:\n  next line"
    assert caplog.messages == [expected]
    assert capsys.readouterr().err == f"{expected}\n"


def test_overlapping_suppressions_end_with_the_last(capsys):
    first = suppress_output()
    first.__enter__()
    with suppress_output():
        first.__exit__(None, None, None)
        logger.info("hidden")
    logger.info("shown")
    assert capsys.readouterr().err == "shown\n"
