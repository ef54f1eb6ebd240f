"""A study's runs, checked and counted before any model loads."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from icl_engine.errors import ArgumentError, Error, TaskError
from icl_engine.files import PathLike
from icl_engine.model.checkpoint import Checkpoint
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.sampling import Decoding
from icl_engine.studies.amplification import ROWS, Amplification
from icl_engine.studies.comparison import Comparison
from icl_engine.studies.conditions import ORIGINAL
from icl_engine.studies.methods import GRIDS
from icl_engine.studies.remote import OPENAI_URL, RemoteModel
from icl_engine.studies.results import header
from icl_engine.studies.sessions import Ask, effective, refuse_remote, tokenise_ask
from icl_engine.studies.store import key_of
from icl_engine.studies.study_file import ModelEntry, StudyFile
from icl_engine.tasks.documents import suggestion
from icl_engine.tasks.loading import builtin_names, load_task
from icl_engine.tasks.retrieval import Retriever
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import MissingDataError, Task

CHARACTERS_A_TOKEN = 4  # stands in for a remote model's tokenizer
COUNTS = ("prompts", "prompt_tokens", "new_tokens", "training_prompts", "training_tokens", "grid_trials")

Experiment = Amplification | Comparison


@dataclass(frozen=True)
class Lineup:
    """One model, and the runs that it makes of each task."""

    name: str
    source: Checkpoint | RemoteModel
    runs: dict[str, list[Experiment]]


class Plan:
    """Making one reads the tasks and the models' configs, and checks every option against them."""

    def __init__(
        self,
        study: StudyFile,
        data_dir: PathLike | None = None,
        only: Sequence[str] = (),
        device: str = "auto",
    ) -> None:
        """`only` names the tasks to keep. `device` is the encoder's."""
        self.study = study
        self.skipped: list[dict[str, str]] = []
        self.notes: list[str] = []
        _refuse_twins("models", [entry.label for entry in study.models])
        self.tasks = self._load_tasks(data_dir, only)
        self.amplifications = {name: self._amplifications(task) for name, task in self.tasks.items()}
        self.retriever = Retriever(study.decompose.encoder, device) if study.decompose else None
        self.lineups = [self._lineup(entry) for entry in study.models]
        rewriter = study.decompose and study.decompose.rewriter
        self.rewriter = _source(rewriter) if rewriter else None

    def _load_tasks(self, data_dir: PathLike | None, only: Sequence[str]) -> dict[str, Task]:
        tasks, names = {}, []
        for entry in self.study.tasks:
            name = entry.name or (entry.task if entry.task in builtin_names() else None)
            if not (name and only and name not in only):  # a file's task has no name until it is read
                try:
                    task = load_task(
                        entry.task,
                        data_dir,
                        entry.input,
                        entry.answer,
                        instruction=entry.instruction,
                        encoding=entry.encoding,
                        seed=self.study.seed,
                    )
                    name = name or task.name
                    if not only or name in only:
                        tasks[name] = replace(task, name=name)
                except MissingDataError as error:
                    name = name or Path(entry.task).stem
                    self.skipped.append({"task": name, "reason": str(error)})
            names.append(str(name))
        _refuse_twins("tasks", names)
        for name in (*only, *(name for entry in self.study.models for name in entry.without)):
            if name not in names:
                raise TaskError(f"the study has no task {name!r}; {suggestion(name, names)}")
        if not tasks:
            raise TaskError(f"no task of the study has its data: {self.skipped[0]['reason']}")
        return tasks

    def _amplifications(self, task: Task) -> list[Amplification]:
        if not (section := self.study.amplify):
            return []
        options = section.options(self.study.seed)
        # Every seed gets the same test rows, so that seeds can be averaged within each example.
        task = replace(task, test=take(task.test, section.test, self.study.seed))
        return [Amplification(task, each) for each in options]

    def _lineup(self, entry: ModelEntry) -> Lineup:
        source = _source(entry)
        remote = source if isinstance(source, RemoteModel) else None
        if not self.study.decompose:
            refuse_remote(source)
        if remote and self.study.amplify:
            self.notes.append(f"{entry.label} is remote, and a mask needs weights: it has no amplify runs.")
        if left_out := [name for name in self.tasks if name in entry.without]:
            self.notes.append(f"The study leaves out {', '.join(left_out)} for {entry.label}.")
        runs: dict[str, list[Experiment]] = {
            name: [] if remote else list(self.amplifications[name])
            for name in self.tasks
            if name not in left_out
        }
        if self.study.decompose:
            options = self.study.decompose.options(self.study.seed)
            options = replace(options, placement=entry.placement or options.placement)
            if remote and remote.api_base == OPENAI_URL:  # which has no top-k
                options = replace(options, top_k=0)
            for name, listed in runs.items():
                listed.append(Comparison(self.tasks[name], options, self.retriever))
        return Lineup(entry.label, source, runs)

    def check(self) -> None:
        """What a dry run leaves out too: the keys, the weight files, the encoder and the retrieved prompts."""
        sources = [self.rewriter, *(lineup.source for lineup in self.lineups)]
        for model in (source for source in sources if isinstance(source, RemoteModel)):
            if model.api_base == OPENAI_URL and not os.environ.get(model.api_key_env, "").strip():
                raise ArgumentError(
                    f"{model.name} needs a key: set {model.api_key_env}, or choose models with --model"
                )
        self.count(retrieve=True)
        for checkpoint in (source for source in sources if isinstance(source, Checkpoint)):
            checkpoint.files  # noqa: B018 (downloads the weights, and reads their headers)

    def count(self, retrieve: bool = False) -> dict[str, Any]:
        """The dry run. A prompt that several runs share counts once, and one that is too long is refused."""
        counts: list[dict[str, Any]] = []
        for lineup in self.lineups:
            remote = lineup.source if isinstance(lineup.source, RemoteModel) else None
            engine = Engine(lineup.source, "cpu") if isinstance(lineup.source, Checkpoint) else None
            for name, runs in lineup.runs.items():
                try:
                    counted = _count(engine, runs, bool(remote and remote.api == "completions"), retrieve)
                except Error as error:
                    raise type(error)(f"{name} on {lineup.name}: {error}") from error
                where = {"model": lineup.name, "api_base": getattr(remote, "api_base", None), "task": name}
                counts.append(where | {"runs": len(runs)} | counted)
        total = {key: sum(row[key] for row in counts) for key in ("runs", *COUNTS)}
        return self.describe() | {"dry_run": True, "counts": counts, "total": total}

    def describe(self) -> dict[str, Any]:
        study = self.study
        config = study.model_dump(mode="json", exclude={"name", "about", "paper"})
        rewriter = [config["decompose"]["rewriter"]] if self.rewriter else []
        sources = [*(lineup.source for lineup in self.lineups), self.rewriter]
        for entry, source in zip(config["models"] + rewriter, sources, strict=False):
            entry["api_base"] = getattr(source, "api_base", None)  # without any password
        about = {"name": study.name, "about": study.about, "config": config}
        return header("study") | about | {"skipped": self.skipped, "notes": self.notes}


def _source(entry: ModelEntry) -> Checkpoint | RemoteModel:
    return entry.remote() or Checkpoint(entry.model)


def _refuse_twins(what: str, names: Iterable[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise TaskError(f"the study has {times} {what} called {name!r}: give each a `name` of its own")


def _asks(runs: Sequence[Experiment], completions_api: bool, retrieve: bool) -> Iterator[tuple[Any, Ask]]:
    """Each ask, and what besides its prompt and decoding sets it apart."""
    for number, run in enumerate(runs):
        if isinstance(run, Amplification):
            for row in ROWS:
                mask = (number, row) if row in ("amplified", "random") else None
                yield from ((mask, ask) for ask in run.asks(row))
            for index, chat in enumerate(run.training_chats()):
                yield "training", Ask(f"training example {index}", [*map(dict, chat)], Decoding())
        else:
            conditions = (condition for condition, _ in run.runs for _ in run.test)
            asks = run.asks(run.placement(completions_api), retrieve=retrieve)
            for condition, ask in zip(conditions, asks, strict=True):
                # Their prompts are stand-ins, which may equal another condition's.
                stands_in = condition.style != ORIGINAL or "retrieval" in str(condition.demos)
                yield condition if stands_in else None, ask


def _count(
    engine: Engine | None, runs: Sequence[Experiment], completions_api: bool, retrieve: bool
) -> dict[str, int]:
    counted = dict.fromkeys(COUNTS, 0)
    lengths: dict[str, int] = {}
    seen = set()
    for apart, ask in _asks(runs, completions_api, retrieve):
        if (key := key_of(ask.prompt)) not in lengths:
            texts = [ask.prompt] if isinstance(ask.prompt, str) else [m["content"] for m in ask.prompt]
            estimate = -(-sum(map(len, texts)) // CHARACTERS_A_TOKEN)
            lengths[key] = len(tokenise_ask(engine, ask)) if engine else estimate
        if (whole := hash((key, effective(ask.decoding), apart))) in seen:
            continue
        seen.add(whole)
        if apart == "training":
            counted["training_prompts"] += 1
            counted["training_tokens"] += lengths[key]
        else:
            counted["prompts"] += 1
            counted["prompt_tokens"] += lengths[key]
            counted["new_tokens"] += ask.decoding.max_new_tokens
    for run in runs:
        if isinstance(run, Amplification) and run.options.method in GRIDS:
            ps, alphas = run.options.grid
            counted["grid_trials"] += len(ps) * len(alphas) * sum(map(len, run.train.values()))
    return counted
