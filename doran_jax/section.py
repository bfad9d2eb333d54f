"""A group of settings, checked against its annotations whether it comes from flags, a config file or Python."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from doran_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Bound:
    words: str
    holds: Callable[[float], bool]


Number = TypeVar("Number")
Positive = Annotated[Number, Bound("above 0", lambda value: 0 < value < math.inf)]
NonNegative = Annotated[Number, Bound("0 or more", lambda value: 0 <= value < math.inf)]


class Section:
    prefix: ClassVar[str] = ""
    """Of the section's flags, such as `optim.`."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) is not None:
                flag = f"--{self.prefix}{field.name.replace('_', '-')}"
                object.__setattr__(self, field.name, _checked(value, field.type, flag))
        self.check()

    def check(self) -> None:
        """Refuses what annotations cannot express."""

    def with_defaults(self, **defaults: Any) -> Self:
        """Fills in the named settings that are still None."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)  # type: ignore[type-var]

    def with_given(self, **values: Any) -> Self:
        """Changes the named settings, except to None."""
        given = {name: value for name, value in values.items() if value is not None}
        return dataclasses.replace(self, **given)  # type: ignore[type-var]

    def flat(self) -> dict[str, Any]:
        """Each setting under its dotted name, such as `optim.learning_rate`."""
        settings: dict[str, Any] = {}
        for name, value in vars(self).items():
            inner = isinstance(value, Section)
            settings |= (
                {f"{name}.{key}": inner_value for key, inner_value in value.flat().items()} if inner else {name: value}
            )
        return settings


def _checked(value: Any, annotation: Any, flag: str) -> Any:
    """In a form that JSON can hold and that hashes, since settings are static arguments of jitted functions."""
    parts = list(_parts(annotation))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if any(get_origin(part) is tuple for part in parts):
        require(not isinstance(value, str), f"{flag} takes a tuple, such as ({value!r},).")
        value = tuple(value)
    elif int in parts or float in parts:
        whole = int in parts
        valid = isinstance(value, numbers.Real) and (not whole or value % 1 == 0)
        require(valid, f"{flag} must be a {'whole ' * whole}number, not {value!r}.")
        value = int(value) if whole else float(value)
    for part in parts:
        if isinstance(part, Bound):
            require(part.holds(value), f"{flag} must be {part.words}, not {value}.")
        if get_origin(part) is Literal:
            chosen = set(value) if isinstance(value, tuple) else {value}
            require(chosen <= set(get_args(part)), f"{flag} is {value!r}; choose from {get_args(part)}.")
    return value


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from _parts(inner)
