"""Noticing a server that cuts a long prompt without a word, as Ollama does. A few more words then add no tokens."""

from typing import Any

from icl_engine.errors import RemoteError
from icl_engine.execution.remote.model import RemoteModel, UnansweredError
from icl_engine.runtime.sampling import Decoding

LEAST_CUT = 256  # no server cuts a prompt to fewer tokens
# Words are added where a server drops text first: in the first turn. Fewer open any system message, which such a
# server keeps, so that no cached prefix is left out of the count.
_IN_THE_TURN, _IN_THE_SYSTEM_MESSAGE = 16, 4
ADDED_WORDS = _IN_THE_TURN + _IN_THE_SYSTEM_MESSAGE


class PromptTooLongError(RemoteError):
    """The server refuses a prompt for its length, or cuts it."""

    def __init__(self, message: str, prompt: Any = None) -> None:
        super().__init__(message)
        self.prompt = prompt


class TruncationCheck:
    """Checks a server's responses. Only a prompt longer than any so far, in bytes or in tokens, costs a request."""

    def __init__(self, model: RemoteModel) -> None:
        self.model = model
        self._whole_size = self._whole_tokens = 0  # the most that the server has read uncut

    def may_be_cut(self, prompt: Any) -> bool:
        return size_of(prompt) > max(self._whole_size, LEAST_CUT)

    def check(self, name: str, prompt: Any, counted: int, decoding: Decoding) -> None:
        """Raise if the server cut the prompt. `counted` is the number of its tokens that the server reported."""
        size = size_of(prompt)
        if counted >= LEAST_CUT and (size > self._whole_size or counted > self._whole_tokens):
            try:
                added = tokens_added(self.model, prompt, counted, decoding)
            except UnansweredError as error:
                raise RemoteError(error.naming(name)) from None
            if is_cut(added):
                raise PromptTooLongError(
                    f"{self.model.name} at {self.model.api_base} cuts long prompts: it reads {counted:,} tokens of "
                    f"{name}, and no more when that is made longer. Raise the server's context length "
                    "(OLLAMA_CONTEXT_LENGTH in Ollama), or use fewer shots",
                    prompt,
                )
            counted += added or 0
        self._whole_size, self._whole_tokens = max(self._whole_size, size), max(self._whole_tokens, counted)


def texts_of(prompt: Any) -> list[str]:
    """Return a plain prompt's text, or the text of each turn of a chat."""
    return [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]


def size_of(prompt: Any) -> int:
    """Count the bytes of a prompt's text, which its tokens do not outnumber."""
    return sum(len(text.encode(errors="replace")) for text in texts_of(prompt))


def tokens_added(model: RemoteModel, prompt: Any, counted: int, decoding: Decoding) -> int | None:
    """Return how far the server's count rises above `counted` once words are added, or None if it gives none."""
    try:
        ((_, reply),) = model.stream([_lengthened(prompt)], decoding)
    except UnansweredError as error:
        if error.is_too_long:  # a server that says so cuts nothing
            return None
        raise
    return reply.prompt_tokens - counted if reply.prompt_tokens else None


def is_cut(added: int | None) -> bool:
    return added is not None and added < ADDED_WORDS // 2


def _lengthened(prompt: Any) -> Any:
    if isinstance(prompt, str):
        return "so " * ADDED_WORDS + prompt
    first = next(index for index, turn in enumerate(prompt) if turn["role"] != "system")
    words = {0: _IN_THE_SYSTEM_MESSAGE, first: _IN_THE_TURN}
    return [{**turn, "content": "so " * words.get(i, 0) + turn["content"]} for i, turn in enumerate(prompt)]
