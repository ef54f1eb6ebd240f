"""The keys of a study file that are declared as options."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictInt, create_model

from icl_engine.options import AUTO, Option, options_of
from icl_engine.tasks.documents import Section
from icl_engine.tasks.task_file import Word

Item = TypeVar("Item")
Keyed = TypeVar("Keyed", bound=Section)
Several = Annotated[
    tuple[Item, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]
_DISTINCT = AfterValidator(lambda values: tuple(dict.fromkeys(values)))
_ROWS = Annotated[StrictInt | None, BeforeValidator(lambda value: None if value == "all" else value)]
_ITEMS: dict[type, Any] = {str: Word, int: StrictInt, float: float, dict: dict[str, JsonValue]}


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
    """Its type and its default."""
    kind, default = _ITEMS[option.item], option.default
    if option.structured:
        return JsonValue, default
    if option.rows:
        return _ROWS | Literal["auto"] if default == AUTO else _ROWS, default
    if option.several or option.swept_as:
        kind = Annotated[Several[kind], _DISTINCT]  # type: ignore[valid-type]
    if optional or default is None:
        return kind | None, None
    return kind, (default,) if option.swept_as else default
