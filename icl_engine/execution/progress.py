"""Progress bars on stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"


class Progress:
    """Shows one bar for each stage of a run."""

    def __init__(self, shown: bool) -> None:
        self.shown, self.name = shown, ""
        self.bar: tqdm | None = None

    def stage(self, name: str, work_left: int) -> None:
        if self.bar is not None and name == self.name:
            self.bar.total = self.bar.n + work_left
            return
        self.finish()
        if self.shown and work_left:
            self.name, self.bar = name, tqdm(desc=name, total=work_left, bar_format=_FORMAT, smoothing=0)

    def advance(self, work: int) -> None:
        if self.bar is not None:
            self.bar.total = max(self.bar.total, self.bar.n + work)
            self.bar.update(work)

    def finish(self, complete: bool = True) -> None:
        if self.bar is not None:
            if complete:  # a stage may end sooner than estimated
                self.bar.total = self.bar.n
            self.bar.close()
            self.bar = None


@contextmanager
def bars(shown: bool) -> Iterator[Progress]:
    progress = Progress(shown)
    try:
        yield progress
    except BaseException:
        progress.finish(complete=False)
        raise
    progress.finish()
