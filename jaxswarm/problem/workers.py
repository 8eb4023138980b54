"""Worker processes, and the precision that the user's functions run in there."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax

from jaxswarm.problem.conversions import x64_switched

MAX_WORKERS = 1024
Submit = Callable[..., Future[Any]]


@contextlib.contextmanager
def open_workers(workers: Any, x64: bool) -> Iterator[Submit | None]:
    """What submits a call to the workers, or None to call in this process."""
    if workers is None or workers == 1:
        yield None
    elif hasattr(workers, "submit"):
        with _lent(workers, x64) as submit:
            yield submit
    elif isinstance(workers, numbers.Integral) and (
        workers == -1 or 1 < int(workers) <= MAX_WORKERS
    ):
        with _own(core_count() if workers == -1 else int(workers), x64) as submit:
            yield submit
    else:
        raise ValueError(
            f"workers must be a process count from 1 to {MAX_WORKERS}, -1 for every core, or a "
            f"concurrent.futures.Executor; got {workers!r}"
        )


@functools.cache
def core_count() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    import loky

    return int(loky.cpu_count())


def call_with_x64(x64: bool, function: Callable[..., Any], *inputs: Any) -> Any:
    with x64_switched(x64):
        # A JAX array would be rounded as it is unpickled on a thread without the setting.
        return jax.device_get(function(*inputs))


@contextlib.contextmanager
def _lent(executor: Any, x64: bool) -> Iterator[Submit]:
    """The user's executor stays open, but keeps none of our calls waiting."""
    waiting: set[Any] = set()

    def submit(*call: Any) -> Any:
        future = executor.submit(call_with_x64, x64, *call)
        waiting.add(future)
        future.add_done_callback(waiting.discard)
        return future

    try:
        yield submit
    finally:
        for future in waiting.copy():
            future.cancel()


@contextlib.contextmanager
def _own(count: int, x64: bool) -> Iterator[Submit]:
    # loky starts fresh interpreters, as forking beside JAX's threads can deadlock, and it can
    # send them lambdas. It sends these local functions by value, so a worker imports no JAX.
    import loky

    def end_with(parent: int) -> None:
        import os
        import threading
        import time

        def watch() -> None:
            while os.getppid() == parent:
                time.sleep(0.2)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def call(function: Callable[..., Any], *inputs: Any) -> Any:
        import sys

        output = function(*inputs)
        return sys.modules["jax"].device_get(output) if "jax" in sys.modules else output

    settings = {"JAX_ENABLE_X64": str(int(x64))}
    pool = loky.ProcessPoolExecutor(
        count, initializer=end_with, initargs=(os.getpid(),), env=settings
    )
    try:
        yield functools.partial(pool.submit, call)
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()
