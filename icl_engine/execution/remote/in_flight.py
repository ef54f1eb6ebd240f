"""Keeping several requests in flight at once."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

Result = TypeVar("Result")
GRACE_SECONDS = 2  # after Ctrl-C, replies that are paid for get this long to arrive


def as_they_arrive(
    ask: Callable[[int], Result], count: int, concurrency: int
) -> Iterator[tuple[int, Result]]:
    """Call `ask` with each index below `count`, and yield the indices and results as they arrive.

    After a failure or Ctrl-C nothing more is asked, and the results in flight come before the exception.
    """
    in_flight: dict[Future[Result], int] = {}
    sent, deadline = 0, None
    failure: BaseException | None = None
    while in_flight or (sent < count and not failure):
        try:
            # Replies that have arrived go first, since one may be a failure.
            if not failure and not any(future.done() for future in in_flight):
                while sent < count and len(in_flight) < concurrency:
                    in_flight[_started(ask, sent)] = sent
                    sent += 1
            patience = None if deadline is None else deadline - time.monotonic()
            if not (done := wait(in_flight, patience, FIRST_COMPLETED).done):
                break
            for future in done:
                index = in_flight.pop(future)
                if error := future.exception():
                    failure = failure or error
                else:
                    yield index, future.result()
        except KeyboardInterrupt as interrupt:
            if deadline is not None:
                raise
            failure, deadline = interrupt, time.monotonic() + GRACE_SECONDS
    if failure:
        raise failure


def _started(ask: Callable[[int], Result], index: int) -> Future[Result]:
    """Start `ask` in a daemon thread. Python would wait at exit for an executor's, however long a server hangs."""
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(ask(index))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
