"""How many new tokens a response needs to be able to be right."""

from collections.abc import Callable, Iterable

USUAL_LIMIT = 20
SPARE_TOKENS = 4  # for a capital, a space in front, a full stop and the end of the turn


def longest_answer(answers: Iterable[str], tokens_in: Callable[[str], int]) -> int:
    return max(map(tokens_in, set(answers)), default=0)


def fitting_limit(longest: int, least: int = USUAL_LIMIT) -> int:
    return max(least, longest + SPARE_TOKENS)
