"""An option is declared once, as a dataclass field. Its keyword, its flag and its study key come from that.

pydantic checks the values. It is imported only once there is a value to check, so that `--help` stays quick.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Annotated, Any, Final, Literal, ParamSpec, TypeVar, overload

from icl_engine.arguments import suggestion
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
    item: type = str  # the type of one value
    several: bool = False  # it takes a list, or one value for a list of one
    choices: Collection[str] = ()
    custom: Any = None  # the type of a caller's own value that may stand for a choice
    structured: bool = False  # it takes a mapping or nested lists, which the code that reads it checks
    repeated: bool = False  # its flag is given once for each value, since a value may hold commas
    least: int = 1  # the smallest whole number that it takes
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

    def annotation(self, item: Any) -> Any:
        """Return the option's pydantic type, given that of one value. A list becomes a tuple with no repeats."""
        from pydantic import AfterValidator, BeforeValidator, Field

        if self.several:
            distinct = AfterValidator(lambda values: tuple(dict.fromkeys(values)))
            item = Annotated[tuple[item, ...], Field(min_length=1), BeforeValidator(listed), distinct]
        if self.default == AUTO:
            item |= Literal["auto"]
        return item | None if self.default is None or self.rows else item

    @functools.cached_property
    def _validator(self) -> tuple[Callable[[Any], Any], str]:
        """Return pydantic's check of a keyword's value, and the words for what it takes."""
        from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, TypeAdapter

        item: Any = Any
        takes = "anything"
        if self.choices:
            item, takes = Literal[*self.choices], f"one of {', '.join(self.choices)}"
            if self.custom:
                item = InstanceOf[self.custom] | item  # type: ignore[misc, name-defined]
        elif self.item is int:
            item = Annotated[int, Field(strict=True, ge=self.least), BeforeValidator(_from_numpy)]
            takes = f"a whole number, {self.least} or more"
        elif self.item is bool:
            item, takes = Annotated[bool, Field(strict=True)], "True or False"
        elif self.item is float:
            item, takes = Annotated[InstanceOf[Real], AfterValidator(float)], "a number"
        return TypeAdapter(Any if self.structured else self.annotation(item)).validate_python, takes

    def checked(self, name: str, given: Any) -> Any:
        from pydantic import ValidationError

        validate, takes = self._validator
        try:
            return validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = "is empty" if fault["type"] == "too_short" else f"must be {takes}, not {fault['input']!r}"
            raise ArgumentError(f"{name} {cause}") from None


def _from_numpy(value: Any) -> Any:
    """Turn NumPy's integers, which strict pydantic refuses, into Python's."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


@overload
def listed(given: str | Iterable[str]) -> tuple[str, ...]: ...
@overload
def listed(given: Item | Iterable[Item]) -> tuple[Item, ...]: ...
def listed(given: Any) -> tuple[Any, ...]:
    """Return the given values as a tuple. A single value, such as a string, becomes a tuple of one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def options_of(owner: Any, without: Collection[str] = ()) -> dict[str, Option]:
    """Return the options that a dataclass declares, by keyword."""
    declared = (each for each in fields(owner) if "option" in each.metadata and each.name not in without)
    return {each.name: each.metadata["option"] for each in declared}


def values_of(owner: Any) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in options_of(owner)}


def check_options(owner: Any) -> None:
    """Check and normalise the options of a dataclass in place. Its `__post_init__` calls this."""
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
