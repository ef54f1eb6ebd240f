"""The fields of a request that are sent wherever a server takes them, and finding out which those are."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

_TOP_LOGPROBS = 5


class Field(NamedTuple):
    name: str
    value: Any


# vLLM, llama.cpp and others fill what a request leaves out from the model's own settings, so that greedy decoding may
# have a penalty. These values switch each setting off; where a name has two, the later is tried first. A server that
# refuses a request and names no field is sent fewer, from the first on.
NEUTRAL_VALUES = (
    Field("repeat_penalty", 1.0),
    Field("min_p", 0.0),
    Field("top_k", 0),
    Field("top_k", -1),
    Field("repetition_penalty", 1.0),
    Field("frequency_penalty", 0.0),
    Field("presence_penalty", 0.0),
    Field("top_p", 1.0),
)


def logprob_fields(api: str) -> tuple[Field, ...]:
    if api == "chat":
        return Field("top_logprobs", _TOP_LOGPROBS), Field("logprobs", True)
    return (Field("logprobs", _TOP_LOGPROBS),)


def refused_by(
    status: int | None, message: str, sent: Sequence[Field], accepted: Collection[Field]
) -> list[Field]:
    """Return the optional fields to leave out after an error. The server has taken the `accepted` ones before."""
    in_effect = dict(sent)
    doubtful = [field for field in sent if field not in accepted and in_effect[field.name] == field.value]
    if status not in (400, 403, 422, 500, 501):
        return []
    named = [field for field in doubtful if re.search(rf"\b{field.name}\b", message)]
    if len(named) == len(doubtful):  # the message may only quote the request
        named = named[:1]
    refused = named or (doubtful[:1] if status in (400, 422) else [])
    if any("logprobs" in field.name for field in refused):  # one is no use without the other
        refused += [field for field in sent if "logprobs" in field.name]
    return refused
