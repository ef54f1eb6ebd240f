"""A session is a model at work for a run. It stores whatever it finishes, and repeats nothing that is stored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from icl_engine.errors import PromptError
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.interventions.patches import Patch
from icl_engine.runtime.sampling import Decoding

Patching = Patch | tuple[Patch, ...]  # one patch, or several that apply together
Intervention = Mask | Patching
Prompt = str | list[dict[str, str]]  # a string is all data: no control token is read in it
Offsets = tuple[float, ...]  # what a reading takes off each label's log-probability


@dataclass(frozen=True, eq=False)
class Opening:
    """A prompt up to where its next example's text begins, given as two prompts that are the same up to there."""

    prompts: tuple[Prompt, Prompt]


class Reuse(NamedTuple):
    """Says how a prompt's demonstrations are encoded apart from it."""

    instruction: Opening
    # For each demonstration, the opening after which it is encoded, and that opening with the demonstration added.
    demonstrations: tuple[tuple[Opening, Opening], ...]


@dataclass(frozen=True)
class Ask:
    """One request to a model: a prompt, and what to compute for it."""

    name: str  # what an error calls the prompt
    prompt: Prompt
    decoding: Decoding
    intervention: Intervention | None = None
    usual_limit: int | None = None  # the task's token limit, if `decoding` has a higher one for long answers
    labels: tuple[str, ...] = ()  # these get likelihoods; with a limit of 0 tokens, no response is written
    # The readings in which the labels are ranked, so that unlikely ones can be dropped. With none, all are exact.
    rankings: tuple[Offsets, ...] = ()
    reuse: Reuse | None = None
    # A text whose likelihood after the prompt is wanted, as it is spelled and with no ending. It stands in for labels.
    continuation: str = ""


@dataclass(frozen=True, slots=True)
class Answer:
    text: str | None  # None where a remote model gave none
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    token_ids: Sequence[int] = ()
    label_logprobs: Sequence[float] = ()  # for each label as the whole response, up to a shared constant
    echoed_tokens: int = 0  # the tokens sent to a remote model to get `label_logprobs`
    went_on: bool = False  # the model began a further example, which is left out of `text`
    # A condition adds the answers to a query's further requests: for each content-free input, and for each label.
    content_free: Sequence["Answer"] = ()
    channel: Sequence["Answer"] = ()

    @property
    def is_cut(self) -> bool:
        return self.finish_reason == "length" and not self.went_on


class Session(Protocol):
    """All that an experiment knows of a model, unless it needs the weights."""

    name: str
    revision: str | None  # of a model on the Hub, if one was asked for
    commit: str | None  # of a model on the Hub
    folder: Path | None  # the run folder
    is_paid: bool

    @property
    def backend(self) -> str: ...

    @property
    def takes_chats(self) -> bool: ...

    @property
    def identity(self) -> Mapping[str, Any]:
        """Everything that decides the model's responses, besides the ask itself."""

    @property
    def notes(self) -> Sequence[str]:
        """The caveats that a reader of the answers has to know."""

    def check_reuse(self) -> None:
        """Raise an error that names the cause, if this model cannot answer an ask that has a `reuse`."""

    def tokens_in(self, answer: str) -> int:
        """Count the tokens of an answer. Without the model's tokenizer, return an upper bound."""

    def prompt_length(self, ask: Ask) -> int:
        """Count a prompt's tokens, or estimate them without the tokenizer. Raise if it is known to be too long."""

    def requests_for(self, ask: Ask) -> int:
        """Return how many times the ask's prompt is sent to the model."""

    def answer(self, asks: Iterable[Ask], stage: str) -> list[Answer]:
        """Return an answer for each ask, in order. A repeated ask runs once. `stage` names the progress bar."""


def fits(session: Session, ask: Ask) -> bool:
    """Tell whether the model can take the ask's prompt, so that a caller can skip a row that is too long."""
    try:
        session.prompt_length(ask)
    except PromptError:
        return False
    return True


def effective(decoding: Decoding) -> Decoding:
    """Drop the sampling settings that greedy decoding ignores, so that they make no difference to a key."""
    return decoding if decoding.temperature else Decoding(decoding.max_new_tokens, stop=decoding.stop)
