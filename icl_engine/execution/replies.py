"""Reading a server's response, in the shapes that servers give it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reply:
    """`text` is None where the server gave no answer, so that none is scored as a wrong one.

    `finish_reason` is then "null_content", "refusal", "content_filter", or "length" if hidden reasoning
    took every token. The counts are 0 where the server reports none.
    """

    text: str | None
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


def read_reply(response: Any, api: str) -> Reply:
    if not getattr(response, "choices", None):
        raise ValueError(f"the response holds no choices: {response}")
    choice = response.choices[0]
    reason, message = str(choice.finish_reason or "stop"), getattr(choice, "message", None)
    text = getattr(message, "content", None) if api == "chat" else choice.text
    refused = bool(getattr(message, "refusal", None))
    if isinstance(text, list):
        parts = [part if isinstance(part, dict) else {"text": part} for part in text]
        refused = refused or any(part.get("type") == "refusal" for part in parts)
        texts = [part["text"] for part in parts if part.get("type", "text") in ("text", "output_text")]
        text = "".join(texts) if texts else None
    if reason == "error" or not isinstance(text, str | None):
        raise ValueError(f"the response holds an error, or content that is no text: {choice}")
    if refused:
        text, reason = None, "refusal"
    elif reason in ("content_filter", "refusal") or (reason == "length" and not text):
        text = None
    elif text is None:
        reason = "null_content"
    used = (getattr(response.usage, name, None) for name in ("prompt_tokens", "completion_tokens"))
    return Reply(text, reason, *map(token_count, used))


def token_count(reported: Any) -> int:
    """Some servers send a count as a string. What is no count is 0: it must not cost the response."""
    try:
        return max(0, int(float(reported)))
    except (TypeError, ValueError, OverflowError):
        return 0
