"""Revisions of a model on the Hub: which models take one, how it is shown, and which one is opened again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from icl_engine.errors import ArgumentError
from icl_engine.files import PathLike

NO_REMOTE_REVISION = "a remote model has no revision to choose: its server decides which weights answer"


class Recorded(Protocol):
    """A run's results or a mask, which name the model that they were made with."""

    @property
    def model(self) -> str | None: ...

    @property
    def commit(self) -> str | None: ...


@dataclass(frozen=True)
class Origin:
    """Where a model came from, so that it can be opened again from any working directory."""

    name: str  # as it was given
    folder: str | None = None  # the absolute path, if the name was that of a folder
    commit: str | None = None  # if the name was a Hub id

    @property
    def location(self) -> str:
        """The folder if it is still there, or else the name."""
        return self.folder if self.folder and Path(self.folder).is_dir() else self.name


def check_revision(source: PathLike, revision: str | None) -> None:
    """Refuse a revision that is no name, or that is given with a folder."""
    if revision is None:
        return
    if not isinstance(revision, str) or not revision.strip():
        raise ArgumentError(f"revision must be the name of a branch, a tag or a commit, not {revision!r}")
    if Path(source).expanduser().is_dir():
        raise ArgumentError(f"{source} is a folder, and only a model on the Hub has a revision ({revision})")


def model_label(name: str, revision: str | None) -> str:
    """Return a model's name as tables and messages show it, such as `EleutherAI/pythia-160m@step3000`."""
    return f"{name}@{revision}" if revision else name


def revision_to_reopen(source: PathLike, revision: str | None, recorded: Recorded) -> str | None:
    """Return `revision` if one is given, or else the recorded commit if `source` is the recorded Hub id.

    The commit is taken, and not the branch that led to it, because a branch can move.
    """
    is_recorded = str(source) == recorded.model and not Path(source).expanduser().is_dir()
    return recorded.commit if revision is None and is_recorded else revision
