"""The flags of declared options."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from icl_engine.options import AUTO, Option

ALL_ROWS = sys.maxsize  # None would read as a flag that was not given


def comma_list(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        return [kind(part.strip()) for part in text.split(",")]

    parse.__name__ = f"comma list of {kind.__name__}"  # argparse's error names the type
    return parse


def row_count(text: str) -> int | str:
    if text == AUTO:
        return text
    return ALL_ROWS if text == "all" else int(text)


def with_line_breaks(text: str) -> str:
    """Turn the escapes \\n and \\t, which a shell leaves as they are, into a line break and a tab."""
    return re.sub(r"\\([nt\\])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), text)


def json_object(text: str) -> Any:
    return json.loads(text)


def add_flags(parser: argparse.ArgumentParser, options: Mapping[str, Option]) -> None:
    """Add a flag for each option. No flag has a default, so a run folder's name depends only on those given."""
    groups = {
        title: parser.add_argument_group(title) for title in dict.fromkeys(x.group for x in options.values())
    }
    for name, option in options.items():
        flag, group = f"--{name.replace('_', '-')}", groups[option.group]
        if option.item is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=option.help)
            continue
        parse: Callable[[str], Any] = json_object if option.item is dict else option.item
        metavar = option.metavar or ("N" if option.item is int else None)
        if option.rows:
            parse, metavar = row_count, "N|all"
        elif option.repeated:
            parse = with_line_breaks
        elif option.several:
            parse, metavar = comma_list(option.item), "A,B,..."
        action = "append" if option.repeated else "store"
        group.add_argument(flag, action=action, type=parse, metavar=metavar, help=option.help)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the flags that were given, so that the rest keep the Python interface's defaults."""
    values = {name: getattr(args, name) for name in names}
    return {name: None if value == ALL_ROWS else value for name, value in values.items() if value is not None}
