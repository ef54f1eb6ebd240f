from collections import Counter

import pytest
from judging import judge

from icl_engine import load_task
from icl_engine.tasks.loading import builtin_names
from icl_engine.tasks.readers.corpora import tagged_cells
from icl_engine.tasks.task import MissingDataError

SIZES = {  # train, test
    "sst2": (6000, 872),
    "rte": (2490, 277),
    "wnli": (635, 71),
    "mrpc": (3668, 408),
    "medq": (2438, 610),
    "tweet-hate": (3000, 1000),
    "hate18": (9703, 1000),
    "ag-news": (4000, 1000),
    "trec": (5452, 500),
    "banking77": (10003, 3080),
    "conll03": (2000, 3453),
    "wnut17": (2000, 1287),
    "rest14": (3041, 800),
    "laptop14": (3045, 800),
    "rest15": (1315, 685),
    "rest16": (2000, 676),
    "reddit": (497, 100),
    "samsum": (500, 500),
    "rocstories": (500, 500),
    "rocstories-ending": (500, 500),
    "mmlu": (7010, 7032),
    "antonym": (1199, 1199),
    "country-capital": (99, 98),
    "english-french": (2349, 2349),
    "present-past": (147, 146),
    "singular-plural": (103, 102),
    **{f"superni-{number}": (500, 500) for number in (242, 274, 403, 645, 1447)},
}


def test_every_built_in_task_is_covered_here():
    assert set(builtin_names()) == {*SIZES, "sample", "superni-475"}


def test_the_sample_is_balanced_and_has_no_repeats(sample):
    for split in (sample.train, sample.test):
        assert Counter(example.answers[0] for example in split) == {"negative": 50, "positive": 50}
    assert len({example.text for example in sample.train + sample.test}) == 200


@pytest.mark.parametrize("name", [*SIZES, "superni-475"])
def test_absent_files_are_missing_data(name, tmp_path):
    with pytest.raises(MissingDataError, match=tmp_path.name):
        load_task(name, tmp_path)


def test_word_pairs_have_no_instruction_and_need_their_files(publishers_files):
    assert load_task("antonym", publishers_files).instruction == ""
    with pytest.raises(
        MissingDataError, match=r"give --data-dir, a folder that holds word_pairs/antonym\.json"
    ):
        load_task("antonym")


@pytest.mark.parametrize("name", SIZES)
def test_the_publishers_files_give_every_row_and_gold_answers_are_right(name, publishers_files):
    task = load_task(name, publishers_files)
    assert (len(task.train), len(task.test)) == SIZES[name]
    examples = task.train + task.test if task.kind == "spans" else task.test[:10]
    assert [x for x in examples if judge(task, x, x.answers[0], False).score < 0.999] == []


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("sst2", {"positive": 444, "negative": 428}),
        ("rte", {"entailment": 146, "non-entailment": 131}),
        ("wnli", {"entailment": 31, "non-entailment": 40}),
        ("mrpc", {"equivalent": 279, "non-equivalent": 129}),
    ],
)
def test_labels_are_the_right_way_round(name, counts, publishers_files):
    assert Counter(x.answers[0] for x in load_task(name, publishers_files).test) == counts


def test_banking77_keeps_its_intents_as_published(publishers_files):
    task = load_task("banking77", publishers_files)
    assert Counter(x.answers[0] for x in task.test) == dict.fromkeys(task.labels, 40)
    assert len(task.labels) == 77 and {"reverted_card_payment?", "Refund_not_showing_up"} < set(task.labels)


def test_ag_news_counts_its_classes_from_one(write, tmp_path):
    for split in ("train", "test"):
        write(f"ag_news/{split}.csv", "".join(f'"{n}","Title {n}","Body, {n}"\n' for n in range(1, 5)))
    task = load_task("ag-news", tmp_path)
    assert [x.answers[0] for x in task.test] == ["world", "sports", "business", "science/technology"]
    assert task.test[0].text == "Title 1 Body, 1"


def test_a_sampled_test_set_is_the_same_under_any_seed(publishers_files):
    assert (
        load_task("medq", publishers_files, seed=1).test == load_task("medq", publishers_files, seed=2).test
    )


@pytest.mark.filterwarnings("error::icl_engine.errors.Notice")
def test_a_choice_of_mmlu_that_looks_like_a_spreadsheet_error_is_text_and_draws_no_warning(publishers_files):
    task = load_task("mmlu", publishers_files)
    assert any(x.text.endswith("D: #NAME?") for x in task.train + task.test)


def test_mmlu_halves_each_subject_as_the_paper_does(publishers_files):
    task = load_task("mmlu", publishers_files)
    assert Counter(task.categories.values()) == {
        "STEM": 18,
        "social sciences": 12,
        "humanities": 13,
        "other": 14,
    }
    sizes = Counter(task.categories[x.group] for x in task.train)
    assert sizes == {"STEM": 1507, "social sciences": 1536, "humanities": 2349, "other": 1618}
    assert any(": None\n" in x.text + "\n" for x in task.train + task.test)


def test_stories_take_the_right_ending(write, tmp_path):
    header = "Id,InputSentence1,InputSentence2,InputSentence3,InputSentence4,"
    header += "RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2,AnswerRightEnding\n"
    for name in ("cloze_test_spring2016-test", "cloze_test_val__spring2016_cloze_test_ALL_val"):
        write(f"rocstories/{name}.csv", header + "x,A.,B.,C.,D.,Wrong.,Right.,2\n")
    whole, ending = (load_task(name, tmp_path).test[0] for name in ("rocstories", "rocstories-ending"))
    assert (whole.text, whole.answers) == ("A.", ("B. C. D. Right.",))
    assert (ending.text, ending.answers) == ("A. B. C. D.", ("Right.",))


def test_both_tagging_schemes_give_the_same_entities():
    tokens, pairs = ["New", "York", "Ada", "Bo", "left"], [("New York", "LOC"), ("Ada", "PER"), ("Bo", "PER")]
    assert tagged_cells(tokens, ["I-LOC", "I-LOC", "I-PER", "B-PER", "O"])["pairs"] == pairs
    assert tagged_cells(tokens, ["B-LOC", "I-LOC", "B-PER", "B-PER", "O"])["pairs"] == pairs


def test_implicit_and_repeated_targets_give_no_pair(write, tmp_path):
    opinions = "".join(f'<Opinion target="{x}" polarity="positive"/>' for x in ("NULL", "tea", "tea"))
    xml = f"<Reviews><sentence><text>Fine tea.</text><Opinions>{opinions}</Opinions></sentence></Reviews>"
    for name in ("ABSA16_Restaurants_Train_SB1_v2.xml", "EN_REST_SB1_TEST.xml.gold"):
        write(f"semeval16/{name}", xml)
    assert load_task("rest16", tmp_path).test[0].answers == ("Aspect Term: tea, Sentiment: positive",)
