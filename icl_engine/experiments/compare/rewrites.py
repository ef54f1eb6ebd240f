"""Demonstrations' answers in another style, written by a model and kept in a file that a user can edit."""

from collections.abc import Iterable
from pathlib import Path

import yaml

from icl_engine.choices import STYLES
from icl_engine.errors import RemoteError
from icl_engine.execution.session import Ask, Session
from icl_engine.files import write_files
from icl_engine.outputs import make_room
from icl_engine.revisions import model_label
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.parsing.thinking import is_unfinished, without_thinking
from icl_engine.tasks.documents import Section, read_document

Rewrites = dict[tuple[str, str], str]  # by style and original
_HEADING = "# Edit any `rewrite` and run again. Delete an entry to have it written anew.\n"


class Entry(Section):
    style: str
    original: str
    rewrite: str
    model: str | None = None  # that wrote it


class RewritesFile(Section):
    version: int = 1
    rewrites: tuple[Entry, ...] = ()


def read_rewrites(path: Path | None) -> list[Entry]:
    return list(read_document(path, RewritesFile).rewrites) if path and path.exists() else []


def rewrite(
    session: Session,
    wanted: Iterable[tuple[str, str]],
    path: Path | None,
    max_new_tokens: int,
    by_any_model: bool = False,
) -> Rewrites:
    """Return the rewrites that the file holds, and ask the model for any of `wanted` that it lacks."""
    entries, writer = read_rewrites(path), model_label(session.name, session.revision)
    usable = (entry for entry in entries if by_any_model or entry.model in (None, writer))
    known = {(entry.style, entry.original): entry.rewrite for entry in usable}
    missing = [key for key in dict.fromkeys(wanted) if key not in known]
    if not missing:
        return known
    asks = []
    for style, original in missing:
        text = (
            f"Rewrite this text {STYLES[style]}, keeping its meaning. Give only the new text.\n\n{original}"
        )
        prompt = [{"role": "user", "content": text}] if session.takes_chats else f"{text}\n\nNew text:"
        asks.append(Ask(f"the {style} rewrite of {original[:40]!r}", prompt, Decoding(max_new_tokens)))
    answers = session.answer(asks, "Rewriting demonstrations")
    for key, answer in zip(missing, answers, strict=True):
        if answer.text is not None and not is_unfinished(answer.text):
            known[key] = without_thinking(answer.text).strip()
    if path:
        added = [
            Entry(style=style, original=original, rewrite=known[style, original], model=writer)
            for style, original in missing
            if (style, original) in known
        ]
        _extend_file(path, added)
    if failed := next((ask for key, ask in zip(missing, asks, strict=True) if key not in known), None):
        raise RemoteError(
            f"{session.name} gave no text for {failed.name}: run again, or add it to the rewrites file"
        )
    return known


def _extend_file(path: Path, added: list[Entry]) -> None:
    """Add entries to a file of rewrites. If it holds more than entries, such as comments, set it aside first."""
    entries = read_rewrites(path)  # again, as it may have been edited while the model wrote
    holds_entries_alone = path.exists() and path.read_bytes() == file_content(entries)
    write_files({path: [file_content(entries + added)]}, None if holds_entries_alone else make_room)


def file_content(entries: list[Entry]) -> bytes:
    listed = [entry.model_dump(exclude_none=True) for entry in entries]
    return (
        _HEADING + yaml.safe_dump({"version": 1, "rewrites": listed}, sort_keys=False, allow_unicode=True)
    ).encode()
