"""The arguments of `rerun`. Each supplies something that a record lacks, or replaces what it holds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from icl_engine.errors import ArgumentError
from icl_engine.files import PathLike

if TYPE_CHECKING:
    from icl_engine.methods.options import Scores
    from icl_engine.tasks.readers.frames import Frame
    from icl_engine.tasks.task import Task


class LackingError(ArgumentError):
    """A record lacks something, or names what is not on this machine. The message says which flag supplies it."""


@dataclass(frozen=True)
class RerunCall:
    run: PathLike
    out: PathLike | None = None
    _: KW_ONLY
    dry_run: bool = False
    progress: bool = False
    ray: str | None = None

    task: "Task | Frame | PathLike | list[str] | None" = None
    data_dir: PathLike | None = None
    input: str | Sequence[str] | None = None
    answer: str | None = None
    instruction: str | None = None
    encoding: str | None = None
    seed: int | None = None
    sheet: str | None = None
    test_file: "Frame | PathLike | None" = None
    test_sheet: str | None = None
    kind: str | None = None
    delimiter: str | None = None
    earlier: PathLike | None = None

    model: PathLike | list[str] | None = None
    revision: str | list[str] | None = None
    encoder: str | None = None
    device: str | None = None
    dtype: str | None = None
    backend: str | None = None

    api_base: str | list[str] | None = None
    api_key_env: str | list[str] | None = None
    extra_body: Mapping[str, Any] | str | list[str] | None = None
    concurrency: int | None = None

    rewrites: PathLike | None = None
    method: "Scores | Callable[..., Scores] | None" = None
    demos: Callable[..., Any] | list[Callable[..., Any]] | None = None


def by_name(
    flag: str, given: Any, names: Collection[str], what: str, are_alike: bool = False
) -> dict[str, Any]:
    """Give each of a study's tasks or models the value that is meant for it, which is written NAME=VALUE.

    A bare value serves where there is one name, or where the named things `are_alike`. `what` is the word for them.
    """
    found: dict[str, Any] = {}
    for value in [] if given is None else given if isinstance(given, list) else [given]:
        named = [name for name in names if isinstance(value, str) and value.startswith(f"{name}=")]
        if not names:
            raise ArgumentError(f"the run has no {what}, so it takes no {flag}")
        if name := max(named, key=len, default=None):
            found[name] = value.removeprefix(f"{name}=")
        elif len(names) == 1 or are_alike:
            found = dict.fromkeys(names, value) | found
        else:  # the value is not quoted, since it may hold a credential
            raise ArgumentError(
                f"write {flag} NAME=VALUE, to say which {what} it is for: {', '.join(map(repr, names))}"
            )
    return found
