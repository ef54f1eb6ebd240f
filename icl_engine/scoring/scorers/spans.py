"""Scoring a task whose answer is a list of span-label pairs, by F1."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from icl_engine.scoring.parsing.labels import ISIF, Category
from icl_engine.scoring.parsing.spans import read_pairs, span_key
from icl_engine.scoring.scorers.base import Gold, Judgement, Judgements, Scorer

IFOOS: Final = "ifoos"
OOF: Final = "oof"


class _Counts(NamedTuple):
    right: int
    wrong: int  # pairs with a label of the task, but a wrong span or a wrong label
    out_of_space: int  # pairs with a label that is not the task's
    gold: int
    out_of_format: int  # 1 if nothing could be read


class SpanScorer(Scorer):
    metrics = ("f1",)
    token_limit = 160
    categories = (ISIF, IFOOS, OOF)
    has_labels = True
    label_request = "Give each one of these labels"
    answer_gap = "\n"

    @staticmethod
    def default_instruction(labels: Sequence[str], answer_name: str) -> str:
        return "List the spans of the input that matter, each with its label."

    def labels_of(self, example: Gold) -> Sequence[str]:
        return [label for _, label in example.pairs]

    def _judge(self, example: Gold, response: str, strict: bool) -> Judgement:
        gold = {(span_key(span), label) for span, label in example.pairs}
        read = read_pairs(response, example.text, self.reader.label_named)
        pairs = read or []
        right, out_of_space = sum(pair in gold for pair in pairs), sum(label is None for _, label in pairs)
        counts = _Counts(right, len(pairs) - right - out_of_space, out_of_space, len(gold), read is None)
        category: Category = OOF if read is None else IFOOS if out_of_space else ISIF
        return Judgement(self.value(np.array(counts)), counts, category)

    def value(self, counts: np.ndarray) -> float:
        right, wrong, out_of_space, gold, out_of_format = counts
        pairs = right + wrong + out_of_space + gold
        # With nothing to find, "none" is right.
        return float(2 * right / pairs if pairs else out_of_format == 0)

    def factors(self, before: Judgements, after: Judgements) -> dict[str, np.ndarray]:
        right, wrong, out_of_space, _, out_of_format = np.moveaxis(after.counts - before.counts, -1, 0)
        return {
            "label_space": -out_of_space,
            "format": -out_of_format,
            "discrimination": -wrong,
            "indistinguishable": right,
        }
