"""Waits for native operations, in asyncio or by blocking.

Each method that can wait is written once, as a coroutine that awaits only `finish` or
`finish_within`. `blocking` makes its other form, during which those block and so never suspend the
coroutine.
"""

import asyncio
import functools
import itertools
import multiprocessing.util
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from ._native import Notifier, Operation

T = TypeVar("T")
P = ParamSpec("P")


class _ThreadState(threading.local):
    is_blocking = False


_thread = _ThreadState()
_tickets = itertools.count()


class _LoopWaiters:
    """The operations that wait in one event loop. They share one descriptor."""

    def __init__(self) -> None:
        self.notifier = Notifier()
        self.wakeups: dict[int, asyncio.Future[None]] = {}

    def wake(self) -> None:
        for ticket in self.notifier.take_tickets():
            wakeup = self.wakeups.get(ticket)
            if wakeup is not None and not wakeup.done():
                wakeup.set_result(None)


_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWaiters]
_waiters = weakref.WeakKeyDictionary()


async def _finish_in_loop(operation: Operation[T]) -> T:
    loop = asyncio.get_running_loop()
    waiters = _waiters.get(loop)
    if waiters is None:
        waiters = _waiters[loop] = _LoopWaiters()
        loop.add_reader(waiters.notifier.fileno(), waiters.wake)
    ticket = next(_tickets)
    try:
        while (result := operation.poll(waiters.notifier, ticket)) is None:
            waiters.wakeups[ticket] = loop.create_future()
            await waiters.wakeups[ticket]
        return result[0]
    finally:
        waiters.wakeups.pop(ticket, None)


async def finish_within(operation: Operation[T], timeout: float | None) -> tuple[T] | None:
    """Returns a tuple of the operation's result, or None after the timeout."""
    if _thread.is_blocking:
        return operation.wait(timeout)
    try:
        if timeout is None:
            return (await _finish_in_loop(operation),)
        async with asyncio.timeout(timeout):
            return (await _finish_in_loop(operation),)
    except TimeoutError:
        return None
    finally:
        operation.cancel()


async def finish(operation: Operation[T]) -> T:
    result = await finish_within(operation, None)
    assert result is not None
    return result[0]


def blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Makes the blocking form of a method whose name ends in `_async`."""

    @functools.wraps(method)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        was_blocking = _thread.is_blocking
        try:
            _thread.is_blocking = True
            method(*args, **kwargs).send(None)
        except StopIteration as finished:
            result: T = finished.value
            return result
        finally:
            _thread.is_blocking = was_blocking
        raise AssertionError("the method has awaited something other than `finish`")

    run.__name__ = run.__name__.removesuffix("_async")
    run.__qualname__ = run.__qualname__.removesuffix("_async")
    return run


def close_on_finalize(owner: object, close: Callable[[], Operation[None]]) -> None:
    """Closes a handle when its owner is collected, or the program exits. So nothing stays unsent."""

    def finalize() -> None:
        # Before Python 3.13, a child of `multiprocessing` waits for its threads only after this.
        is_main = threading.current_thread() is threading.main_thread()
        if sys.version_info < (3, 13) and is_main and multiprocessing.util.is_exiting():
            threading._shutdown()  # type: ignore[attr-defined]
        close().wait(None)

    # Unlike `weakref.finalize`, this also runs when a child of `multiprocessing` exits. It runs only
    # in the process that has opened the handle.
    multiprocessing.util.Finalize(owner, finalize, exitpriority=0)
