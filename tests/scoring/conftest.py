import pytest

from icl_engine.tasks.task import Task


@pytest.fixture
def moods():
    return Task(
        "moods", "labels", ("good", "bad"), (), (), "", synonyms={"good": ("fine",), "bad": ("poor",)}
    )


@pytest.fixture
def entities():
    labels, synonyms = ("person", "location", "positive", "neutral"), {"location": ("country",)}
    return Task("entities", "spans", labels, (), (), "", metric="f1", synonyms=synonyms)
