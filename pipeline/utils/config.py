"""The base class of typed, immutable records that reject unknown keys."""

import reprlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from pipeline.utils.errors import FewshardError

MAX_REPORTED_ERRORS = 8


class BaseConfig(BaseModel):
    """An immutable record that validates its fields, and rejects unknown keys, infinity and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, fields: Any, description: str) -> Self:
        """Validate the external input `fields`. `description` names that input in the error message."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise FewshardError(f"Cannot use {description}:{_format_validation_error(error)}") from None

    @classmethod
    def select_fields(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `arguments` that are fields of this class, such as from a function's `locals()`."""
        return {name: arguments[name] for name in cls.model_fields if name in arguments}

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        fields = {key: getattr(self, key) for key in self.model_fields_set}
        return self.parse(fields | changes, "these settings")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None, as types that JSON and TOML can represent."""
        return self.model_dump(mode="json", exclude_none=True)


def _format_validation_error(error: ValidationError) -> str:
    """Return an indented line for each root cause of `error`."""
    field_errors = error.errors()
    # pydantic also reports a sequence as too short after it has dropped the invalid items.
    locations = [field_error["loc"] for field_error in field_errors]
    parent_locations = {location[:depth] for location in locations for depth in range(len(location))}
    causes = [field_error for field_error in field_errors if field_error["loc"] not in parent_locations]
    return "".join(f"\n  {_format_field_error(cause)}" for cause in causes[:MAX_REPORTED_ERRORS])


def _format_field_error(field_error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, field_error["loc"]))
    if field_error["type"] == "extra_forbidden":
        return f"{key}: unknown key"
    message = field_error["msg"].removeprefix("Value error, ")
    if not key:
        return message
    if isinstance(field_error["input"], dict | list):
        return f"{key}: {message}"
    return f"{key}: {message} (got {reprlib.repr(field_error['input'])})"
