"""Reading the options of `compare` that hold a user's own things. Each gives them by the name that results show."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from icl_engine.arguments import check_choice
from icl_engine.choices import DEMOS, ORIGINAL
from icl_engine.errors import ArgumentError
from icl_engine.options import listed
from icl_engine.tasks.demonstrations.choosing import Choice
from icl_engine.tasks.demonstrations.own_choice import OwnChoice
from icl_engine.tasks.task import Task, require_one_label
from icl_engine.tasks.task_file import as_typed

FLIPPED = "flipped"
Item = TypeVar("Item")


def _by_name(pairs: Iterable[tuple[Any, Item]], what: str) -> dict[str, Item]:
    named: dict[str, Item] = {}
    for given, item in pairs:
        if not isinstance(name := as_typed(given), str) or not name.strip():
            raise ArgumentError(f"a name among the {what} is {given!r}, where some text is expected")
        if name in named:
            raise ArgumentError(f"two of the {what} are called {name!r}: give each a name of its own")
        named[name] = item
    if not named:
        raise ArgumentError(f"{what} is empty")
    return named


def choices_of(demos: Any) -> list[Choice]:
    """List the ways of choosing demonstrations. A function goes by its own name, numbered if that is taken."""
    choices, taken = list[Choice](), set(DEMOS)
    for each in listed(demos):
        if isinstance(each, str):
            choices.append(each)
            continue
        name = base = _name_of(each)
        for number in range(2, len(taken) + 2):
            name = f"{base}-{number}" if name in taken else name
        taken.add(name)
        choices.append(OwnChoice(name, each))
    return choices


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "custom"


def templates_of(given: Any) -> dict[str, str | None]:
    """Return the templates by name. None stands for the task's own."""
    if given is None:
        return {ORIGINAL: None}
    texts = list(given.values()) if isinstance(given, Mapping) else listed(given)
    if not all(isinstance(text, str) for text in texts):
        raise ArgumentError(f"template is a text, a list of texts, or texts by name, not {given!r:.80}")
    if not isinstance(given, Mapping):
        own = [text for text in dict.fromkeys(texts) if text != ORIGINAL]
        given = {text if text == ORIGINAL else f"template {own.index(text) + 1}": text for text in texts}
    return _by_name(((name, None if text == ORIGINAL else text) for name, text in given.items()), "templates")


def label_words_of(given: Any, task: Task) -> dict[str, tuple[str, ...]]:
    """Return the sets of label words by name. Each has a word for each of the task's labels, in their order."""
    if given is None:
        return {ORIGINAL: task.labels}
    require_one_label(task, "label words")
    named = {}
    for each in _sets_of_words(given):
        if each in (ORIGINAL, FLIPPED):
            named[each] = task.labels if each == ORIGINAL else (*task.labels[1:], task.labels[0])
        else:
            words = _words(each, task)
            named["/".join(words)] = words
    return _by_name(named.items(), "label_words")


def _sets_of_words(given: Any) -> list[Any]:
    """Split the option into sets of words: `["foo", "bar"]` is one set, and `["foo,bar", "flipped"]` two."""
    if isinstance(given, Mapping):
        return [given]
    items = [as_typed(item) for item in listed(given)]
    if all(isinstance(x, str) and x not in (ORIGINAL, FLIPPED) and not {",", "="} & set(x) for x in items):
        return [items] if items else []
    sets: list[Any] = []
    for item in items:
        parts = [part.strip() for part in item.split(",")] if isinstance(item, str) else []
        if parts and set(parts) <= {ORIGINAL, FLIPPED}:
            sets += parts
        elif parts and all("=" in part for part in parts):
            sets.append({label.strip(): word for label, _, word in (part.partition("=") for part in parts)})
        else:
            sets.append(parts or item)
    return sets


def _words(given: Any, task: Task) -> tuple[str, ...]:
    """Return one set as a word for each label. A mapping may leave some labels as they are."""
    if isinstance(given, Mapping):
        by_label = {as_typed(label): word for label, word in given.items()}
        for label in by_label:
            check_choice("a label in label_words", label, task.labels)
        given = [by_label.get(label, label) for label in task.labels]
    words = [as_typed(word) for word in listed(given)]
    if not words or not all(isinstance(word, str) for word in words):
        raise ArgumentError(f"label words are texts, one for each label, not {given!r:.80}")
    return tuple(word.strip() for word in words)


def mask_sources(given: Any) -> dict[str, Any]:
    """Return each mask, run or path by name. In a list, a path may be written as NAME=PATH."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return _by_name(given.items(), "masks")
    sources: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    return _by_name((_named_source(source, number) for number, source in enumerate(sources, 1)), "masks")


def _named_source(source: Any, number: int) -> tuple[str, Any]:
    if not isinstance(source, str | os.PathLike):
        return str(number), source
    name, is_named, rest = os.fspath(source).partition("=")
    if is_named and os.sep not in name and not Path(source).exists():
        return name, rest
    path = Path(os.path.abspath(source))
    return path.parent.name if path.name == "mask.safetensors" else path.name.removesuffix(
        ".safetensors"
    ), source
