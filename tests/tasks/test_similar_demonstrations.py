"""The choices bm25, diverse and balanced."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scripted import numbered_task

from icl_engine import Example
from icl_engine.tasks.demonstrations.choosing import choose_demonstrations
from icl_engine.tasks.demonstrations.retrieval import Retriever


def task_of(*texts):
    return replace(numbered_task(["yes", "no"], 1, 1), train=tuple(Example(text, "yes") for text in texts))


def chosen(task, query, choice, shots, seed=0, retriever=None):
    return choose_demonstrations(task, [Example(query, ())], choice, shots, seed, retriever)[0]


def test_bm25_agrees_with_its_formula_and_puts_the_best_last():
    texts = [
        "the cat sat",
        "The dog, the dog",
        "a cat and a dog ran far away",
        "the end",
        "é cat",
        "the CAT dog",
    ]
    words = [text.lower().replace(",", "").split() for text in texts]

    def score(own):
        damping = 1.5 * (0.25 + 0.75 * len(own) / np.mean(list(map(len, words))))
        having = {word: sum(word in each for each in words) for word in ("the", "cat", "dog")}
        return sum(
            math.log(1 + (6 - n + 0.5) / (n + 0.5)) * own.count(word) / (own.count(word) + damping)
            for word, n in having.items()
        )

    expected = sorted(texts[:-1], key=lambda text: score(words[texts.index(text)]))[-3:]
    assert [x.text for x in chosen(task_of(*texts), "the cat dog", "bm25", 3)] == expected


@pytest.mark.parametrize(("texts", "query"), [(["a", "b"], "?!"), (["a", "b"], "unseen"), (["?", "!"], "a")])
def test_bm25_with_no_word_in_common(texts, query):
    assert [x.text for x in chosen(task_of(*texts), query, "bm25", 2)] == texts[::-1]


def test_diverse_passes_over_a_near_copy_of_what_it_has(monkeypatch):
    def embed(_, texts):
        angles = np.radians([float(text) for text in texts])
        return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)

    monkeypatch.setattr(Retriever, "embed", embed)
    task = task_of("0", "10", "11", "-30", "100")
    assert [x.text for x in chosen(task, "0", "retrieval", 2)] == ["11", "10"]
    assert [x.text for x in chosen(task, "0", "diverse", 2)] == ["-30", "10"]


def test_balanced_evens_out_the_labels_and_never_shows_the_query():
    task = numbered_task(["a", "a", "a", "a", "b", "c"], 18, 1)
    task, firsts = replace(task, labels=("a", "b", "c")), set()
    for seed in range(20):
        for query, shown in zip(
            task.train, choose_demonstrations(task, task.train, "balanced", 5, seed), strict=True
        ):
            assert sorted(Counter(x.answers for x in shown).values()) == [1, 2, 2]
            assert query not in shown and len(set(shown)) == 5
        firsts.add(shown[0].answers)
    assert len(firsts) == 3
    assert Counter(x.answers[0] for x in chosen(task, "new", "balanced", 12)) == {"a": 6, "b": 3, "c": 3}
