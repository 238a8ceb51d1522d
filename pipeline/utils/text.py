"""Unicode normalisation and escaping of file and class names."""

import os
import re
import unicodedata


def make_printable(name: str) -> str:
    """Return `name` in NFC, which macOS does not use, with non-UTF-8 bytes escaped so that JSON can represent it."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def decode_file_name(name: str) -> str:
    """Return the text of a `name` from the operating system, decoding its bytes as UTF-8 in any locale."""
    return os.fsencode(name).decode(errors="surrogateescape")


def encode_file_name(text: str) -> str:
    """Return the operating system's name for `text`. This is the inverse of `decode_file_name`."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def escape_controls(text: str) -> str:
    """Return `text` with terminal control characters escaped. Tabs and line endings are kept."""
    return re.sub(r"(?![\t\n]|\r\n)[\x00-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def fold_case(name: str) -> str:
    """Return `name` normalised for case-insensitive comparison."""
    return make_printable(name).casefold()
