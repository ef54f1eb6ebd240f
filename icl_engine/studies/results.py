"""What an experiment gives, and how it is written to a run folder."""

import json
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icl_engine import __version__
from icl_engine.analysis.summary import judge
from icl_engine.files import replacing, write_file
from icl_engine.neurons.mask import Mask
from icl_engine.studies.sessions import Answer, Session
from icl_engine.studies.store import key_of
from icl_engine.tasks.task import Example, Task

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Results:
    """`data` is what results.json holds. Its keys are attributes too, as in `results.accuracy`."""

    data: dict[str, Any]
    responses: list[dict[str, Any]] = field(default_factory=list)
    masks: Mapping[str, Mask] = field(default_factory=dict)  # by category; "" where the task has none

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def __getattr__(self, key: str) -> Any:
        if key not in vars(self).get("data", {}):
            raise AttributeError(key)
        return self.data[key]

    @property
    def mask(self) -> Mask | None:
        return self.masks.get("")

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each condition."""
        from icl_engine.report.frames import results_frame

        return results_frame(self.data)

    def __repr__(self) -> str:
        from icl_engine.report.terminal import results_text

        return results_text(self.data)

    def _repr_html_(self) -> str:
        from icl_engine.report.frames import notebook_html

        return notebook_html(self.data)

    def save(self, folder: Path) -> None:
        """results.json comes after the files that it describes, and the page is made from them."""
        from icl_engine.report.page import write_report

        text = json.dumps(self.data, indent=1, allow_nan=False) + "\n"
        _set_aside(folder, text, [mask_file(category) for category in self.masks])
        for category, mask in self.masks.items():
            mask.save(folder / mask_file(category))
        if self.responses:
            with replacing(folder / "responses.jsonl") as file:
                file.writelines(json.dumps(response).encode() + b"\n" for response in self.responses)
        write_file(folder / "results.json", text)
        write_report([folder], folder / "report.html")


def _set_aside(folder: Path, results: str, masks: list[str]) -> None:
    """Move another run's files to earlier/N, so that they are neither lost nor taken for this run's."""
    names = [*masks, mask_file(""), "report.html", "responses.jsonl"]
    with suppress(OSError, ValueError, TypeError, KeyError):  # absent, with no masks, or not ours
        earlier = (folder / "results.json").read_text("utf-8")
        if earlier == results:
            return
        names += [mask_file(mask["category"]) for mask in json.loads(earlier)["masks"]]
    if found := [name for name in dict.fromkeys([*names, "results.json"]) if (folder / name).is_file()]:
        aside = next(path for number in count(1) if not (path := folder / "earlier" / str(number)).exists())
        aside.mkdir(parents=True)
        for name in found:
            (folder / name).rename(aside / name)


def mask_file(category: str) -> str:
    """A digest keeps apart categories that differ only in what a file's name cannot hold."""
    name = re.sub(r"[^a-z0-9]+", "-", category.lower())[:40]
    name += "" if name == category else f"-{key_of(category)[:6]}"
    return f"mask-{name}.safetensors" if category else "mask.safetensors"


def header(kind: str) -> dict[str, Any]:
    versions = {"icl-engine": __version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("torch", "transformers")}
    return {"format_version": FORMAT_VERSION, "kind": kind, "versions": versions}


def describe(kind: str, session: Session, task: Task, options: Mapping[str, Any]) -> dict[str, Any]:
    about = {name: getattr(task, name) for name in ("name", "kind", "metric", "labels", "instruction")}
    described = {"model": session.name, "backend": session.backend, "task": about}
    config = {"model": session.name, "task": task.name, **options, "model_identity": session.identity}
    return header(kind) | json.loads(json.dumps(described | {"config": config}, default=str))


def response_records(
    task: Task,
    condition: str,
    seed: int | None,
    examples: Sequence[Example],
    answers: Sequence[Answer],
    strict: bool,
) -> Iterator[dict[str, Any]]:
    for index, (example, answer) in enumerate(zip(examples, answers, strict=True)):
        yield {
            "condition": condition,
            "seed": seed,
            "index": index,
            "text": example.text,
            "answers": list(example.answers),
            "group": example.group,
            "response": answer.text,
            "finish_reason": answer.finish_reason,
            **judge(task, example, answer.text, strict),
        }


def token_use(answers: Sequence[Answer]) -> dict[str, int]:
    return {
        "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
        "completion_tokens": sum(answer.completion_tokens for answer in answers),
    }
