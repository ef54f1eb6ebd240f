"""Noticing when other weights stand behind a model's name, by sending a few stored requests (witnesses) again."""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from icl_engine.errors import RemoteError
from icl_engine.execution.remote.echoes import Echo
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.remote.replies import Reply
from icl_engine.results.recipe import Witness
from icl_engine.runtime.sampling import Decoding

# The fields of a `Decoding` that are sent to a server.
SENT_SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
_ECHOED_TOKENS = 8
# New answers may differ from the stored ones by `_ROUNDING`, plus `_NOISE` times what they differ from each other.
_ROUNDING, _NOISE = 0.25, 3


class ChangedServerError(RemoteError):
    """A server no longer answers as it did."""


def witness_of_reply(prompt: Any, decoding: Decoding, reply: Reply) -> Witness:
    settings = {name: getattr(decoding, name) for name in SENT_SETTINGS}
    return Witness(prompt=prompt, decoding=settings, text=reply.text, logprobs=dict(reply.logprobs))


def witness_of_echo(text: str, echo: Echo) -> Witness:
    last = echo.since(echo.end - _ECHOED_TOKENS)
    places = (f"{place} {token}" for place, token in enumerate(last.tokens, last.start))
    return Witness(prompt=text, decoding=None, logprobs=dict(zip(places, last.logprobs, strict=True)))


def asked_again(model: RemoteModel, witnesses: Sequence[Witness]) -> list[Witness]:
    again: list[Witness] = []
    for settings, group in groupby(witnesses, lambda witness: witness.decoding):
        prompts: list[Any] = [witness.prompt for witness in group]
        if settings is None:
            found = {i: witness_of_echo(prompts[i], echo) for i, echo in model.echoes(prompts)}
        else:
            decoding = Decoding(**settings)
            found = {i: witness_of_reply(prompts[i], decoding, x) for i, x in model.stream(prompts, decoding)}
        again += [found[index] for index in range(len(prompts))]
    return again


def agree(
    model: RemoteModel, stored: Sequence[Witness], again: Sequence[Witness], noise: float = 0.0
) -> bool:
    return _distance(model, stored, again) <= _ROUNDING + _NOISE * noise


def check_same_server(model: RemoteModel, witnesses: Sequence[Witness]) -> bool:
    """Raise if the server answers otherwise than it did, and by more than its answers differ among themselves.

    Returns whether the answers were the same but for rounding.
    """
    if agree(model, witnesses, again := asked_again(model, witnesses)):
        return True
    if agree(model, witnesses, again, _distance(model, again, asked_again(model, witnesses))):
        return False
    raise ChangedServerError(
        f"{model.name} at {model.api_base} no longer answers as it did for this run, so other weights or settings are "
        "behind that name. The stored responses are kept, and serve again once the earlier model is back. "
        "To ask this one, start a run with a new --out"
    )


def _distance(model: RemoteModel, first: Sequence[Witness], second: Sequence[Witness]) -> float:
    """Return the mean gap between log-probabilities, or without those the share of texts that differ."""
    gaps = []
    for one, other in zip(first, second, strict=True):
        if one.logprobs and other.logprobs:
            shared = [
                abs(value - other.logprobs[key])
                for key, value in one.logprobs.items()
                if key in other.logprobs
            ]
            gaps.append(fmean(shared) if shared else 1.0)
        elif one.text is not None and other.text is not None:
            is_sampled = model.refuses_greedy or (one.decoding or {}).get("temperature")
            gaps.append((one.text != other.text) * (0.3 if is_sampled else 1.0))  # samples differ by chance
    return fmean(gaps) if gaps else 0.0
