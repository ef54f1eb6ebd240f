"""An option is declared once, as a dataclass field. Its keyword, its flag and its study key come from that."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, Final, ParamSpec, TypeVar, overload

from icl_engine.arguments import check_choice, check_count, suggestion
from icl_engine.errors import ArgumentError, KeywordError

AUTO: Final = "auto"  # a count of rows that depends on the task
Item = TypeVar("Item")
Call = TypeVar("Call")
Result = TypeVar("Result")
Keywords = ParamSpec("Keywords")


@dataclass(frozen=True)
class Option:
    default: Any
    about: str
    item: type = str  # of one value
    several: bool = False  # it takes a list, or one value for a list of one
    choices: Collection[str] = ()
    own: Any = None  # what a caller's own value is, where one may stand for a choice
    structured: bool = False  # a mapping or nested lists may be given, which whoever reads it checks
    repeated: bool = False  # its flag is given once for each value, since a value may hold commas
    least: int = 1  # of a whole number
    rows: bool = False  # it counts rows: None, or `all` in a flag or a study, is all of them
    unset: str | None = None  # what happens by default, where the default's value does not say
    metavar: str | None = None
    group: str = "experiment"  # the heading in --help
    swept_as: str | None = None  # the key under which a study lists several values, a run for each

    def field(self) -> Any:
        return field(default=self.default, metadata={"option": self})

    @property
    def help(self) -> str:
        text = f"{self.about}: {', '.join(self.choices)}" if self.choices else self.about
        if self.default is None and not self.unset:
            return text
        return f"{text} (default: {self.unset or ','.join(map(str, listed(self.default)))})"

    def checked(self, name: str, given: Any) -> Any:
        """A list becomes a tuple with no repeats."""
        if given is None and (self.default is None or self.rows):
            return None
        if self.rows and given == self.default == AUTO:
            return given
        if self.structured:
            return given
        values = listed(given) if self.several else (given,)
        if not values:
            raise ArgumentError(f"{name} is empty")
        for value in values:
            if self.own and isinstance(value, self.own):
                continue
            if self.choices:
                check_choice(name, value, self.choices)
            elif self.item is int:
                check_count(name, value, self.least)
            elif self.item is float and not isinstance(value, Real):
                raise ArgumentError(f"{name} takes numbers, not {value!r}")
        values = tuple(map(self.item, values)) if self.item in (int, float) else values
        return tuple(dict.fromkeys(values)) if self.several else values[0]


@overload
def listed(given: str | Iterable[str]) -> tuple[str, ...]: ...
@overload
def listed(given: Item | Iterable[Item]) -> tuple[Item, ...]: ...
def listed(given: Any) -> tuple[Any, ...]:
    """One value, or many."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def options_of(owner: Any, without: Collection[str] = ()) -> dict[str, Option]:
    """Those that a dataclass declares, by keyword."""
    declared = (each for each in fields(owner) if "option" in each.metadata and each.name not in without)
    return {each.name: each.metadata["option"] for each in declared}


def values_of(owner: Any) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in options_of(owner)}


def check_options(owner: Any) -> None:
    """For a dataclass's `__post_init__`."""
    for name, option in options_of(owner).items():
        object.__setattr__(owner, name, option.checked(name, getattr(owner, name)))


def called_with(
    call: Callable[Keywords, Call],
) -> Callable[[Callable[[Call], Result]], Callable[Keywords, Result]]:
    """Give a function of one dataclass that class's own parameters, as callers, `help()` and mypy see them."""

    def decorate(function: Callable[[Call], Result]) -> Callable[Keywords, Result]:
        signature = inspect.signature(call).replace(return_annotation=function.__annotations__["return"])

        @functools.wraps(function)
        def called(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            for name in keywords:
                if name not in signature.parameters:
                    advice = suggestion(name, signature.parameters)
                    raise KeywordError(f"{function.__name__} has no option {name!r}; {advice}")
            return function(call(*arguments, **keywords))

        lines = [f"{name}: {option.help}" for name, option in options_of(call).items()]
        called.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", *lines])
        called.__signature__ = signature  # type: ignore[attr-defined]
        return called

    return decorate
