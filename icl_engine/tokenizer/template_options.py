"""The variables that a chat template is given besides the messages."""

import inspect
import json
import re
import warnings
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from icl_engine.errors import ArgumentError

TemplateOptions = Mapping[str, Any]
DATE = "date"  # what the template's strftime_now takes for today
DEFAULTS: dict[str, Any] = {"enable_thinking": False, DATE: "2024-07-26"}
_DATE_FIELDS = [f"%{field}" for field in (*"aAbBcCdDeFhHIjmMpRSTuUVwWxXyYzZ", "-d", "-H", "-I", "-j", "-m")]
_HANDED_ON = {"tools", "documents"}  # apply_chat_template hands these arguments of its own to the template


def checked_options(given: TemplateOptions | None) -> dict[str, Any]:
    """Return a copy of the options as JSON data, which is how a run records them."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"template options are names with values, such as {json.dumps(DEFAULTS)}, not {given!r}"
        )
    try:
        options = json.loads(
            json.dumps({k: str(v) if k == DATE else v for k, v in given.items()}, allow_nan=False)
        )
        datetime.fromisoformat((DEFAULTS | options)[DATE])
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"template options must be JSON data, and a date is YYYY-MM-DD: {error}"
        ) from error
    return options


def in_effect(given: TemplateOptions, tokenizer: Any, model: str) -> dict[str, Any]:
    """Return those of the given options and the defaults that the chat template reads."""
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - _HANDED_ON
    if clashing := sorted(reserved & given.keys()):
        raise ArgumentError(f"{clashing[0]} is the engine's to set, and is no template option")
    read = set(re.findall(r"\w+", str(tokenizer.chat_template or ""))) - {DATE}
    if "strftime_now" in read:
        read.add(DATE)
    if unread := sorted(given.keys() - read):
        warnings.warn(
            f"No chat template of {model} reads {', '.join(unread)}, so that has no effect.", stacklevel=2
        )
    return {name: value for name, value in (DEFAULTS | dict(given)).items() if name in read}


def call_arguments(options: TemplateOptions, tokenizer: Any) -> dict[str, Any]:
    """Return the keywords for `apply_chat_template`. It passes no function on, so a macro replaces its clock."""
    arguments = {name: value for name, value in options.items() if name != DATE}
    if DATE in options:
        day = datetime.fromisoformat(options[DATE])
        filled = "".join(f"|replace('{field}', {json.dumps(day.strftime(field))})" for field in _DATE_FIELDS)
        macro = "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n"
        arguments["chat_template"] = macro + tokenizer.get_chat_template(tools=options.get("tools"))
    return arguments
