import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icl_engine.scoring.parsing.matching import can_still_match, exact_match
from icl_engine.scoring.parsing.mentions import contains_answer
from icl_engine.scoring.parsing.thinking import without_thinking

PIECES = ["C", "c", "#", "*", "-", "\u2212", ".", " ", "é", "e", "\u0301", "ß", "1"]


@pytest.mark.parametrize(
    ("response", "answer", "equal"),
    [
        ("C", "C#", False),
        ("C#", "C", False),
        ("c#.", "C#", True),
        ("A", "A-", False),
        ("A*", "A", False),
        ("5", "5%", False),
        ("yes ###", "yes", True),
        ("yes**", "yes", True),
        ("\u22121", "-1", True),
        ("cafe\u0301", "Café", True),
        ("cafe", "café", False),
    ],
)
def test_exact_match(response, answer, equal):
    assert exact_match(response, [answer]) == equal


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(["", "<think>no</think>", " [THINK]\n[/THINK] "]), st.lists(st.sampled_from(PIECES)))
def test_no_beginning_of_a_match_is_given_up(thinking, pieces):
    response = thinking + "".join(pieces)
    answers = [without_thinking(response)]
    assert all(can_still_match(response[:end], answers) for end in range(len(response) + 1))


def test_a_wrong_answer_after_thinking_is_given_up():
    assert not can_still_match("<think>yes</think> n", ["yes"])


@pytest.mark.parametrize(
    ("response", "answer", "found"),
    [("首都是北京。", "北京", True), ("About 4.5", "4", False), ("In C#", "C", False), ("In C#", "C#", True)],
)
def test_containing_an_answer(response, answer, found):
    assert contains_answer(response, [answer]) == found
