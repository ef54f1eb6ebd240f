from dataclasses import replace

import numpy as np
import pytest

from icl_engine import Error, Example
from icl_engine.choices import DEMOS, GOLD_LABEL_DEMOS
from icl_engine.tasks.demonstrations.choosing import choose_demonstrations, redrawn, relabelled
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Task

LABELS = ("red", "green", "blue")
TRAIN = tuple(Example(f"angle {degrees}", (LABELS[degrees % 3],)) for degrees in range(0, 120, 4))
QUERIES = tuple(Example(f"angle {degrees}", (LABELS[degrees % 3],)) for degrees in (41, 43, 45, 81, 83))
TASK = Task("angles", "labels", LABELS, TRAIN, QUERIES, "")


class Angles(Retriever):
    """The real search, over embeddings whose neighbours are known."""

    def embed(self, texts):
        angles = np.radians([float(text.split()[1]) for text in texts])
        return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def choose(choice, shots, seed=0, task=TASK, queries=QUERIES):
    return choose_demonstrations(task, queries, choice, shots, seed, Angles())


def test_random_is_one_set_for_each_seed():
    (first,), (second,) = set(choose("random", 5)), set(choose("random", 5, seed=1))
    assert first != second
    assert len(set(first)) == 5
    assert choose("random", 3)[0] == first[:3]


def test_a_spare_stands_in_only_where_the_query_is_in_the_set():
    usual = choose("random", 5)[0]
    for query, shown in zip(TRAIN, choose("random", 5, queries=TRAIN), strict=True):
        assert [a != b for a, b in zip(shown, usual, strict=True)] == [x == query for x in usual]


@pytest.mark.parametrize("choice", DEMOS)
def test_neither_the_query_nor_a_duplicate_is_shown_and_the_count_holds(choice):
    copies = tuple(Example(f"ANGLE  {x.text[6:]} ", (label,)) for x in TRAIN for label in LABELS)
    task = replace(TASK, train=TRAIN + copies)
    for query, shown in zip(TRAIN, choose(choice, 15, task=task, queries=TRAIN), strict=True):
        assert len(shown) == 15
        assert query.text.split()[1] not in [x.text.split()[1] for x in shown]


@pytest.mark.parametrize("choice", GOLD_LABEL_DEMOS)
def test_homo_and_hetero_keep_to_their_classes(choice):
    chosen = choose(choice, 4)
    for query, shown in zip(QUERIES, chosen, strict=True):
        assert {x.answers == query.answers for x in shown} == {choice.startswith("homo")}
    assert len(set(chosen)) == (3 if choice.endswith("random") else 5)


def test_retrieval_puts_the_most_similar_last():
    assert [x.text[6:] for x in choose("retrieval", 3)[0]] == ["36", "44", "40"]
    assert [x.text[6:] for x in choose("homo-retrieval", 3)[0]] == ["56", "32", "44"]
    assert [x.text[6:] for x in choose("hetero-retrieval", 3)[0]] == ["48", "36", "40"]


@pytest.mark.parametrize("choice", ["random", "retrieval"])
def test_too_few_others_is_an_error(choice):
    assert len(choose(choice, 30)[0]) == 30
    with pytest.raises(Error, match=r"30 shots need .* has 29"):
        choose(choice, 30, queries=TRAIN[:1])


@pytest.mark.parametrize("choice", ["homo-random", "homo-retrieval"])
def test_a_class_with_too_few_rows_is_named(choice):
    with pytest.raises(Error, match=r"of the class 'blue'.* has 10"):
        choose(choice, 11)


def test_the_search_never_pads():
    with pytest.raises(Error, match="3 neighbours among 2"):
        Retriever().nearest(np.eye(2, dtype=np.float32), np.eye(2, dtype=np.float32), 3)


@pytest.mark.parametrize("choice", ["random", "retrieval"])
def test_grouped_tasks_draw_from_the_querys_category(choice):
    train = tuple(replace(x, group="abc"[index % 3]) for index, x in enumerate(TRAIN))
    task = replace(TASK, train=train, categories={"a": "first", "b": "first", "c": "second"})
    chosen = choose(choice, 10, task=task, queries=[replace(QUERIES[0], group=group) for group in "ac"])
    assert [{x.group for x in shown} for shown in chosen] == [{"a", "b"}, {"c"}]


def test_a_demonstration_has_one_wrong_label_for_all_queries():
    right = choose("retrieval", 20)
    wrong = relabelled(TASK, right, "wrong-labels", seed=0)
    pairs = {pair for shown in zip(right, wrong, strict=True) for pair in zip(*shown, strict=True)}
    assert all(old.text == new.text and old.answers != new.answers for old, new in pairs)
    assert len(pairs) == len({old for old, _ in pairs})
    assert len({(old.answers, new.answers) for old, new in pairs}) == 6
    assert (
        wrong
        == relabelled(TASK, right, "wrong-labels", seed=0)
        != relabelled(TASK, right, "wrong-labels", seed=1)
    )


def test_choices_that_need_labels_or_do_not_exist_are_refused():
    task = replace(TASK, kind="open", labels=())
    with pytest.raises(Error, match="need a task with labels"):
        choose("homo-random", 1, task=task)
    with pytest.raises(Error, match="need a task with labels"):
        relabelled(task, [TRAIN], "wrong-labels", 0)
    with pytest.raises(Error, match="choose from"):
        choose("nearest", 1)
    with pytest.raises(Error, match="negative"):
        choose("random", -1)


def test_a_smaller_sample_is_part_of_a_larger():
    assert take(TRAIN, None, 0) == take(TRAIN, 30, 0) == take(TRAIN, 99, 0) == TRAIN
    assert take(TRAIN, 5, 0) == take(TRAIN, 20, 0)[:5] != take(TRAIN, 5, 1)
    with pytest.raises(Error, match="at least 1"):
        take(TRAIN, 0, 0)


@pytest.mark.parametrize("rows", [2, 12])
def test_redrawn_demonstrations_differ_between_queries_and_need_no_new_label(rows):
    queries = (*TRAIN[:rows], Example("ANGLE  0", ("blue",)))
    shared = choose("random", 5, queries=queries)
    own = redrawn(queries, shared, 0)
    assert own == redrawn(queries, shared, 0) != redrawn(queries, shared, 1)
    assert len(set(own)) == len(queries)
    for query, shown in zip(queries, own, strict=True):
        assert len(set(shown)) == 5
        assert set(shown) <= set(queries).union(*shared)
        assert query.text.split()[1] not in [x.text.split()[1] for x in shown]
