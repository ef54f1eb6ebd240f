"""Benchmarks as lm-evaluation-harness asks them, on `EngineLM` and on its own `HFLM`. Tokenising is timed."""

import copy
import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from icl_engine.benchmark.machine import measure
from icl_engine.benchmark.workloads import Ranking, Setup
from icl_engine.harness import EngineLM
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.sampling import shuffled, take

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
SUBJECTS = 4
TRIAL_CHARACTERS = 80_000  # of the requests that a batch size is tried on
Requests = list[tuple[str, ...]]  # a context and a continuation, or one long text


class Requested(Ranking):
    """`examples` holds each example's requests."""

    def __init__(self, setup: Setup, examples: Sequence[Requests], window: int | None = None) -> None:
        self.engine, self.baseline, self.max_new_tokens = setup.engine, setup.baseline, 0
        self.model = EngineLM(self.engine, max_length=window and min(window, self.engine.config.context))
        self.requests = [request for example in examples for request in example]
        self.is_rolling = len(self.requests[0]) == 1
        encode: Callable[[str], Any] = self.model.tok_encode
        self.prompts = [encode("" if self.is_rolling else example[0][0]) for example in examples]
        self.pairs = [(request, encode(request[-1])) for request in self.requests]

    def ours(self) -> Any:
        return self._asked(self.model)

    def theirs(self, peer: Any) -> Any:
        return self._asked(peer.model)

    def _asked(self, model: Any) -> list[float]:
        instances = [Instance("loglikelihood", {}, request, 0) for request in self.requests]
        if self.is_rolling:
            return model.loglikelihood_rolling(instances, disable_tqdm=True)
        return [logprob for logprob, _ in model.loglikelihood(instances, disable_tqdm=True)]


class Hflm:
    def __init__(self, work: Requested, batch_size: int) -> None:
        self.name = f"HFLM, batches of {batch_size}"
        self.model = HFLM(
            work.baseline.model,
            tokenizer=work.model.tokenizer,
            batch_size=batch_size,
            max_length=work.model.max_length,
        )

    def forget(self) -> None:
        """HFLM keeps nothing between calls."""


@contextmanager
def hflm(work: Requested) -> Iterator[Hflm]:
    """Give `HFLM` at its best batch size on some requests. The search ends where batches are clearly slower."""
    trial, seconds = copy.copy(work), dict[int, float]()
    trial.requests = work.requests[: max(64, TRIAL_CHARACTERS // len(work.requests[0][0]))]
    for size in (size for size in BATCH_SIZES if size <= len(trial.requests)):
        peer = Hflm(work, size)
        seconds[size] = measure(lambda peer=peer: trial.theirs(peer), work.engine.device).seconds
        if seconds[size] > 1.1 * min(seconds.values()):
            break
    print("HFLM's seconds by batch size:", {size: round(spent, 1) for size, spent in seconds.items()})
    yield Hflm(work, min(seconds, key=seconds.__getitem__))


def _rows(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def _mmlu(setup: Setup, count: int, data: Path) -> Requested:
    """Make 5-shot requests on subjects drawn at random. Each subject has its own demonstrations."""

    def question(row: list[str]) -> str:
        choices = "".join(f"{letter}. {choice}\n" for letter, choice in zip("ABCD", row[1:5], strict=True))
        return f"{row[0].strip()}\n{choices}Answer:"

    subjects, examples = (
        sorted(path.stem.removesuffix("_dev") for path in (data / "mmlu/dev").glob("*.csv")),
        [],
    )
    for subject in (subjects[index] for index in shuffled(len(subjects), 0, "subjects")[:SUBJECTS]):
        shown, asked = (_rows(data / "mmlu" / split / f"{subject}_{split}.csv") for split in ("dev", "test"))
        head = f"Multiple-choice questions on {subject.replace('_', ' ')}, with their answers.\n\n"
        head += "".join(f"{question(row)} {row[5]}\n\n" for row in shown)
        for row in asked[: max(1, 2 * count // SUBJECTS)]:
            examples.append([(head + question(row), f" {letter}") for letter in "ABCD"])
    return Requested(setup, [examples[index] for index in shuffled(len(examples), 0, "questions")])


def _banking77(setup: Setup, count: int, data: Path) -> Requested:
    """Make 10-shot requests, with the same demonstrations for every query."""
    task = load_task("banking77", data)
    head = "".join(f"Message: {row.text}\nIntent: {row.answers[0]}\n\n" for row in take(task.train, 10, 0))
    queries = take(task.test, max(1, count // 12), 0)
    return Requested(
        setup,
        [[(f"{head}Message: {x.text}\nIntent:", f" {label}") for label in task.labels] for x in queries],
    )


def _story_cloze(setup: Setup, count: int, data: Path) -> Requested:
    _, *stories = _rows(next((data / "rocstories").glob("*val*.csv")))
    return Requested(
        setup, [[(" ".join(x[1:5]), f" {ending}") for ending in x[5:7]] for x in stories[: 2 * count]]
    )


def _perplexity(window: int) -> Callable[[Setup, int, Path], Requested]:
    def texts(setup: Setup, count: int, data: Path) -> Requested:
        """Join news articles into texts that each nearly fill a window."""
        tokenizer = setup.engine.tokenizer.source
        news = "\n\n".join(row.text for row in load_task("ag-news", data).test)
        tokens, size = tokenizer.encode(news, add_special_tokens=False, verbose=False), window - 8
        starts = range(0, min(len(tokens), max(1, 171 * count // window) * size), size)
        return Requested(setup, [[(tokenizer.decode(tokens[at : at + size]),)] for at in starts], window)

    return texts


WORKLOADS = {
    "mmlu": _mmlu,
    "banking77": _banking77,
    "story-cloze": _story_cloze,
    "perplexity-2k": _perplexity(2048),
    "perplexity-8k": _perplexity(8192),
}
