"""Reading a server's response, in the shapes that servers give it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

_FIRST_TOKENS = 8
_LEAST_LOGPROB = -12  # below it, a server's rounding outweighs the model


@dataclass(frozen=True)
class Reply:
    """A server's response. `text` is None if it gave no answer, so that none is scored as a wrong one.

    `finish_reason` is then "null_content", "refusal", "content_filter", or "length" if hidden reasoning
    took every token. The counts are 0 where the server reports none.
    """

    text: str | None
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    # If asked for, this holds the likeliest tokens at the first few positions, each under the text that it ends.
    logprobs: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)


def read_reply(response: Any, api: str) -> Reply:
    if not getattr(response, "choices", None):
        raise ValueError(f"the response holds no choices: {response}")
    choice = response.choices[0]
    reason, message = str(choice.finish_reason or "stop"), getattr(choice, "message", None)
    text = getattr(message, "content", None) if api == "chat" else choice.text
    refused = bool(getattr(message, "refusal", None))
    details = getattr(response.usage, "completion_tokens_details", None)
    reasoned = any(
        getattr(message, name, None) for name in ("reasoning_content", "reasoning", "reasoning_details")
    )
    reasoned = reasoned or bool(getattr(details, "reasoning_tokens", None))
    if isinstance(text, list):
        parts = [part if isinstance(part, dict) else {"text": part} for part in text]
        refused = refused or any(part.get("type") == "refusal" for part in parts)
        reasoned = reasoned or any(part.get("type") in ("thinking", "reasoning") for part in parts)
        texts = [part["text"] for part in parts if part.get("type", "text") in ("text", "output_text")]
        text = "".join(texts) if texts else None
    if reason == "error" or not isinstance(text, str | None):
        raise ValueError(f"the response holds an error, or content that is no text: {choice}")
    if refused:
        text, reason = None, "refusal"
    elif reason in ("content_filter", "refusal") or (reason == "length" and not text):
        text = None
    elif text is None or (reasoned and not text.strip()):
        text, reason = None, "length" if reason == "length" else "null_content"
    read = token_count(getattr(response.usage, "prompt_tokens", None))
    written = token_count(getattr(response.usage, "completion_tokens", None))
    return Reply(text, reason, read, written, _first_logprobs(getattr(choice, "logprobs", None)))


def _first_logprobs(given: Any) -> dict[str, float]:
    found, so_far = dict[str, float](), ""
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # an odd shape must not cost the response
        fields = given.model_dump(warnings=False)
        if content := fields.get("content"):  # the chat API's shape, and llama.cpp's for completions
            places = [(x["token"], {y["token"]: y["logprob"] for y in x["top_logprobs"]}) for x in content]
        else:
            places = list(zip(fields["tokens"], fields["top_logprobs"], strict=False))
        for token, likeliest in places[:_FIRST_TOKENS]:
            found |= {
                so_far + x: value for x, value in likeliest.items() if _LEAST_LOGPROB < value < math.inf
            }
            so_far += token
    return found


def token_count(reported: Any) -> int:
    """Read a count, which some servers send as a string. Anything else gives 0, so that the response is kept."""
    try:
        return max(0, int(float(reported)))
    except (TypeError, ValueError, OverflowError):
        return 0
