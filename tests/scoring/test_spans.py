from unittest.mock import ANY

import pytest
from judging import judge, summarise

from icl_engine import Example
from icl_engine.scoring.parsing.spans import read_pairs

SENTENCE = "A. Okafor met Lena in Peru on Monday for the Andes Cup , and the soup was fine ."
BOTH = {("lena", "person"), ("peru", "location")}


@pytest.mark.parametrize(
    ("response", "pairs"),
    [
        ("Person: A. Okafor, Lena\nLocation: Peru", {("a. okafor", "person"), *BOTH}),
        ("Entities:\nPerson: Lena, Lena\nLocation: None\nEvent: None", {("lena", "person")}),
        ("Location: Peru\nEvent: Andes Cup", {("peru", "location"), ("andes cup", None)}),
        ("**Person:**\n- Lena\n\n**Location:**\n- Peru", BOTH),
        ("1. Lena (PERSON, a player) 2. Peru (Country) 3. Monday (DATE)", {*BOTH, ("monday", None)}),
        ("Lena (person), Peru (location).", BOTH),
        (
            "1. A. Okafor - PERSON (Name) 2. Lena - PERSON (Given name)",
            {("a. okafor", "person"), ("lena", "person")},
        ),
        ('Here they are:\n* "Lena": Person\n* Peru: LOCATION (in the Andes)', BOTH),
        ("Entities: Lena, Peru. Type: Person, Location", BOTH),
        ("Entity: Andes Cup \u2014 Type: Sports", {("andes cup", None)}),
        ("Aspect Terms: soup\nSentiment: Positive. The writer likes it, clearly.", {("soup", "positive")}),
        ("Aspect Term: soup, Sentiment: neutral (or mixed, since it is only fine)", {("soup", "neutral")}),
        ("soup, marvellous", {("soup", None)}),
        (f"Sentence: {SENTENCE}\nPerson: Lena\nNote: Peru is unclear", {("lena", "person")}),
        ("None", set()),
        ("Person: None\nLocation: None", set()),
        ("There are no named entities here.", set()),
        ("I can see two names, Lena and Okafor, and both are people.", None),
        ("Entities: Lena, Peru", None),
        ("Overall sentiment: positive", None),
        ("Person:", None),
        ("- Lena ( 2 )", None),
        ("", None),
    ],
)
def test_pairs_are_read_in_many_layouts(entities, response, pairs):
    read = read_pairs(response, SENTENCE, entities.scorer.reader.label_named)
    assert (read if read is None else set(read)) == pairs


def test_f1_is_over_all_pairs_and_the_factors_count_what_went_away(entities):
    examples = [
        Example(SENTENCE, ("",), pairs=(("Lena", "person"), ("Peru", "location"))),
        Example("Ivo left .", ("",), pairs=(("Ivo", "person"),)),
        Example("It rained .", ("",)),
        Example("Ana saw Rome .", ("",), pairs=(("Ana", "person"), ("Rome", "location"))),
    ]
    before = [
        "Lena - person\nMonday - date\nAndes Cup - event",
        "Someone left.",
        "None",
        "Location: Ana, saw, Rome",
    ]
    after = ["Person: Lena\nLocation: Peru", "Person: Ivo", "None", "Person: Ana, Rome"]
    summary = summarise(entities, examples, [after], [before])
    assert summary.accuracy == pytest.approx(2 * 4 / (5 + 5))
    assert summary.gain == pytest.approx(0.8 - 2 * 2 / (6 + 5))
    factors = [
        getattr(summary, name) for name in ("format", "label_space", "discrimination", "indistinguishable")
    ]
    assert factors == [1 / 4, 2 / 4, 1 / 4, 2 / 4]
    assert summary.flow["oof"]["isif"] == summary.flow["ifoos"]["isif"] == 1 / 4
    assert summary.interval[0] < 0.8 < summary.interval[1]


def test_with_nothing_to_find_only_saying_so_is_right(entities):
    empty = Example("It rained .", ("None",))
    assert judge(entities, empty, "None", False) == (1.0, ANY, "isif", None)
    assert judge(entities, empty, "Wet weather!", False) == (0.0, ANY, "oof", None)
    assert judge(entities, empty, "Person: It", False).score == 0
