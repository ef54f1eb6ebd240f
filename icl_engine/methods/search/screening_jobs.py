"""The jobs of a screened search: its plan, trials in a cheap type, and the same trials in float32."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from icl_engine.methods.search.matches import Matcher, Verdict
from icl_engine.methods.search.trials import Trial, masked_prompts
from icl_engine.model.backends.backend import INT8, cheaper_types
from icl_engine.runtime import memory
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.passes import Draft

RIVALS = 32  # at each step, so many of the likeliest tokens are asked whether they would change the outcome
WATCHED = 4  # and the errors of so many are measured, if the trial is computed again


class Choice(NamedTuple):
    """The likeliest tokens at one step of a response, the chosen one first."""

    tokens: list[int]
    gaps: list[float]  # between the first token's logit and each one's


class Screened(NamedTuple):
    is_right: bool
    lead: float  # at least so far must a gap between two logits move to change the outcome
    choices: Sequence[Choice]


class Rechecked(NamedTuple):
    is_right: bool
    errors: list[list[float]]  # of each step's screened gaps, up to the step at which the two responses part


def plan_screening(engine: Engine) -> dict[str, float] | None:
    """Return those of `cheaper_types` whose weights fit the memory, or None if float32's do not."""
    room = memory.free_host_bytes() - 2 * memory.working_bytes(engine.ops)

    def fits(dtype: str) -> bool:
        nonlocal room
        if engine.holds(dtype):
            return True
        is_narrow = dtype == "bfloat16" or engine.checkpoint.is_bfloat16
        room -= engine.config.weights * (1 if dtype == INT8 else 2 if is_narrow else 4)
        return room >= 0 or dtype == engine.dtype

    if not all(map(fits, dict.fromkeys([engine.dtype, "float32"]))):
        return None
    # An engine's own weights can draft only if the compiled backend holds them.
    return {
        dtype: time
        for dtype, time in cheaper_types().items()
        if (engine.backend == "cpu-native" if dtype == engine.dtype else fits(dtype))
    }


def screen_trials(
    engine: Engine,
    ranked: Tensor,
    trials: Sequence[Trial],
    decoding: Decoding,
    dtype: str,
    first_position: int,
) -> list[Screened]:
    masked, gains = masked_prompts(ranked, trials)
    matcher = Matcher(engine, masked, [trial.answers for trial in trials], decoding)
    choices: list[list[Choice]] = [[] for _ in trials]

    def note(indices: list[int], logits: Tensor) -> None:
        values, tokens = logits.topk(min(RIVALS, logits.shape[1]))
        gaps = (values[:, :1] - values).nan_to_num()
        for index, *choice in zip(indices, tokens.tolist(), gaps.tolist(), strict=True):
            choices[index].append(Choice(*choice))

    with engine.computing(dtype) as cheap, engine.computing("float32") as decoder:
        draft = Draft(cheap.model, first_position)
        generated = decoder.generate(masked, gains, decoding, matcher.goes_on, on_logits=note, draft=draft)
    return [
        _screened(matcher, index, *each) for index, each in enumerate(zip(generated, choices, strict=True))
    ]


def _screened(matcher: Matcher, index: int, response: list[int], choices: list[Choice]) -> Screened:
    """Find a trial's lead. Another token is harmless only if it ends the response at once, with the same outcome."""
    is_right, lead = matcher.verdict(index, response).is_right, math.inf
    harmless = Verdict(goes_on=False, is_right=is_right)
    for step, (tokens, gaps) in enumerate(choices):
        lead = min(lead, gaps[-1])  # nothing is known of the tokens beyond the last
        for token, gap in zip(tokens, gaps, strict=True):
            if gap >= lead:
                break
            if token != response[step] and matcher.verdict(index, [*response[:step], token]) != harmless:
                lead = gap
    return Screened(is_right, lead, [Choice(tokens[:WATCHED], gaps[:WATCHED]) for tokens, gaps in choices])


def recheck_trials(
    engine: Engine,
    ranked: Tensor,
    trials: Sequence[Trial],
    decoding: Decoding,
    screened: Sequence[Sequence[Choice]],
) -> list[Rechecked]:
    """Run trials in float32. `screened` has each one's choices in the cheap type, or none if it was not screened."""
    masked, gains = masked_prompts(ranked, trials)
    matcher = Matcher(engine, masked, [trial.answers for trial in trials], decoding)
    left, errors = [iter(choices) for choices in screened], [list[list[float]]() for _ in trials]

    def measure(indices: list[int], logits: Tensor) -> None:
        for index, row in zip(indices, logits.numpy(), strict=True):
            if choice := next(left[index], None):
                tokens, gaps = choice
                errors[index].append((row[tokens[0]] - row[tokens[1:]] - gaps[1:]).tolist())
                if row.argmax() != tokens[0]:
                    left[index] = iter(())

    with engine.computing("float32") as decoder:
        generated = decoder.generate(masked, gains, decoding, matcher.goes_on, on_logits=measure)
    return [Rechecked(matcher.verdict(i, tokens).is_right, errors[i]) for i, tokens in enumerate(generated)]
