"""The work that is timed, on the engine and on a peer, and how their outputs are compared."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from torch import Tensor

from icl_engine.benchmark.baseline import Transformers
from icl_engine.errors import ModelError
from icl_engine.methods.scores import neuron_scores
from icl_engine.methods.search.grid import grid_search
from icl_engine.model.step import Indices, indices
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree
from icl_engine.runtime.targets import template_targets
from icl_engine.scoring.parsing.matching import exact_match
from icl_engine.tasks.demonstrations.choosing import choose_demonstrations
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.prompts import Messages, build_prompt
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task

SHOTS, NEW_TOKENS, LONG_TOKENS = 5, 20, 128
CELL = (0.1, 1.1)
SAMPLE_PAIRS = 32
MOST_CHOICES = 8  # the peer's time grows with them
RETRIEVAL_POOL = 1000  # training rows: embedding them is not what is timed
# By dtype: how close two logits must be for either to win, and how far scores and a token's log-probability may differ.
NEAR_TIE = {"float32": 2e-3, "float16": 0.1, "bfloat16": 0.5, "int8": 1.0}
SCORE_ERROR = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.25, "int8": 0.5}
LOGPROB_ERROR = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.75, "int8": 1.0}


class Peer(Protocol):
    name: str

    def generate(
        self, prompts: Sequence[Indices], max_new_tokens: int, gains: Tensor | None
    ) -> list[list[int]]: ...

    def forget(self) -> None:
        """Drop whatever is kept of earlier prompts, so that the next run starts cold."""


@dataclass(frozen=True)
class Setup:
    engine: Engine
    baseline: Transformers
    task: Task
    retriever: Retriever | None  # with none, each query draws its own demonstrations at random

    def queries(self, count: int) -> Sequence[Example]:
        return take(self.task.test, count, 0)

    @property
    def placement(self) -> str:
        return "turns" if self.engine.tokenizer.has_template else "plain"

    def prompts(self, queries: Sequence[Example], shots: int = 0) -> list[Messages | str]:
        return self.showing(queries, choose_demonstrations(self.task, queries, "random", shots, 0))

    def showing(self, queries: Sequence[Example], shown: Sequence[Sequence[Example]]) -> list[Messages | str]:
        return [build_prompt(self.task, *each, self.placement) for each in zip(queries, shown, strict=True)]


def disagreement(what: str) -> ModelError:
    return ModelError(f"the engine and its peer disagree on {what}, so their times mean nothing")


class Generation:
    def __init__(
        self, setup: Setup, prompts: Sequence[Any], max_new_tokens: int = NEW_TOKENS, mask: Mask | None = None
    ) -> None:
        self.engine, self.baseline = setup.engine, setup.baseline
        self.prompts, self.max_new_tokens, self.mask = setup.engine.tokenise(prompts), max_new_tokens, mask
        self.gains, self.near_tie = None if mask is None else mask.gains, NEAR_TIE[self.engine.dtype]

    def as_trial(self) -> Self:
        """Return the work made small enough to be checked before any timing."""
        return self

    def sample(self) -> Self:
        """Return the part of the work on which the peer's settings are chosen."""
        return self

    @property
    def peer_rows(self) -> int:
        """The number of rows that the peer's batches are cut from."""
        return len(self.prompts)

    def warm_up(self, peer: Transformers) -> None:
        peer.generate(self.prompts[:1], 2, self.gains)

    def ours(self) -> Any:
        return [each.token_ids for each in self.engine.generate(self.prompts, self.max_new_tokens, self.mask)]

    def theirs(self, peer: Peer) -> Any:
        return peer.generate(self.prompts, self.max_new_tokens, self.gains)

    def check(self, ours: Any, theirs: Any) -> int:
        """Return how many responses differ. Each must do so at a near tie in transformers' logits."""
        differing = [index for index, response in enumerate(ours) if response != theirs[index]]
        for index in differing:
            pairs = list(zip([*ours[index], None], [*theirs[index], None], strict=False))
            at = next(at for at, (mine, other) in enumerate(pairs) if mine != other)
            logits = self.baseline.next_logits([*self.prompts[index].tolist(), *ours[index][:at]], self.gains)
            mine, other = (
                logits[self.engine.end_tokens if token is None else [token]].max() for token in pairs[at]
            )
            if not abs(mine - other) <= self.near_tie:
                raise disagreement(f"token {at} of response {index}")
        return len(differing)

    def details(self, ours: Any, theirs: Any) -> dict[str, Any]:
        """Return what else is recorded of this work and its outputs."""
        return {}

    def tokens(self, ours: Any) -> int:
        return sum(map(len, [*self.prompts, *ours]))

    def flops(self, rows: int, outputs: int) -> int:
        """Count the FLOPs of the matrix products. After the last layer's keys and values, only the outputs go on."""
        config = self.engine.config
        skipped = config.layer_weights - config.hidden * config.qkv_width
        return 2 * (
            rows * (config.layers * config.layer_weights - skipped)
            + outputs * (skipped + config.vocab * config.hidden)
        )


class GridCell(Generation):
    """One cell of a grid, on attribution scores, so that some answers are right and are decoded to their end.

    The engine may write NEW_TOKENS. The peer gets the fewest that give the same score, which only hindsight knows.
    """

    screen = False

    def __init__(self, setup: Setup, count: int) -> None:
        rows, queries = take(setup.task.train, min(count, 16), 0), setup.queries(count)
        self.scores = neuron_scores(
            setup.engine, setup.prompts(rows), "attribution", [row.answers for row in rows]
        )
        self.answers = [query.answers for query in queries]
        super().__init__(setup, setup.prompts(queries), mask=Mask.top(self.scores, *CELL))
        responses = super().ours()
        self.max_new_tokens = next(  # 2 is a label and the end of the turn
            count
            for count in range(2, NEW_TOKENS + 1)
            if self.accuracy([each[:count] for each in responses]) == self.accuracy(responses)
        )

    def ours(self) -> Any:
        work = self.engine, self.prompts, self.answers, self.scores
        return grid_search(*work, CELL[:1], CELL[1:], "full", screen=self.screen).cells[0].accuracy

    def accuracy(self, responses: Sequence[Sequence[int]]) -> float:
        texts = map(self.engine.tokenizer.decode, responses)
        return sum(map(exact_match, texts, self.answers)) / len(responses)

    def check(self, ours: Any, theirs: Any) -> int:
        if ours and ours == self.accuracy(theirs):
            return 0
        responses = super().ours()  # two zeros show little, and near ties may explain a difference
        if ours != self.accuracy(responses):
            raise disagreement("the cell's accuracy")
        return super().check(responses, theirs)

    def tokens(self, ours: Any) -> int:
        return super().tokens([])


class ScreenedCell(GridCell):
    """The same cell, screened. Its accuracy is float32's, whatever the engine's type."""

    screen = True

    def check(self, ours: Any, theirs: Any) -> int:
        return 0 if ours == self.accuracy(theirs) else super().check(ours, theirs)


class Scoring(Generation):
    def __init__(self, setup: Setup, count: int) -> None:
        self.chats = setup.prompts(take(setup.task.train, max(2, count // 4), 0), SHOTS)
        self.targets = template_targets(setup.engine, self.chats, final_only=True)
        super().__init__(setup, self.chats)

    @property
    def peer_rows(self) -> int:
        return 1

    def warm_up(self, peer: Transformers) -> None:
        peer.variance_scores(self.targets[:1])

    def ours(self) -> Any:
        return neuron_scores(self.engine, self.chats, "final-word")

    def theirs(self, peer: Peer) -> Any:
        return self.baseline.variance_scores(self.targets)

    def check(self, ours: Any, theirs: Any) -> int:
        if not ((ours - theirs).norm(dim=1) <= SCORE_ERROR[self.engine.dtype] * theirs.norm(dim=1)).all():
            raise disagreement("the neurons' scores")
        return 0

    def tokens(self, ours: Any) -> int:
        return super().tokens([])

    def flops(self, rows: int, outputs: int) -> int:
        """Count the fewest FLOPs: one forward pass over the tree, and for each prompt a backward pass and G^T H."""
        config = self.engine.config
        masked = sorted((target.prompt for target in self.targets), key=MaskedPrompt.order)
        gate, weights = config.neurons * config.hidden, config.layers * config.layer_weights
        backward = weights - config.layer_weights + gate + config.layers * gate
        return 2 * (PrefixTree(masked).rows * weights + sum(len(each.tokens) for each in masked) * backward)


class Ranking(Generation):
    """The likelihood of each of a few answers, after each few-shot prompt."""

    def __init__(self, setup: Setup, count: int) -> None:
        queries = setup.queries(count)
        super().__init__(setup, setup.prompts(queries, SHOTS), max_new_tokens=0)
        answers = list(dict.fromkeys(setup.task.labels or (x.answers[0] for x in queries)))[:MOST_CHOICES]
        choices = [
            indices(self.engine.tokenizer.encode_after("", answer) + self.engine.end_tokens[:1])
            for answer in answers
        ]
        self.pairs = [(prompt, choice) for prompt in self.prompts for choice in choices]

    @property
    def peer_rows(self) -> int:
        return len(self.pairs)

    def sample(self) -> Self:
        sample = copy.copy(self)
        sample.pairs = self.pairs[:SAMPLE_PAIRS]
        return sample

    def ours(self) -> Any:
        return [each.logprob for each in self.engine.loglikelihood(*zip(*self.pairs, strict=True))]

    def theirs(self, peer: Peer) -> Any:
        return self.baseline.loglikelihood(self.pairs)

    def check(self, ours: Any, theirs: Any) -> int:
        for index, (mine, other, (_, choice)) in enumerate(zip(ours, theirs, self.pairs, strict=True)):
            if not abs(mine - other) <= LOGPROB_ERROR[self.engine.dtype] * len(choice) ** 0.5:
                raise disagreement(f"likelihood {index}")
        return 0

    def tokens(self, ours: Any) -> int:
        return super().tokens([choice for _, choice in self.pairs])


def shared(setup: Setup, count: int) -> Generation:
    return Generation(setup, setup.prompts(setup.queries(count), SHOTS))


def retrieved(setup: Setup, count: int) -> Generation:
    task, queries = setup.task, setup.queries(count)
    if setup.retriever:
        shown = choose_demonstrations(task, queries, "retrieval", SHOTS, 0, setup.retriever)
    else:
        shown = [
            choose_demonstrations(task, [query], "random", SHOTS, seed)[0]
            for seed, query in enumerate(queries)
        ]
    return Generation(setup, setup.showing(queries, shown))


def long_responses(setup: Setup, count: int) -> Generation:
    """Ask for stories from a third as many prompts. A `count` below 64 shortens them, to keep the default quick."""
    texts = [f"Write a long story that begins: {query.text}" for query in setup.queries(-(-count // 3))]
    chats = [[{"role": "user", "content": text}] for text in texts]
    return Generation(setup, texts if setup.placement == "plain" else chats, min(LONG_TOKENS, 2 * count))
