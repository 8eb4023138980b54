"""Workers that make calls elsewhere, and what happens when one hangs or dies."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jaxswarm.problem.conversions import x64_switched

MAX_WORKERS = 1024
# It waits for its input to close, as that does however this process ends. Then it kills a worker,
# which need not be able to run any Python, with all that the worker has started.
_WATCHDOG = """import os, sys
sys.stdin.read()
getattr(os, "killpg", os.kill)(int(sys.argv[1]), 9)"""


class LostCall(Exception):
    """A call passed `eval_timeout`, or its worker died."""


class Workers(NamedTuple):
    submit: Callable[..., Future[Any]]
    capacity: Callable[[], int]  # How many calls they make at once.


@contextlib.contextmanager
def open_workers(workers: Any, x64: bool, timeout: float | None = None) -> Iterator[Workers | None]:
    """None means calling in this process. Only another process can be stopped at a timeout."""
    if hasattr(workers, "submit"):
        with _lent(workers, x64, timeout) as opened:
            yield opened
    elif workers in (None, 1) and timeout is None:
        yield None
    elif workers in (None, -1) or (
        isinstance(workers, numbers.Integral) and 1 <= int(workers) <= MAX_WORKERS
    ):
        with _own(core_count() if workers == -1 else int(workers or 1), x64, timeout) as opened:
            yield opened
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


def call_with_x64(x64: bool, nonce: str, function: Callable[..., Any], *inputs: Any) -> Any:
    """The nonce keeps Dask from answering a repeated call with the first one's result."""
    with x64_switched(x64):
        # A JAX array would be rounded as it is unpickled on a thread without the setting.
        return jax.device_get(function(*inputs))


def is_lost(error: BaseException) -> bool:
    return isinstance(error, LostCall) or type(error).__name__ == "KilledWorker"  # Dask's.


def _within(future: Any, timeout: float | None) -> Any:
    """The future's result. A TimeoutError that the call itself raised stays that."""
    try:
        return future.result(timeout)
    except TimeoutError:
        if future.done():
            return future.result()
        raise LostCall(f"the call passed eval_timeout={timeout}") from None


@contextlib.contextmanager
def _lent(executor: Any, x64: bool, timeout: float | None) -> Iterator[Workers]:
    """The user's executor stays open, but keeps none of our calls waiting."""
    waiting: set[Any] = set()

    @functools.cache
    def capacity() -> int:
        client = getattr(executor, "_client", executor)
        threads = sum(client.nthreads().values()) if hasattr(client, "nthreads") else None
        return threads or getattr(executor, "_max_workers", None) or core_count()

    def submit(*call: Any) -> Any:
        future = executor.submit(call_with_x64, x64, uuid.uuid4().hex, *call)
        waiting.add(future)
        future.add_done_callback(waiting.discard)
        return future

    def timed(*call: Any) -> Any:
        future = submit(*call)
        try:
            return _within(future, timeout)
        finally:
            future.cancel()

    # No more calls are out than there are workers, so that none spends its time in a queue.
    threads = ThreadPoolExecutor(1 if timeout is None else capacity())
    try:
        yield Workers(
            submit if timeout is None else functools.partial(threads.submit, timed), capacity
        )
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for future in waiting.copy():
            future.cancel()


class _Process:
    """One worker. loky starts a fresh interpreter, as forking beside JAX's threads can deadlock."""

    def __init__(self, x64: bool) -> None:
        import loky

        # loky sends local functions by value, so a worker need not import JAX.
        def begin(parent: int) -> None:
            import os
            import threading
            import time

            def watch() -> None:  # Until the watchdog is there.
                while os.getppid() == parent:
                    time.sleep(0.2)
                os._exit(1)

            if hasattr(os, "setpgid"):
                os.setpgid(0, 0)
            threading.Thread(target=watch, daemon=True).start()

        settings = {
            "JAX_ENABLE_X64": str(int(x64)),
            # Otherwise the first worker to use JAX takes most of a GPU's memory.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            # A worker that loky restarts for its size would be unknown to the watchdog.
            "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
        }
        self.pool = loky.ProcessPoolExecutor(
            1, initializer=begin, initargs=(os.getpid(),), env=settings
        )
        self.watchdog: Any = None
        self.loaded: list[Any] = []

    def call(self, timeout: float | None, function: Callable[..., Any], *inputs: Any) -> Any:
        from loky.process_executor import TerminatedWorkerError

        def call(function: Callable[..., Any], *inputs: Any) -> Any:
            import sys

            output = function(*inputs)
            return sys.modules["jax"].device_get(output) if "jax" in sys.modules else output

        if self.watchdog is None:
            command = [
                sys.executable,
                "-S",
                "-c",
                _WATCHDOG,
                str(self.pool.submit(os.getpid).result()),
            ]
            self.watchdog = subprocess.Popen(
                command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
            )
        if timeout is not None and function not in self.loaded:  # Its imports are not its time.
            self.pool.submit(lambda *_: None, function, *inputs).result()
            self.loaded.append(function)
        try:
            return _within(self.pool.submit(call, function, *inputs), timeout)
        except TerminatedWorkerError:
            raise LostCall("the worker died") from None

    def end(self, gently: bool = False) -> None:
        self.pool.shutdown(kill_workers=not gently)
        if self.watchdog is not None:
            self.watchdog.stdin.close()
            self.watchdog.wait()


@contextlib.contextmanager
def _own(count: int, x64: bool, timeout: float | None) -> Iterator[Workers]:
    """A thread minds each process, and replaces it when a call is lost."""
    threads, lock = ThreadPoolExecutor(count), threading.Lock()
    processes: dict[int, _Process] = {}
    busy: set[int] = set()
    closed = False

    def call(*call: Any) -> Any:
        own = threading.get_ident()
        with lock:
            if closed:
                raise LostCall("the search has ended")
            process = processes[own] = processes.get(own) or _Process(x64)
            busy.add(own)
        try:
            return process.call(timeout, *call)
        except LostCall:
            with lock:
                lost = processes.pop(own, None)
            if lost is not None:
                lost.end()
            raise
        finally:
            busy.discard(own)

    try:
        yield Workers(functools.partial(threads.submit, call), lambda: count)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        with lock:
            closed, left = True, [(process, own not in busy) for own, process in processes.items()]
            processes.clear()
        with ThreadPoolExecutor(count) as enders:
            list(enders.map(lambda each: _Process.end(*each), left))
        threads.shutdown()
