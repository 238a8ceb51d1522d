"""The one exception type that users are meant to see."""

import re
from collections.abc import Iterable, Mapping

# A flag that stands as a word. The first alternative skips a suggested command, which is for a shell in any case.
_FLAG_PATTERN = re.compile(
    r"\bfewshard [a-z]+ .*?(?:`|\.\s|$)|(?<![^\s(])(?!--(?:json|csv)\b)(--[a-z]+(?:-[a-z]+)*)(?![\w/-]|\.\w)",
    re.MULTILINE,
)
_RENAMED_FLAGS = {"--ckpt": "checkpoint", "--set": "settings", "--plugin": "fewshard.load_plugin()"}


class FewshardError(Exception):
    """A problem that the user can fix.

    `message` names the cause and the fix, with options as command-line flags. `str()` adds their Python parameters.
    """

    @property
    def message(self) -> str:
        """The text without the Python parameters."""
        return super().__str__()

    def __str__(self) -> str:
        flags = dict.fromkeys(filter(None, _FLAG_PATTERN.findall(self.message)))
        parameters = ", ".join(f"{flag} is `{get_parameter_name(flag)}`" for flag in flags)
        return f"{self.message} (In Python, {parameters}.)" if flags else self.message


def get_parameter_name(flag: str) -> str:
    """Return the Python API's name for the command-line `flag`."""
    return _RENAMED_FLAGS.get(flag, flag.removeprefix("--").replace("-", "_"))


def get_error_message(error: Exception) -> str:
    """Return the text of `error` for the command line or for another message, without Python parameter names."""
    return error.message if isinstance(error, FewshardError) else str(error)


def get_choice[T](choices: Mapping[str, T], name: str, description: str) -> T:
    """Return `choices[name]`, or raise an error that lists the valid names. `description` says what `name` is."""
    if name not in choices:
        raise FewshardError(f"Unknown {description} {name!r}. Choose from: {', '.join(choices)}.")
    return choices[name]


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `items` with commas, and say how many were omitted."""
    texts = list(map(str, items))
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
