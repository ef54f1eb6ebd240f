"""How each method of `amplify` finds a mask from training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from icl_engine.arguments import check_choice, check_count
from icl_engine.errors import ArgumentError
from icl_engine.neurons.grid import PAPER_ALPHAS, PAPER_PS, grid_cells, search_grid
from icl_engine.neurons.mask import Mask
from icl_engine.neurons.scores import Scoring, check_options, score
from icl_engine.neurons.searches import SEARCHES
from icl_engine.neurons.targets import Target, answer_targets, continuation_target
from icl_engine.neurons.tuning import tune
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.template import Chat
from icl_engine.studies.sessions import Ask, EngineSession, tokenise_ask
from icl_engine.tasks.demonstrations import choose_demonstrations, redrawn
from icl_engine.tasks.prompts import build_prompt
from icl_engine.tasks.task import Example, Task

FIXED_CELL = (0.25, 1.7)  # the paper's random baseline
GRIDS: dict[str, tuple[Sequence[float], Sequence[float]]] = {
    **dict.fromkeys(("final-word", "cgvst", "lape", "random"), (PAPER_PS, PAPER_ALPHAS)),
    # Signed scores all push one way, so small gains go far.
    "attribution": ((0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5), (1.02, 1.05, 1.08, 1.11, 1.15, 1.2, 1.3, 1.5)),
}
METHODS = ("tuned", "distilled", *GRIDS, "random-fixed")


@dataclass(frozen=True)
class AmplifyOptions:
    method: str = "tuned"
    search: str | None = None  # "exact" where there is a grid
    shots: int = 5
    train: int | None = 48  # rows, for each category; None is all
    test: int | None = 200
    seed: int = 0
    statistic: str = "variance"
    weight: str = "gate"
    ps: Sequence[float] | None = None
    alphas: Sequence[float] | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("search", self.search or "exact", SEARCHES)
        check_options(self.method, self.statistic, self.weight)
        check_count("shots", self.shots)
        check_count("seed", self.seed, 0)
        for name, least in (("train", 2), ("test", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        if self.method in GRIDS:
            grid_cells(*self.grid)
        elif self.ps is not None or self.alphas is not None:
            raise ArgumentError(f"{self.method} has no grid, so it takes no ps or alphas")

    @property
    def grid(self) -> tuple[Sequence[float], Sequence[float]]:
        ps, alphas = GRIDS[self.method]
        return ps if self.ps is None else self.ps, alphas if self.alphas is None else self.alphas


@dataclass(frozen=True)
class Found:
    mask: Mask | None  # None where no cell scored above 0
    labelled: frozenset[Example]  # whose answers were read
    details: dict[str, Any] = field(default_factory=dict)


def chats(
    task: Task, queries: Sequence[Example], shots: int = 0, seed: int = 0, redraw: bool = False
) -> list[Any]:
    shown = choose_demonstrations(task, queries, "random", shots, seed)
    if redraw:
        shown = redrawn(queries, shown, seed)
    return [build_prompt(task, query, each) for query, each in zip(queries, shown, strict=True)]


def scoring_chats(task: Task, rows: Sequence[Example], options: AmplifyOptions) -> list[Any]:
    """The few-shot prompts of training rows."""
    # Shared demonstrations would leave cgvst exactly final-word's variance.
    return chats(task, rows, options.shots, options.seed, redraw=options.method == "cgvst")


def demonstrated(task: Task, queries: Sequence[Example], options: AmplifyOptions) -> frozenset[Example]:
    shown = choose_demonstrations(task, queries, "random", options.shots, options.seed)
    return frozenset(example for each in shown for example in each)


def find_mask(
    session: EngineSession,
    task: Task,
    rows: Sequence[Example],
    options: AmplifyOptions,
    others: Sequence[Sequence[Chat]] | None = None,
) -> Found:
    """`others` are the groups that lape contrasts with."""
    zero_shot, few_shot = chats(task, rows), scoring_chats(task, rows, options)
    for number, prompt in enumerate(few_shot):  # so that a row too long is named before any work
        tokenise_ask(
            session.engine, Ask(f"training example {number} ({rows[number].text[:40]!r})", prompt, Decoding())
        )
    answers, method = [row.answers for row in rows], options.method
    if method == "tuned":
        found = _tuned(session, answer_targets(session.engine, zero_shot, answers), frozenset(rows), options)
    elif method == "distilled":
        found = _distilled(session, task, rows, options)
    elif method == "random-fixed":
        found = Found(fixed_random_mask(session, options.seed), frozenset())
    else:
        reads_demonstrations = method not in ("attribution", "random")
        prompts = few_shot if reads_demonstrations else zero_shot
        scores = score(
            session,
            method,
            Scoring(prompts, answers, options.statistic, options.weight, others, options.seed),
        )
        search = options.search or "exact"
        grid = search_grid(session, zero_shot, answers, scores, *options.grid, search, task.max_new_tokens)
        details = {"search": search, "loss_bound": grid.loss_bound, "trials": grid.trials}
        found = Found(
            Mask.top(scores, grid.best.p, grid.best.alpha) if grid.best else None,
            frozenset(rows) | (demonstrated(task, rows, options) if reads_demonstrations else frozenset()),
            {"grid": details | {"cells": [cell._asdict() for cell in grid.cells]}},
        )
    return found


def fixed_random_mask(session: EngineSession, seed: int) -> Mask:
    return Mask.top(score(session, "random", Scoring([], seed=seed)), *FIXED_CELL)


def _tuned(
    session: EngineSession, targets: list[Target], labelled: frozenset[Example], options: AmplifyOptions
) -> Found:
    tuning = tune(session, targets, options.seed)
    details = {"steps": tuning.steps, "held_out_losses": tuning.held_out_losses}
    return Found(Mask(tuning.gains), labelled, {"tuning": details})


def _distilled(session: EngineSession, task: Task, rows: Sequence[Example], options: AmplifyOptions) -> Found:
    """The targets are the model's own few-shot responses. No answer is read but the demonstrations'."""
    engine, nobody = session.engine, replace(rows[0], text="\0")
    (shown,) = choose_demonstrations(task, [nobody], "random", options.shots, options.seed)
    unlabelled = [row for row in rows if row.text not in {example.text for example in shown}]
    decoding = Decoding(task.max_new_tokens)
    asks = [
        Ask(f"training example {i}", build_prompt(task, row, shown), decoding)
        for i, row in enumerate(unlabelled)
    ]
    taught = session.answer(asks, "Predicting with demonstrations")
    targets = answer_targets(engine, chats(task, shown), [example.answers for example in shown])
    for index, (prompt, answer) in enumerate(
        zip(engine.tokenise(chats(task, unlabelled)), taught, strict=True)
    ):
        ending = engine.end_tokens[:1] if answer.finish_reason == "stop" else []
        targets.append(continuation_target(engine, prompt, [*answer.token_ids, *ending], index))
    return _tuned(session, targets, frozenset(shown), options)


def shuffled_control(mask: Mask, seed: int) -> Mask:
    """The same gains on neurons drawn at random."""
    order = torch.randperm(mask.gains.numel(), generator=torch.Generator().manual_seed(seed))
    return Mask(mask.gains.flatten()[order].view_as(mask.gains))
