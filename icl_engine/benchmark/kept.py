"""The workloads that gain from kept work: a prefix of many shots, and retrieved demonstrations that are reused."""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Self

import numpy as np

from icl_engine.benchmark.workloads import Generation, Peer, Setup, disagreement
from icl_engine.choices import REUSED
from icl_engine.errors import PromptError
from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.execution.local.reusing import ReusedTokens
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.scoring.parsing.matching import exact_match
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import unseen_in_test
from icl_engine.tasks.wording import Wording

MOST_SHOTS, SHOTS_A_PROMPT = 200, 4
REUSED_SHOTS, LEAST_POOL, QUERIES_A_ROW = 8, 10, 5
SAMPLE_PROMPTS, CHECKED_PROMPTS = 32, 8


class ManyShot(Generation):
    """The same demonstrations in every prompt: 200, or fewer for few prompts or where the context lacks room."""

    def __init__(self, setup: Setup, count: int) -> None:
        setup = replace(setup, task=replace(setup.task, train=unseen_in_test(setup.task)))
        self.shots = min(MOST_SHOTS, SHOTS_A_PROMPT * count, len(setup.task.train))
        while True:
            try:
                super().__init__(setup, setup.prompts(setup.queries(count), self.shots))
                return
            except PromptError:
                if not self.shots:
                    raise
                self.shots = self.shots * 3 // 4

    @property
    def peer_rows(self) -> int:
        return 1

    def sample(self) -> Self:
        sample = copy.copy(self)
        sample.prompts = self.prompts[:CHECKED_PROMPTS]
        return sample

    def theirs(self, peer: Peer) -> Any:
        if peer is self.baseline:
            return self.baseline.generate_sharing(self.prompts, self.max_new_tokens)
        return super().theirs(peer)

    def details(self, ours: Any, theirs: Any) -> dict[str, Any]:
        return {"shots": self.shots}


class _RandomEmbeddings(Retriever):
    """Stands in for the encoder beside random weights, so that nothing is downloaded."""

    digest = None

    def _encode(self, texts: Sequence[str]) -> np.ndarray:
        vectors = np.stack([np.random.default_rng(zlib.crc32(x.encode())).normal(size=8) for x in texts])
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


class Reuse(Generation):
    """Retrieved demonstrations from a pool a fifth as large as the queries. The engine reuses their encodings.

    The peer computes the prompts exactly, so responses differ. The engine's are checked against the same approximation.
    """

    def __init__(self, setup: Setup, count: int) -> None:
        pool, rows = max(LEAST_POOL, count // QUERIES_A_ROW), unseen_in_test(setup.task)
        drawn = [rows[index] for index in shuffled(len(rows), 0, "pool")]
        # If the test rows are too few, training rows outside the pool follow them as queries.
        queries = [*setup.queries(count), *drawn[pool:]][:count]
        task = replace(setup.task, train=tuple(drawn[:pool]))
        plan = Selector(task, REUSED_SHOTS, 0, REUSED, setup.retriever or _RandomEmbeddings()).plan(queries)
        format, found = PromptFormat(Wording(task), setup.placement), ReusedTokens(setup.engine)
        super().__init__(setup, list(format.prompts(plan)))
        self.pool, self.answers = len(task.train), [query.answers for query in queries]
        self.reusing = [
            MaskedPrompt(0, tokens, reused=tuple(found.within(tokens, reuse)) if reuse else ())
            for tokens, reuse in zip(self.prompts, format.reuses(plan), strict=True)
        ]

    def sample(self) -> Self:
        sample = copy.copy(self)
        sample.prompts = self.prompts[:SAMPLE_PROMPTS]
        return sample

    def ours(self) -> Any:
        return [
            x.token_ids for x in self.engine.complete(self.reusing, [None], Decoding(self.max_new_tokens))
        ]

    def check(self, ours: Any, theirs: Any) -> int:
        """Return how many of some responses, spread over all, leave transformers' approximation at a near tie."""
        near_ties = 0
        for index in range(0, len(ours), -(-len(ours) // CHECKED_PROMPTS)):
            response = ours[index]
            logits = self.baseline.reusing_logits(self.reusing[index], response)
            chosen = [[token] for token in response] + [self.engine.end_tokens]
            gaps = [float(row.max() - row[own].max()) for row, own in zip(logits, chosen, strict=True)]
            if not (gap := max(gaps[: self.max_new_tokens])) <= self.near_tie:
                raise disagreement(f"response {index}")
            near_ties += gap > 0
        return near_ties

    def details(self, ours: Any, theirs: Any) -> dict[str, Any]:
        def accuracy(responses: Sequence[Sequence[int]]) -> float:
            return fmean(map(exact_match, map(self.engine.tokenizer.decode, responses), self.answers))

        same = fmean(mine == other for mine, other in zip(ours, theirs, strict=True))
        return {
            "pool": self.pool,
            "same_responses": same,
            "accuracy": accuracy(ours),
            "peer_accuracy": accuracy(theirs),
        }
