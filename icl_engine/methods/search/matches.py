"""Whether greedy responses are exact matches."""

from collections.abc import Sequence
from typing import NamedTuple

from icl_engine.execution.responses import response_text
from icl_engine.runtime.decoder import ScoresCallback
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.gains import CallGains
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.scoring.parsing.matching import can_still_match, exact_match
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.tokenizer.stops import before_each_begun_stop, before_stop


class Verdict(NamedTuple):
    goes_on: bool  # whether a further token could change `is_right`
    is_right: bool  # if the response ends here


class Matcher:
    """Judges the responses to some prompts while they are written. One that can no longer match stops at once."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[MaskedPrompt],
        answers: Sequence[tuple[str, ...]],
        decoding: Decoding,
    ) -> None:
        self.engine, self.prompts, self.answers, self.decoding = engine, prompts, answers, decoding
        self.ends, self.stops = set(engine.end_tokens), (*decoding.stop, *engine.end_texts)
        # Prompts with the same answers and the same kind of ending share their verdicts.
        kinds: dict[tuple[object, ...], dict[tuple[int, ...], Verdict]] = {}
        self._known = [
            kinds.setdefault(
                (own, response_text(engine, x.tokens, []), engine.tokenizer.is_within_text(x.tokens)), {}
            )
            for x, own in zip(prompts, answers, strict=True)
        ]

    def verdict(self, index: int, tokens: Sequence[int]) -> Verdict:
        known, key = self._known[index], tuple(tokens)
        if key not in known:
            known[key] = self._judge(index, key)
        return known[key]

    def goes_on(self, index: int, tokens: Sequence[int]) -> bool:
        return self.verdict(index, tokens).goes_on

    def _judge(self, index: int, tokens: tuple[int, ...]) -> Verdict:
        written, answers = [token for token in tokens if token not in self.ends], self.answers[index]
        text = response_text(self.engine, self.prompts[index].tokens, written, self.stops)
        kept = before_stop(text, self.stops)
        has_ended = tokens[-1] in self.ends or kept != text or len(tokens) >= self.decoding.max_new_tokens
        readings = () if has_ended else (text, *before_each_begun_stop(text, self.stops))
        goes_on = any(can_still_match(reading, answers) for reading in readings)
        return Verdict(goes_on, exact_match(without_thinking(kept), answers))


def greedy_matches(
    engine: Engine,
    prompts: Sequence[MaskedPrompt],
    gains: CallGains,
    answers: Sequence[tuple[str, ...]],
    decoding: Decoding,
    scored: ScoresCallback | None = None,
) -> list[bool]:
    """Tell whether each greedy response is an exact match."""
    matcher = Matcher(engine, prompts, answers, decoding)
    with engine.computing() as decoder:
        generated = decoder.generate(prompts, gains, decoding, matcher.goes_on, scored)
    return [matcher.verdict(index, tokens).is_right for index, tokens in enumerate(generated)]
