"""Keeping credentials out of saved files. Any text in `extra_body` counts as one, unless its field is known."""

from collections.abc import Iterator, Mapping
from typing import Any

NOT_SAVED = "(not saved)"
# A text in one of `_SETTINGS`, at any depth, says how to generate. So does the whole content of one of `_SCHEMAS`.
_SETTINGS = {"reasoning_effort", "reasoning_format", "effort", "summary", "verbosity", "service_tier", "type"}
_SETTINGS |= {"stop", "bad_words", "samplers", "grammar", "guided_choice", "guided_grammar", "guided_regex"}
_SETTINGS |= {"order", "only", "ignore", "sort", "quantizations", "transforms"}
_SETTINGS |= {"keep_alive", "thinking_level"}
_SCHEMAS = {"response_format", "json_schema", "guided_json", "structured_outputs"}


def without_credentials(value: Any, field: str = "") -> Any:
    """Return a copy of a request's `extra_body`, with NOT_SAVED for each text that may be a credential."""
    if field in _SCHEMAS:
        return value
    if isinstance(value, Mapping):
        return {name: without_credentials(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [without_credentials(each, field) for each in value]
    return NOT_SAVED if isinstance(value, str) and field not in _SETTINGS else value


def credentials_in(value: Any, field: str = "") -> Iterator[str]:
    """Yield the texts that `without_credentials` leaves out."""
    if without_credentials(value, field) == value:
        return
    if isinstance(value, str):
        yield value
        return
    for name, each in value.items() if isinstance(value, Mapping) else ((field, each) for each in value):
        yield from credentials_in(each, name)
