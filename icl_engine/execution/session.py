"""A model at work for a run. Whatever it finishes is stored, and whatever is stored is not done again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from icl_engine.errors import PromptError
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.interventions.patches import Patch
from icl_engine.runtime.sampling import Decoding

Intervention = Mask | Patch


@dataclass(frozen=True)
class Ask:
    name: str  # for an error
    prompt: str | list[dict[str, str]]  # a string is all data: no control token is read in it
    decoding: Decoding
    intervention: Intervention | None = None
    usual_limit: int | None = None  # the task's, where `decoding` has a higher one to fit long answers
    labels: tuple[str, ...] = ()  # whose likelihoods are wanted; with a limit of 0 tokens, nothing else is
    leaders_only: bool = False  # whether it will do if only the two highest of those are exact


@dataclass(frozen=True, slots=True)
class Answer:
    text: str | None  # None where a remote model gave none
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    token_ids: Sequence[int] = ()
    label_logprobs: Sequence[float] = ()  # of each being the whole response, but for a constant
    echoed_tokens: int = 0  # sent to a remote model to learn those
    went_on: bool = False  # to a further example, which is left out of `text`

    @property
    def is_cut(self) -> bool:
        return self.finish_reason == "length" and not self.went_on


class Session(Protocol):
    """All that an experiment knows of a model, unless it needs the weights."""

    name: str
    folder: Path | None  # of the run
    is_paid: bool

    @property
    def backend(self) -> str: ...

    @property
    def takes_chats(self) -> bool: ...

    @property
    def identity(self) -> Mapping[str, Any]:
        """What decides the model's responses, besides an ask."""

    @property
    def notes(self) -> Sequence[str]:
        """What a reader of its answers has to know."""

    def tokens_in(self, answer: str) -> int:
        """An upper bound where the tokenizer is out of reach."""

    def prompt_length(self, ask: Ask) -> int:
        """In tokens; an estimate where the tokenizer is out of reach. A prompt known to be too long is refused."""

    def requests_for(self, ask: Ask) -> int:
        """How many times its prompt is sent."""

    def answer(self, asks: Iterable[Ask], stage: str) -> list[Answer]:
        """In order. A repeated ask runs once."""


def fits(session: Session, ask: Ask) -> bool:
    """For a row that can be done without: whether the model can be asked."""
    try:
        session.prompt_length(ask)
    except PromptError:
        return False
    return True


def effective(decoding: Decoding) -> Decoding:
    """Greedy decoding ignores the rest, so runs that differ only there are one run."""
    return decoding if decoding.temperature else Decoding(decoding.max_new_tokens, stop=decoding.stop)
