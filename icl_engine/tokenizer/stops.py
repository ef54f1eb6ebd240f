"""Texts that end a response."""

from collections.abc import Iterator, Sequence

from icl_engine.errors import ArgumentError

Stop = str | Sequence[str] | None
LINE_BREAK = "\n"  # what ends an answer in plain text, unless an answer holds one
# A tokenizer may have one token for a line break, and another for a blank line before more text.
LINE_ENDINGS = (LINE_BREAK, "\n\nx")


def checked_stops(stop: Stop) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(each, str) and each for each in stops):
        raise ArgumentError(f"stop must be a string that is not empty, or a list of such, not {stop!r}")
    return tuple(stops)


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def before_each_begun_stop(text: str, stops: Sequence[str]) -> Iterator[str]:
    """Yield what would be left of `text`, for each way in which its end may grow into a stop."""
    text = text.rstrip("\ufffd")  # a character may be split over tokens
    for stop in stops:
        yield from (text[:-length] for length in range(1, len(stop)) if text.endswith(stop[:length]))
