"""Choosing the placement: by what the model takes, and by a trial, since small models may ignore a system message."""

from collections.abc import Sequence

from icl_engine.errors import ArgumentError
from icl_engine.execution.session import Session


def placement_for(session: Session, given: str | None, usual: str) -> str:
    if session.takes_chats:
        return given or usual
    if given in (None, "plain"):
        return "plain"
    taker = "a completions API" if session.is_paid else f"{session.name} has no chat template, so it"
    raise ArgumentError(f"{taker} takes the placement plain, not {given}")


def plain_note(session: Session, given: str | Sequence[str] | None) -> str | None:
    if given or session.takes_chats or session.is_paid:
        return None
    return f"{session.name} has no chat template, so its prompts are plain text (the placement plain)."
