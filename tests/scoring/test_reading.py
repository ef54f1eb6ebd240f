import pytest

from icl_engine.scoring.parsing.labels import Reader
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


MOODS, STARS, SIGNS = "positive|negative", "1|2|3|4|5", "-1|0|1"
TEAMS, REPLIES, CHINESE = "IT|HR", "yes|no", "正面|负面"
INTENTS, LANGUAGES = "card_arrival|card_linking|PlayMusic|reverted_payment?", "C|C#|C++"


@pytest.mark.parametrize(
    ("labels", "response", "category", "label"),
    [
        (MOODS, "<think>Could be negative.</think> positive", "isif", "positive"),
        (MOODS, "Could be negative.\n</think>\n\nIt is positive.", "isif", "positive"),
        (MOODS, "[THINK]negative?[/THINK]positive", "isif", "positive"),
        (MOODS, "<think>a</think><thinking>negative</thinking>positive", "isif", "positive"),
        (MOODS, "<thought>Could be negative.</thought>positive", "isif", "positive"),
        (MOODS, "<|channel>thought\nCould be negative.<channel|>positive", "isif", "positive"),
        (
            MOODS,
            "<|channel|>analysis<|message|>negative?<|end|><|channel|>final<|message|>positive",
            "isif",
            "positive",
        ),
        (MOODS, "analysisCould be negative.assistantfinalpositive", "isif", "positive"),
        (MOODS, "<|channel|>analysis<|message|>Could be negative, or", "oos", None),
        (MOODS, "<think>Could be negative, or", "oos", None),
        (MOODS, "<think>It is positive.</think>", "oos", None),
        (MOODS, "not negative. It is positive.", "isif", "positive"),
        (MOODS, "It is not negative but a positive one", "isif", "positive"),
        (MOODS, "Rather than negative it is positive", "isif", "positive"),
        (MOODS, "nothing negative here", "isoof", "positive"),
        (MOODS, "None of it is negative", "isoof", "positive"),
        (MOODS, "Nothing in this review is very negative", "isoof", "positive"),
        (MOODS, "There is nothing to like in this negative review", "isif", "negative"),
        (MOODS, "It's hardly surprising that it's negative", "isif", "negative"),
        (MOODS, "Hardly positive", "isoof", "negative"),
        (MOODS, "Nothing but positive words", "isif", "positive"),
        (MOODS, "It is not positive. The positive words are ironic.", "isoof", "negative"),
        (MOODS, "It has no positive words. Label: positive", "isif", "positive"),
        (MOODS + "|neutral", "nothing negative here", "oos", None),
        (STARS, "On a scale of 1 to 5, 4", "isif", "4"),
        (STARS, "From 1 (worst) to 5 (best): 2", "isif", "2"),
        (STARS, "Rating (1-5): 3", "isif", "3"),
        (STARS, "From 1 to 5, with 1 being poor and 5 being great, 3", "isif", "3"),
        (STARS, "(1 = worst, 5 = best) 4", "isif", "4"),
        (STARS, "Between 1 and 5, I would say 3.", "isif", "3"),
        (STARS, "Out of 5, it gets 2", "isif", "2"),
        (STARS, "On a 5-point scale it is a 2", "isif", "2"),
        (STARS, "4/5", "isif", "4"),
        (STARS, "4 out of 5 stars", "isif", "4"),
        (STARS, "4 - it is good", "isif", "4"),
        (STARS, "评分是4分", "isif", "4"),
        (STARS, "4.0", "isoof", "4"),
        (STARS, "4.5", "oos", None),
        (STARS, "4,5", "oos", None),
        (STARS, "3.5/5", "oos", None),
        (STARS, "3-4", "oos", None),
        (STARS, "-1", "oos", None),
        (STARS, "5% of it", "oos", None),
        (SIGNS, "\u22121", "isif", "-1"),
        (SIGNS, "I rate it \u22121.", "isif", "-1"),
        (SIGNS, "From -1 to 1 it is +1", "isif", "1"),
        (SIGNS, "-0.5", "oos", None),
        ("1-2|3-4", "About 3-4 days", "isif", "3-4"),
        (TEAMS, "It should go to HR.", "isif", "HR"),
        (TEAMS, "Send it to IT, not HR", "isif", "IT"),
        (TEAMS, "Team: it", "isif", "IT"),
        (TEAMS, "It's hard to place it.", "oos", None),
        (TEAMS, "Straße: it goes to IT", "isif", "IT"),
        ("US|UK", "Tell us more", "oos", None),
        ("other|billing", "On the other hand it is billing", "isif", "billing"),
        ("in|on", "In this sentence the word is on.", "isif", "on"),
        ("I|II|III", "I think it is stage II", "isif", "II"),
        ("I|II|III", "Stage I.", "isif", "I"),
        (REPLIES, "There is no doubt: yes", "isif", "yes"),
        (REPLIES, "There is no way to tell.", "oos", None),
        (REPLIES, "No it is not", "isif", "no"),
        (REPLIES, "I would say no although it is close", "isif", "no"),
        (REPLIES, "The answer is no because it rains", "isif", "no"),
        (CHINESE, "这是正面的", "isif", "正面"),
        (CHINESE, "非常正面", "isif", "正面"),
        (CHINESE, "这不是负面的", "isoof", "正面"),
        (MOODS, "答案是positive。", "isif", "positive"),
        ("是|否", "答案是否。", "isif", "否"),
        ("是|否", "这是一个难题", "oos", None),
        ("肯定|否定", "これは否定的ではない", "isoof", "肯定"),
        ("긍정|부정", "이 리뷰는 긍정입니다", "isif", "긍정"),
        ("บวก|ลบ", "รีวิวนี้เป็นบวกครับ", "isif", "บวก"),
        ("कम|अधिक", "कमी है", "oos", None),
        ("café|thé", "un cafe\u0301 noir", "isif", "café"),
        (INTENTS, "card arrival", "isoof", "card_arrival"),
        (INTENTS, "It is Card-Linking.", "isoof", "card_linking"),
        (INTENTS, "card\\_arrival", "isoof", "card_arrival"),
        (INTENTS, "play music", "isoof", "PlayMusic"),
        (INTENTS, "reverted payment", "isoof", "reverted_payment?"),
        ("a_bc|ab_c", "abc", "oos", None),
        (LANGUAGES, "C", "isif", "C"),
        (LANGUAGES, "c#.", "isif", "C#"),
        (LANGUAGES, "It is C++, not C", "isif", "C++"),
        ("C|Java", "It is C#", "oos", None),
        ("A|A-|B", "A-", "isif", "A-"),
    ],
)
def test_ordinary_labels_with_no_listed_forms(labels, response, category, label):
    assert Reader(labels.split("|"), {}, {}, {}).read(response) == (category, label)


def test_the_strict_reading_looks_past_thinking():
    assert reader_of("sst2").read("<think>negative?</think>\n\nPositive.", strict=True) == (
        "isif",
        "positive",
    )


TOPICS = ("World", "Sports", "Business", "Science")


@pytest.mark.parametrize(
    ("labels", "response", "label"),
    [
        (("negative", "positive"), "negative, positive", None),
        (("negative", "positive"), "Positive or negative?", None),
        (("negative", "positive"), "Classify the input as one of: negative, positive.", None),
        (("negative", "positive"), "1. **Negative**\n2. **Positive**", None),
        (("negative", "positive"), "['negative', 'positive', 'negative', 'positive']", None),
        (("yes", "no"), "yes/no", None),
        (("A", "B", "C", "D"), "A, B, C or D", None),
        (("1", "2", "3", "4", "5"), "1, 2, 3, 4, 5", None),
        (TOPICS, "World, Sports, Business, Sci", None),
        (("negative", "positive"), "Of negative and positive, I choose positive.", "positive"),
        (TOPICS, "Options: World, Sports, Business, Science\nAnswer: Sports", "Sports"),
        (("negative", "positive"), "Not negative, positive.", "positive"),
        (("negative", "positive"), "Negative, positive words aside.", "negative"),
        (("negative", "positive"), "positive\nnegative\nnegative", "positive"),
        (TOPICS, "Sports or Business", "Sports"),
        (("negative", "positive"), "Negative\nPositive", None),
        (("negative", "positive"), "Positive\nNegative", "positive"),
        (("negative", "positive"), "a) positive\nb) negative", None),
        (("negative", "positive"), "1. positive\n\n2. negative", None),
        (("negative", "positive"), "positive or negative sentiment", None),
        (("1", "2", "3", "4", "5"), "1/2/3/4/5", None),
        (("negative", "positive"), "Sentiment (positive/negative): negative", "negative"),
        (("negative", "positive"), "Sentiment (positive/negative): positive", "positive"),
        (("negative", "positive"), "Positive or negative? Negative.", "negative"),
        (("negative", "positive"), "positive, negative\nnegative", "negative"),
        (("A", "B", "C", "D"), "Answer (A/B/C/D): C", "C"),
        (("A", "B", "C", "D"), "The answer is B.\n\nA, C and D are incorrect.", "B"),
        (("A", "B", "C", "D"), "B\nA, C and D are incorrect.", "B"),
        (("A", "B", "C", "D"), "B. C and D are wrong.", "B"),
        (("negative", "positive"), 'Negative. "Positive" would be wrong.', "negative"),
        (("negative", "positive"), "positive (90%), negative (10%)", "positive"),
        (("negative", "positive"), "positive\n\nnegative", "positive"),
    ],
)
def test_a_list_of_the_labels_names_no_answer(labels, response, label):
    assert Reader(labels).read(response) == ("isif" if label else "oos", label)
