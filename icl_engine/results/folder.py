"""The run folder: writing it, and refusing one that is damaged or of a newer format."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from icl_engine.errors import StorageError
from icl_engine.files import PathLike, write_files
from icl_engine.outputs import is_same, make_room, set_aside, write_outputs
from icl_engine.results.layout import as_typed
from icl_engine.results.recipe import RECIPE_VERSION, Recipe
from icl_engine.results.responses import Response
from icl_engine.results.row import row_name
from icl_engine.results.run import FORMAT_VERSION, RunResults
from icl_engine.results.study import StudyResults
from icl_engine.results.upgrade import upgraded_run, upgraded_study

RESULTS, RESPONSES, RECIPE, PAGE = "results.json", "responses.jsonl", "recipe.json", "report.html"
AnyResults = RunResults | StudyResults
Content = TypeVar("Content")


def short_digest(*names: str) -> str:
    """Return a digest that keeps names apart where they differ only in what a file's name cannot hold."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:6]


def mask_file(category: str) -> str:
    if not category:
        return "mask.safetensors"
    name = re.sub(r"[^a-z0-9]+", "-", category.lower())[:40]
    if name != category:
        name += f"-{short_digest(category)}"
    return f"mask-{name}.safetensors"


def write_run(
    folder: Path,
    data: Mapping[str, Any],
    responses: Sequence[Response],
    masks: Mapping[str, bytes],
    recipe: Recipe | None = None,
) -> None:
    """Write a run's files, with results.json last. `masks` holds the bytes of each mask, by category or name."""
    text = json.dumps(data, indent=1, allow_nan=False) + "\n"
    contents: dict[Path, Iterable[bytes]] = {folder / mask_file(name): [file] for name, file in masks.items()}
    if responses:
        contents[folder / RESPONSES] = (json.dumps(each.as_json()).encode() + b"\n" for each in responses)
    if recipe:
        contents[folder / RECIPE] = [json.dumps(recipe.as_json()).encode() + b"\n"]
    contents[folder / RESULTS] = [text.encode()]
    if not (folder / RESULTS).exists():
        set_aside(_run_files(folder, contents))  # of a run that was stopped as it wrote them, or a user's own
        for path, content in contents.items():
            write_outputs({path: content})
        return

    def make_room_for_the_run(written: Mapping[Path, Path]) -> None:
        """Another run's files move together, so that none is taken for this run's."""
        if is_same(folder / RESULTS, written[folder / RESULTS]):
            make_room(written)
        else:
            set_aside(_run_files(folder, contents))

    write_files(contents, make_room_for_the_run)  # that run stays until all of this one is on the disk


def _run_files(folder: Path, new: Iterable[Path]) -> list[Path]:
    """List the files of the run that is in the folder, and any others that have the name of a `new` one."""
    names = [*(path.name for path in new if path.name != RESULTS), mask_file(""), PAGE, RESPONSES, RECIPE]
    with suppress(OSError, ValueError, TypeError, KeyError):  # absent, with no masks, or not ours
        names += [mask_file(name) for name in _mask_names(json.loads((folder / RESULTS).read_bytes()))]
    return [folder / name for name in dict.fromkeys([*names, RESULTS]) if (folder / name).is_file()]


def _mask_names(data: Any) -> list[str]:
    if data["kind"] == "decompose":
        return list(dict.fromkeys(row["mask"] for row in data["results"] if row.get("mask")))
    return [mask["category"] for mask in data["masks"]]


def read_results(folder: PathLike) -> AnyResults:
    path = Path(folder) / RESULTS
    if not path.is_file():
        raise StorageError(f"{folder} has no {RESULTS}: it is not a run folder, or its run has not finished")

    def majority_in(run: str) -> float | None:
        with suppress(OSError, ValueError, TypeError, KeyError):  # a study may be shared without its runs
            return float(json.loads(Path(folder, run, RESULTS).read_bytes())["majority"])
        return None

    def parse(data: dict[str, Any]) -> AnyResults:
        if data["kind"] == "study":
            return upgraded_study(StudyResults.model_validate(as_typed(data)), majority_in)
        if data["kind"] not in ("amplify", "decompose"):
            raise ValueError(f"its kind is {data['kind']!r:.40}, and not that of a run or a study")
        return upgraded_run(RunResults.model_validate(as_typed(data)))

    return _read_versioned(path, FORMAT_VERSION, parse)


def read_recipe(folder: PathLike) -> Recipe | None:
    path = Path(folder) / RECIPE
    return _read_versioned(path, RECIPE_VERSION, Recipe.model_validate) if path.is_file() else None


def _read_versioned(path: Path, newest: int, parse: Callable[[dict[str, Any]], Content]) -> Content:
    try:
        data = json.loads(path.read_bytes())
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format_version")
        if version > newest:
            raise StorageError(
                f"{path} has format version {version}, and this icl-engine reads up to {newest}: upgrade it"
            )
        return parse(data)
    except (OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise StorageError(f"cannot use {path}: {_cause(error)}") from error


def read_responses(folder: PathLike, results: RunResults) -> list[Response]:
    """Read responses.jsonl, and check that it holds the responses that the folder's `results` describe."""
    path, reader, responses = Path(folder) / RESPONSES, TypeAdapter(Response), []
    try:
        with path.open("rb") as file:
            for line in file:
                responses.append(reader.validate_python(json.loads(line)))
    except OSError as error:
        raise StorageError(f"cannot use {path}: {_cause(error)}") from error
    except (ValueError, RecursionError) as error:
        raise StorageError(f"cannot use {path}, line {len(responses) + 1}: {_cause(error)}") from error
    indices = defaultdict(list)
    readings = {row.reading for row in results.rows}
    for response in responses:
        for reading in filter(response.has, readings):
            indices[row_name(response.condition, reading), response.draw].append(response.index)
    first, runs = results.rows[0], Counter(name for name, _ in indices)
    if runs != Counter({row.name: row.passes for row in results.rows}) or any(
        each != list(range(first.n + first.missing)) for each in indices.values()
    ):
        raise StorageError(f"cannot use {path}: it does not hold the responses that {RESULTS} describes")
    return responses


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        return f"it is damaged at {'.'.join(map(str, first['loc'])) or 'the top'} ({first['msg']})"
    if isinstance(error, KeyError):
        return f"it is damaged: it lacks {error}"
    return str(error.strerror) if isinstance(error, OSError) else f"it is damaged ({error})"
