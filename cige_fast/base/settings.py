"""Dataclasses of settings, which are checked, and which commands offer as options."""

import dataclasses
from typing import Any, Literal, get_args, get_origin

from cige_fast.base.scalars import as_integer, as_number, check_choice


def setting(default: Any, about: str, low: float = 0, high: float = 1e9) -> Any:
    """A field of `Settings`. `about` is its option's help; a number must lie in [low, high]."""
    return dataclasses.field(default=default, metadata={"about": about, "range": (low, high)})


class Settings:
    """The base of a dataclass whose fields are each a `setting`, and are checked as such."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            low, high = field.metadata["range"]
            if value is None and field.default is None:
                continue
            if get_origin(field.type) is Literal:
                check_choice(value, field.name, get_args(field.type))
            elif field.type in (int, int | None):
                as_integer(value, field.name, int(low), int(high))
            elif field.type in (float, float | None):
                as_number(value, field.name, low, high)
