"""The decomposition experiment: each condition against zero-shot, on the same test rows."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from icl_engine.analysis.matching import majority_rate
from icl_engine.analysis.summary import summarise
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.files import PathLike
from icl_engine.studies.cluster import Cluster
from icl_engine.studies.conditions import ORIGINAL, ZERO_SHOT, CompareOptions, Condition
from icl_engine.studies.remote import RemoteModel
from icl_engine.studies.results import Results, describe, response_records, token_use
from icl_engine.studies.rewrites import Rewrites, read_rewrites, rewrite
from icl_engine.studies.sessions import Answer, Ask, Model, RemoteSession, Session, open_session
from icl_engine.studies.store import open_store
from icl_engine.tasks.demonstrations import choose_demonstrations, with_wrong_labels
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.prompts import build_prompt, cut_continuation
from icl_engine.tasks.retrieval import Retriever
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task


def compare(
    model: Model,
    task: Task | PathLike = "sample",
    *,
    out: PathLike | None = None,
    progress: bool = False,
    rewriter: Model | None = None,
    ray: Cluster | str | None = None,
    **options: Any,
) -> Results:
    """What `icl-engine decompose` does. With `out`, write that run folder, or go on with the run in it.

    Options: settings, demos, shots, seeds, styles, test, train, seed, encoder, placement, max_new_tokens,
    temperature, top_k, top_p, rewrites. `rewriter` restyles the demonstrations; by default `model` does.
    `ray` is the address of a Ray cluster to compute on.
    """
    if ray and isinstance(model, RemoteModel):
        raise ArgumentError(f"Ray spreads the work of a local model, and {model.name} is a remote one")
    task = task if isinstance(task, Task) else load_task(task)
    experiment = Comparison(task, CompareOptions(**options))
    with open_store(out) as store:
        rewrites = None
        if rewriter:  # first and alone, as its workers hold the cluster
            with open_session(rewriter, store, progress, ray) as session:
                rewrites = experiment.rewrites(session)
        with open_session(model, store, progress, ray) as session:
            results = experiment.run(session, rewrites)
        if store.folder:
            results.save(store.folder)
    return results


class Comparison:
    """Making one checks all that can be checked with no model and no encoder."""

    def __init__(self, task: Task, options: CompareOptions, retriever: Retriever | None = None) -> None:
        if not task.test:
            raise TaskError(f"the task {task.name} is empty: it has no test examples")
        if set(options.styles) != {ORIGINAL} and task.kind != "generation":
            raise ArgumentError(f"styles apply to generation tasks, and {task.name} is of kind {task.kind}")
        self.task = replace(task, train=take(task.train, options.train, options.seed))
        self.options = options
        self.rewrites_file = Path(options.rewrites).expanduser() if options.rewrites else None
        read_rewrites(self.rewrites_file)
        self.test = take(task.test, options.test, options.seed)
        self.retriever = retriever or Retriever(options.encoder)
        conditions = dict.fromkeys([ZERO_SHOT, *options.conditions])
        self.runs = [(condition, seed) for condition in conditions for seed in options.seeds_of(condition)]
        for condition in conditions:
            shown = self._demonstrations(condition, options.seeds[0], retrieve=False)
            build_prompt(task, self.test[0], shown[0], detailed=condition.setting.startswith("di"))

    def _demonstrations(
        self, condition: Condition, seed: int, retrieve: bool = True
    ) -> list[tuple[Example, ...]]:
        choice = condition.demos or "random"
        choice = choice if retrieve else choice.replace("retrieval", "random")
        shown = choose_demonstrations(self.task, self.test, choice, condition.shots, seed, self.retriever)
        return with_wrong_labels(self.task, shown, seed) if condition.setting == "wrong-labels" else shown

    def placement(self, completions_api: bool) -> str:
        placement = self.options.placement or ("plain" if completions_api else "system")
        if completions_api and placement != "plain":
            raise ArgumentError(f"a completions API takes the placement plain, not {placement}")
        return placement

    def asks(self, placement: str, rewrites: Rewrites | None = None, retrieve: bool = True) -> Iterator[Ask]:
        """Every run's, one after another. Without `retrieve`, random demonstrations stand in, for counting."""
        for condition, seed in self.runs:
            decoding = self.options.decoding(self.task.max_new_tokens, seed)
            for index, shown in enumerate(self._demonstrations(condition, seed, retrieve)):
                if rewrites and condition.style != ORIGINAL:
                    shown = tuple(
                        replace(x, answers=(rewrites[condition.style, x.answers[0]],)) for x in shown
                    )
                query = self.test[index]
                prompt = build_prompt(self.task, query, shown, placement, condition.setting.startswith("di"))
                yield Ask(f"test example {index} ({query.text[:40]!r}), {condition.name}", prompt, decoding)

    def rewrites(self, session: Session) -> Rewrites:
        """A file that the user names serves whoever wrote it. The run folder's serves its writer alone."""
        wanted = dict.fromkeys(
            (condition.style, example.answers[0])
            for condition, seed in self.runs
            if condition.style != ORIGINAL
            for shown in self._demonstrations(condition, seed)
            for example in shown
        )
        folder, given = session.store.folder, self.rewrites_file
        path = given or (folder and folder / "rewrites.yaml")
        return rewrite(session, wanted, path, self.task.max_new_tokens, bool(given)) if wanted else {}

    def run(self, session: Session, rewrites: Rewrites | None = None) -> Results:
        task, options = self.task, self.options
        placement = self.placement(isinstance(session, RemoteSession) and session.model.api == "completions")
        flat = session.answer(self.asks(placement, rewrites or self.rewrites(session)), "Answering")
        if placement == "plain":
            flat = [replace(a, text=a.text and cut_continuation(task, a.text)) for a in flat]
        answers: dict[Condition, list[list[Answer]]] = {}
        responses: list[dict[str, Any]] = []
        remaining = iter(flat)
        for condition, seed in self.runs:
            answers.setdefault(condition, []).append(run := list(islice(remaining, len(self.test))))
            responses += response_records(task, condition.name, seed, self.test, run, False)

        def row(condition: Condition) -> dict[str, Any]:
            runs, baseline = ([[a.text for a in run] for run in answers[c]] for c in (condition, ZERO_SHOT))
            return {
                "condition": condition.name,
                **asdict(condition),
                "seeds": list(options.seeds_of(condition)),
                "uses_gold_label": condition.uses_gold_label,
                **summarise(task, self.test, runs, baseline),
                **token_use([answer for run in answers[condition] for answer in run]),
            }

        notes = []
        if any(condition.uses_gold_label for condition in answers):
            notes.append(
                "The homo and hetero choices read each query's gold label: they are probes, not methods."
            )
        if missing := sum(answer.text is None for answer in flat):
            notes.append(
                f"{missing} responses had no text. Their examples are left out, not counted as wrong."
            )
        data = describe("decompose", session, task, asdict(options) | {"placement": placement}) | {
            "baseline": row(ZERO_SHOT),
            "results": [row(condition) for condition in options.conditions],
            "majority": majority_rate([x.answers for x in self.test]) if task.kind == "labels" else None,
            "usage": token_use(flat),
            "notes": notes,
        }
        return Results(data, responses)
