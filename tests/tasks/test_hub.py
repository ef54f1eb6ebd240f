"""`datasets` takes a folder named like a Hub id for that data set, so these copies stand in for the Hub."""

import json
from pathlib import Path

import datasets
import pytest
from datasets import ClassLabel, Dataset, List

from icl_engine import Error, load_task
from icl_engine.tasks.task import MissingDataError


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def publish(repository, config, splits, columns, **features):
    data = Dataset.from_dict(columns)
    for column, feature in features.items():
        data = data.cast_column(column, feature)
    for split in splits.split():
        Path(repository, config, split).mkdir(parents=True)
        data.to_parquet(f"{repository}/{config}/{split}/0000.parquet")
    files = [{"split": split, "path": f"{config}/{split}/*"} for split in splits.split()]
    card = json.dumps([{"config_name": config, "data_files": files}])
    Path(repository, "README.md").write_text(f"---\nconfigs: {card}\n---\n")


def classes(names):
    return ClassLabel(names=names.split())


PAIR = {"sentence1": ["p", "q"], "sentence2": ["h", "i"], "label": [0, 1]}
TEXT = {"text": ["a", "b"], "label": [0, 1]}
SENTENCE = {"sentence": ["a ", "b "], "label": [0, 1]}
NEWS = "World Sports Business Sci/Tech"
GLUE = "train validation"


@pytest.mark.parametrize(
    ("name", "copy", "names", "expected"),
    [
        ("sst2", ("nyu-mll/glue", "sst2", GLUE, SENTENCE), "negative positive", "negative"),
        ("rte", ("nyu-mll/glue", "rte", GLUE, PAIR), "entailment not_entailment", "entailment"),
        ("wnli", ("nyu-mll/glue", "wnli", GLUE, PAIR), "not_entailment entailment", "non-entailment"),
        ("mrpc", ("nyu-mll/glue", "mrpc", GLUE, PAIR), "not_equivalent equivalent", "non-equivalent"),
        ("tweet-hate", ("cardiffnlp/tweet_eval", "hate", "train test", TEXT), "non-hate hate", "non-hate"),
        ("ag-news", ("fancyzhx/ag_news", "default", "train test", TEXT), NEWS, "world"),
    ],
)
def test_class_zero_is_read_by_its_name(name, copy, names, expected):
    publish(*copy, label=classes(names))
    first, second = load_task(name).test
    assert first.answers == (expected,) != second.answers


def test_ag_news_with_bare_numbers_is_refused_and_not_shifted_by_one():
    publish("fancyzhx/ag_news", "default", "train test", TEXT)
    with pytest.raises(Error, match="row 1: '0' is none of the task's labels"):
        load_task("ag-news")


def test_trec():
    columns = {"text": ["Who?"], "coarse_label": [3]}
    publish(
        "CogComp/trec", "default", "train test", columns, coarse_label=classes("ABBR ENTY DESC HUM LOC NUM")
    )
    assert load_task("trec").test[0].answers == ("human being",)


def test_data_sets_with_one_split_are_split_here():
    texts, labels = [f"t{n}" for n in range(2400)], classes("noHate hate idk/skip relation")
    publish(
        "tasksource/hate_speech18",
        "default",
        "train",
        {"text": texts, "label": [0, 1, 2, 3] * 600},
        label=labels,
    )
    columns = {"question_1": texts, "question_2": texts, "label": [0, 1] * 1200}
    publish("curaihealth/medical_questions_pairs", "default", "train", columns, label=classes("0 1"))
    assert [(len(x.train), len(x.test)) for x in map(load_task, ["hate18", "medq"])] == [
        (200, 1000),
        (1790, 610),
    ]


def test_entity_tags():
    columns = {"tokens": [["Ada", "King", "left"], []], "ner_tags": [[1, 2, 0], []]}
    publish("eriktks/conll2003", "default", "train test", columns, ner_tags=List(classes("O B-PER I-PER")))
    assert [x.pairs for x in load_task("conll03").test] == [(("Ada King", "person"),)]


def test_aspect_terms():
    columns = {"text": ["Fine tea."], "aspectTerms": [[{"term": "tea", "polarity": "positive"}]]}
    publish("alexcadillon/SemEval2014Task4", "restaurants", "train test", columns)
    assert load_task("rest14").test[0].pairs == (("tea", "positive"),)


def test_mmlu_choices():
    columns = {
        "question": ["Q1", "Q2"],
        "subject": ["anatomy"] * 2,
        "choices": [list("wxyz")] * 2,
        "answer": [0, 3],
    }
    publish("cais/mmlu", "all", "test", columns, answer=classes("A B C D"))
    (example,) = load_task("mmlu").test
    assert (example.text, example.answers) == ("Question: Q2\nA: w\nB: x\nC: y\nD: z", ("D",))


def test_stories_are_cut_into_five_sentences():
    stories = ['Mr. Li ran. He fell! "Ouch." He sat. He healed.', "Too short."]
    publish("mintujupally/ROCStories", "default", "train test", {"text": stories})
    assert [(x.text, x.answers) for x in load_task("rocstories-ending").test] == [
        ('Mr. Li ran. He fell! "Ouch." He sat.', ("He healed.",))
    ]


def test_superni_rows_are_merged_by_instance(write):
    rows = [{"id": i, "definition": "Name it.", "inputs": i, "targets": t} for i, t in ("ax", "ay", "bz")]
    write(
        "Muennighoff/natural-instructions/train/task645_topic_train.jsonl", "\n".join(map(json.dumps, rows))
    )
    task = load_task("superni-645")
    assert (task.instruction, task.train[0].answers, task.test[0].text) == ("Name it.", ("x", "y"), "b")


def test_a_failed_download_is_missing_data():
    with pytest.raises(MissingDataError, match=r"(?s)nyu-mll/glue.*--data-dir"):
        load_task("sst2")
