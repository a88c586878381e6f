"""What every layer's settings class has in common."""

import os
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from raynas.errors import RaynasError, suggest


class Section(BaseModel):
    """A group of typed settings that refuses names it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name in values:
            if name not in cls.model_fields:
                raise ValueError(f"there is no setting {name!r}; {cls._suggest(name)}")
        return values

    @classmethod
    def _suggest(cls, name: str) -> str:
        """Return the way out of an unknown name: the section that has it, or a similar name."""
        for section, field in cls.model_fields.items():
            if name in getattr(field.annotation, "model_fields", ()):
                dotted = f"{section}.{name}"
                return f"did you mean {dotted!r}?"
        return suggest(name, cls.model_fields)


S = TypeVar("S", bound=Section)


def explain(error: ValidationError, prefix: str = "") -> str:
    """Return the first problem that pydantic found, as one line."""
    problem = error.errors()[0]
    name = prefix + ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "value_error":
        return f"{name.rstrip('.') or 'settings'}: {problem['ctx']['error']}"
    message = "should be a group of settings" if problem["type"] == "model_type" else problem["msg"]
    return f"{name}={reprlib.repr(problem['input'])}: {message[0].lower()}{message[1:]}"


def validated(section: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise RaynasError(explain(error, prefix)) from None
