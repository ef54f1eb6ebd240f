"""Turning declared options into the keys of a study file's sections."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, JsonValue, StrictBool, StrictInt, create_model

from icl_engine.options import Option, options_of
from icl_engine.tasks.documents import Section
from icl_engine.tasks.task_file import Word

Item = TypeVar("Item")
Keyed = TypeVar("Keyed", bound=Section)
Several = Annotated[
    tuple[Item, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]
_ITEMS: dict[type, Any] = {
    str: Word,
    int: StrictInt,
    float: float,
    bool: StrictBool,
    dict: dict[str, JsonValue],
}


def with_keys_of(
    owner: type, without: Collection[str] = (), optional: Collection[str] = ()
) -> Callable[[type[Keyed]], type[Keyed]]:
    """Give a section a key for each option of a dataclass. An `optional` one is None unless the file gives it."""
    keys: dict[str, Any] = {
        option.swept_as or name: _key(option, name in optional)
        for name, option in options_of(owner, without).items()
    }
    return lambda section: create_model(section.__name__, __base__=section, **keys)


def _key(option: Option, optional: bool) -> tuple[Any, Any]:
    """Return the type and the default of a key. Ranges and choices are checked when the options are built."""
    if option.structured:
        return JsonValue, option.default
    if option.swept_as:
        option = replace(option, several=True, default=(option.default,))
    if optional and not option.rows:  # for a count of rows, None means all of them
        option = replace(option, default=None)

    def as_keyword(value: Any) -> Any:
        if option.several and isinstance(value, dict):  # it would pass for a list of its keys
            return [value]
        return None if option.rows and value == "all" else value

    return Annotated[option.annotation(_ITEMS[option.item]), BeforeValidator(as_keyword)], option.default
