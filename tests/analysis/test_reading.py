import pytest

from icl_engine.analysis.reading import Reader
from icl_engine.tasks.loading import describe_builtin, load_task


def reader_of(name):
    labels = describe_builtin(name).labels
    keys = ("formats", "synonyms", "replies")
    forms = ({word: getattr(x, key) for word, x in labels.items()} for key in keys)
    return Reader(list(labels), *forms, input_names=["Sentence", "Premise", "Hypothesis"])


@pytest.mark.parametrize(
    ("name", "response", "category", "label"),
    [
        ("sst2", "positive", "isif", "positive"),
        (
            "sst2",
            "I would file this one under \u201cNegative\u201d, given the word dreary.",
            "isif",
            "negative",
        ),
        ("sst2", "**POSITIVE**\n\nThe negative words are ironic.", "isif", "positive"),
        ("sst2", "The reviewer speaks positively of the cast.", "isoof", "positive"),
        ("sst2", "The writer has tangled feelings about the film.", "oos", None),
        ("sst2", "Neutral", "oos", None),
        ("sst2", "", "oos", None),
        ("sst2", "It is not positive.", "isoof", "negative"),
        ("sst2", "This isn\u2019t a very \u201cpositive\u201d review", "isoof", "negative"),
        ("sst2", "It is neither positive nor negative.", "oos", None),
        ("sst2", "It is not clearly positive or negative.", "oos", None),
        ("sst2", "There is no doubt that it is positive.", "isif", "positive"),
        ("sst2", "It is not only positive but glowing.", "isif", "positive"),
        ("sst2", "The critic did not enjoy it so negative", "isif", "negative"),
        ("sst2", 'The words "not funny" are negative.', "isif", "negative"),
        ("sst2", "No, it is positive.", "isif", "positive"),
        ("rte", "non-entailment", "isif", "non-entailment"),
        ("rte", "Label: Non-Entailment, I think", "isif", "non-entailment"),
        ("rte", "non\u2011entailment here", "isif", "non-entailment"),
        ("rte", "The first text does not entail the second, which is about Oslo.", "isif", "non-entailment"),
        ("rte", "Yes, the premise entails it.", "isif", "entailment"),
        ("rte", "I would call it an entailment failure.", "isoof", "non-entailment"),
        ("rte", "No", "isoof", "non-entailment"),
        ("rte", "Yes, that much is clear.", "isoof", "entailment"),
        ("rte", "No idea what you mean.", "oos", None),
        ("rte", "no-entailment", "isoof", "non-entailment"),
        ("rte", "none-entailment", "isoof", "non-entailment"),
        ("wnli", "The premise does not necessarily entail that.", "isoof", "non-entailment"),
        ("mrpc", "They are not equivalent.", "isif", "non-equivalent"),
        ("mrpc", "They are not semantically equivalent.", "isoof", "non-equivalent"),
        ("medq", "Both questions are equivalent in meaning.", "isif", "equivalent"),
        ("medq", "Both mention similar drugs, though the doses are not the same.", "oos", None),
        ("hate18", "whatever", "oos", None),
        ("hate18", "not hate speech", "isoof", "non-hate"),
        ("hate18", "The post does not contain any hate speech.", "isoof", "non-hate"),
        ("hate18", "It does not appear to contain any form of hate.", "isoof", "non-hate"),
        ("tweet-hate", "Non-hate speech", "isif", "non-hate"),
        ("tweet-hate", 'The wording is crude, so I would mark it "Hate Speech".', "isoof", "hate"),
        ("tweet-hate", "Hate. It attacks a group.", "isif", "hate"),
        ("ag-news", "This is a story about politics.", "oos", None),
        ("ag-news", "Business and markets (mainly technology shares)", "isif", "business"),
        ("ag-news", "It is not sports but business.", "isif", "business"),
        ("ag-news", "It is not sports.", "oos", None),
        ("ag-news", "A non-fiction piece about sports", "isif", "sports"),
        ("ag-news", "Finance", "isoof", "business"),
        ("trec", "It is a factual question that asks for a distance.", "oos", None),
        ("trec", "Type: description and abstract concept", "isif", "description and abstract concept"),
        ("trec", "It asks for a  number.", "isoof", "numerical value"),
        ("ag-news", "Sentence: Rovers one win from the World Series", "oos", None),
        ("tweet-hate", "Sentence: I hate Mondays\nLabel: non-hate", "isif", "non-hate"),
        ("trec", "animal\n\nSentence: Which person first climbed it ?", "oos", None),
        ("rte", "Premise: The job entails travel.\nHypothesis: It is dull.\nNo.", "isoof", "non-entailment"),
        ("sst2", "Sentence: Positive.", "isif", "positive"),
        ("mmlu", "a", "isif", "A"),
        ("mmlu", "A. The liver", "isif", "A"),
        ("mmlu", "A is right.", "isif", "A"),
        ("mmlu", "The answer is A since bile is made there.", "isif", "A"),
        ("mmlu", "A cell has a wall, so I'd say (C).", "isif", "C"),
        ("mmlu", "That is a hard one.", "oos", None),
    ],
)
def test_responses_are_read_by_the_task_file(name, response, category, label):
    assert reader_of(name).read(response) == (category, label)


@pytest.mark.parametrize(
    ("response", "reading"),
    [
        (" Non-entailment.\n", ("isif", "non-entailment")),
        ("Non-entailment.\n\nThe premise", ("isoof", "non-entailment")),
        ("entails", ("isoof", "entailment")),
        ("perhaps", ("oos", None)),
    ],
)
def test_the_strict_reading_wants_an_exact_match(response, reading):
    assert reader_of("rte").read(response, strict=True) == reading


def test_a_label_that_holds_another_is_told_apart_with_no_listed_forms():
    reader = Reader(["spam", "not spam", "c++", "(other)"], {}, {}, {})
    assert reader.read("It is not spam at all") == ("isif", "not spam")
    assert reader.read("Written in C++ mostly") == ("isif", "c++")
    assert reader.read("put it in (other) please") == ("isif", "(other)")
    assert Reader(["yes", "no"], {}, {}, {}).read("No yes about it") == ("isif", "no")


def test_a_task_gives_its_input_names_to_the_reader():
    task = load_task("sample")
    assert task.read(f"{task.input_names[0]}: The test came back positive.") == ("oos", None)


def test_an_input_that_is_named_as_a_label_is_still_read():
    reader = Reader(["question", "remark"], {}, {}, {}, input_names=["Question"])
    assert reader.read("Question: it asks for the time") == ("isif", "question")
