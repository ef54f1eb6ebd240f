"""The amplification experiment: find a mask on training rows, then test it beside its baselines."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from icl_engine.analysis.matching import majority_rate
from icl_engine.analysis.summary import summarise
from icl_engine.errors import TaskError
from icl_engine.files import PathLike
from icl_engine.neurons.mask import Mask
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.template import Chat
from icl_engine.studies.cluster import Cluster
from icl_engine.studies.methods import (
    GRIDS,
    AmplifyOptions,
    Found,
    demonstrated,
    find_mask,
    fixed_random_mask,
    scoring_chats,
    shuffled_control,
)
from icl_engine.studies.results import Results, describe, mask_file, response_records, token_use
from icl_engine.studies.sessions import (
    Ask,
    EngineSession,
    Model,
    Session,
    open_session,
    refuse_remote,
    tokenise_ask,
)
from icl_engine.studies.store import open_store
from icl_engine.tasks.demonstrations import choose_demonstrations
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.prompts import build_prompt
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Task, category_of

ROWS = ("zero-shot", "few-shot", "amplified", "random")


def amplify(
    engine: Model,
    task: Task | PathLike = "sample",
    *,
    out: PathLike | None = None,
    progress: bool = False,
    ray: Cluster | str | None = None,
    **options: Any,
) -> Results:
    """What `icl-engine amplify` does. With `out`, write that run folder, or go on with the run in it.

    Options: method, search, shots, train, test, seed, statistic, weight, ps, alphas.
    `ray` is the address of a Ray cluster to compute on.
    """
    refuse_remote(engine)
    task = task if isinstance(task, Task) else load_task(task)
    experiment = Amplification(task, AmplifyOptions(**options))
    with open_store(out) as store, open_session(engine, store, progress, ray) as session:
        results = experiment.run(session)
        if store.folder:
            results.save(store.folder)
    return results


class Amplification:
    """Making one checks all that can be checked with no model."""

    def __init__(self, task: Task, options: AmplifyOptions) -> None:
        if task.kind not in ("labels", "open"):
            raise TaskError(
                f"a mask is judged by exact match, which does not suit the {task.kind} task {task.name}"
            )
        if not task.train or not task.test:
            raise TaskError(f"the task {task.name} is empty: it needs training and test examples")
        self.task, self.options, self.notes = task, options, []
        if options.search and options.method not in GRIDS:
            self.notes.append(f"{options.method} has no grid, so the search ({options.search}) is ignored.")
            warnings.warn(self.notes[-1], stacklevel=3)
        self.test = take(task.test, options.test, options.seed)
        self.train = {
            category: take(
                [x for x in task.train if category_of(task, x) == category], options.train, options.seed
            )
            for category in sorted({category_of(task, example) for example in self.test})
        }
        for queries in (self.test, *self.train.values()):
            demonstrated(task, queries, options)

    def training_chats(self) -> list[Chat]:
        """The few-shot prompts, which are this task's group when lape contrasts the tasks of a study."""
        return [chat for rows in self.train.values() for chat in scoring_chats(self.task, rows, self.options)]

    def asks(self, row: str, masks: Mapping[str, Mask | None] | None = None) -> Iterator[Ask]:
        shots = self.options.shots if row == "few-shot" else 0
        shown = choose_demonstrations(self.task, self.test, "random", shots, self.options.seed)
        for index, example in enumerate(self.test):
            prompt = build_prompt(self.task, example, shown[index])
            name = f"test example {index} ({example.text[:40]!r}), {row}"
            mask = (masks or {}).get(category_of(self.task, example))
            yield Ask(name, prompt, Decoding(self.task.max_new_tokens), mask)

    def run(self, session: Session, others: Sequence[Sequence[Chat]] | None = None) -> Results:
        """`others` are the groups of prompts that lape contrasts this task with."""
        refuse_remote(session)
        assert isinstance(session, EngineSession)
        task, options = self.task, self.options
        for ask in self.asks("few-shot"):  # lengths alone, so that a prompt too long stops the run at once
            tokenise_ask(session.engine, ask)
        found = {
            category: find_mask(session, task, rows, options, others) for category, rows in self.train.items()
        }
        masks: dict[str, dict[str, Mask | None]] = {
            "amplified": {category: each.mask for category, each in found.items()},
            "random": {
                category: shuffled_control(each.mask, options.seed)
                if each.mask
                else fixed_random_mask(session, options.seed)
                for category, each in found.items()
            },
        }
        flat = session.answer((ask for row in ROWS for ask in self.asks(row, masks.get(row))), "Testing")
        answers = {row: flat[i * len(self.test) : (i + 1) * len(self.test)] for i, row in enumerate(ROWS)}

        def summary(row: str, baseline: str) -> dict[str, Any]:
            runs, before = ([[answer.text for answer in answers[name]]] for name in (row, baseline))
            return summarise(task, self.test, runs, before, strict=True)

        labels = {"few-shot": len(demonstrated(task, self.test, options))}
        labels["amplified"] = sum(len(each.labelled) for each in found.values())
        rows = [
            {
                "condition": row,
                "labels_used": labels.get(row, 0),
                **summary(row, "zero-shot"),
                **token_use(answers[row]),
            }
            for row in ROWS
        ]
        accuracy, versus_random = (
            {row["condition"]: row["accuracy"] for row in rows},
            summary("amplified", "random"),
        )
        saved = {category: self._labelled_mask(session, each) for category, each in found.items()}
        gap = accuracy["few-shot"] - accuracy["zero-shot"]
        data = describe("amplify", session, task, asdict(options)) | {
            "method": options.method,
            "p": saved[""].p if "" in saved else None,
            "alpha": saved[""].alpha if "" in saved else None,
            "accuracy": accuracy,
            "majority": majority_rate([example.answers for example in self.test]),
            "gap_closed": (accuracy["amplified"] - accuracy["zero-shot"]) / gap if gap > 0 else None,
            "versus_random": {key: versus_random[key] for key in ("gain", "gain_interval")},
            "prompt_tokens_saved": 1 - rows[0]["prompt_tokens"] / rows[1]["prompt_tokens"],
            "results": rows,
            "masks": [
                self._describe_mask(category, saved[category], each) for category, each in found.items()
            ],
            "notes": self.notes
            + [_no_winner(category) for category, each in found.items() if each.mask is None],
        }
        responses = [
            r for row in ROWS for r in response_records(task, row, None, self.test, answers[row], True)
        ]
        return Results(data, responses, saved)

    def _labelled_mask(self, session: EngineSession, found: Found) -> Mask:
        engine = session.engine
        mask = found.mask or Mask(torch.ones(engine.config.layers, engine.config.neurons))
        return replace(
            mask, model=engine.name, method=self.options.method, fingerprint=engine.checkpoint.fingerprint
        )

    def _describe_mask(self, category: str, mask: Mask, found: Found) -> dict[str, Any]:
        return {
            "category": category,
            "file": mask_file(category),
            "p": mask.p,
            "alpha": mask.alpha,
            "train_rows": len(self.train[category]),
            "neurons": mask.gains.shape[1],
            "amplified_by_layer": (mask.gains > 1).sum(1).tolist(),
            "change_by_layer": (mask.gains - 1).abs().mean(1).tolist(),
            "grid": None,
            "tuning": None,
        } | found.details


def _no_winner(category: str) -> str:
    return (
        f"No cell scored above 0 on the training rows{category and ' of ' + category} that it was tried on, "
        "so there is no winner: the amplified row is the unmasked model's, "
        "and the random row has p = 0.25 and alpha = 1.7."
    )
