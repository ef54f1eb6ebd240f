"""Checking the responses that releases before 0.9 stored, with no witnesses and no check for cut prompts."""

from icl_engine.execution.remote.model import WITNESSES, RemoteModel
from icl_engine.execution.remote.prompt_cuts import (
    ADDED_WORDS,
    LEAST_CUT,
    PromptTooLongError,
    is_cut,
    size_of,
    tokens_added,
)
from icl_engine.execution.remote.replies import Reply
from icl_engine.execution.remote.witnesses import agree, asked_again, check_same_server, witness_of_reply
from icl_engine.execution.session import Answer, Ask
from icl_engine.execution.store import key_of
from icl_engine.results.recipe import Witness
from icl_engine.runtime.sampling import Decoding

_MOST_IN_AN_EMPTY_RESPONSE = 2  # so many tokens may go to ending the turn
_SERVER_DEFAULTS = (
    "Some responses were stored by an earlier release, which left settings such as a repetition penalty to the "
    "server, and it answers otherwise without them. To ask for those responses again, give a new --out."
)


def checked_key(key: str) -> str:
    """Return the key under which the store marks a response that needs none of these checks."""
    return key_of(key, "checked")


def held_reasoning_alone(stored: Answer) -> bool:
    """Tell whether an empty response took tokens. The server then sent only reasoning, and no answer."""
    return not (stored.text or "").strip() and stored.completion_tokens > _MOST_IN_AN_EMPTY_RESPONSE


class EarlierResponses:
    """Collects a sample of the stored responses that a call reuses and that no release has checked.

    It keeps a few to ask for again, and the one with the longest prompt.
    """

    def __init__(self) -> None:
        self._witnesses: list[Witness] = []
        self._longest: tuple[Ask, Decoding, int] | None = None  # with the tokens that the server counted

    def add_witness(self, witness: Witness) -> None:
        if len(self._witnesses) < WITNESSES and witness not in self._witnesses:
            self._witnesses.append(witness)

    def add(self, ask: Ask, decoding: Decoding, stored: Answer) -> None:
        self.add_witness(
            witness_of_reply(ask.prompt, decoding, Reply(stored.text, stored.finish_reason, 0, 0))
        )
        if not self._longest or size_of(ask.prompt) > size_of(self._longest[0].prompt):
            self._longest = ask, decoding, stored.prompt_tokens

    def check(self, model: RemoteModel) -> str | None:
        """Raise if the sampled responses came from other weights, or from a prompt that the server cut.

        Returns a note for the run if they differ only because the server applied settings of its own.
        """
        self._check_uncut(model)
        if agree(model, self._witnesses, asked_again(model, self._witnesses)):
            return None
        return _SERVER_DEFAULTS if check_same_server(model.with_server_defaults(), self._witnesses) else None

    def _check_uncut(self, model: RemoteModel) -> None:
        if not self._longest or self._longest[2] < LEAST_CUT:
            return
        ask, decoding, counted = self._longest
        added = tokens_added(model, ask.prompt, counted, decoding)
        if is_cut(added) or (added or 0) > 3 * ADDED_WORDS:  # many are added if the context has since grown
            raise PromptTooLongError(
                f"{model.name} had cut the prompt of {ask.name} to {counted:,} tokens when its response was stored. "
                "Raise the server's context length, and ask again with a new --out"
            )
