"""Hands a chunk to an executor, with the care that the standard library's process pool needs."""

import contextlib
import signal
import sys
from concurrent.futures import Executor, Future, InvalidStateError, ProcessPoolExecutor

from npipeline._runtime.remote.messages import Chunk, Reply
from npipeline._runtime.remote.worker import run_chunk


class _Withdrawable(Future[Reply | None]):
    """Ignores an error that comes after it was cancelled.

    A broken pool fails all its futures. In Python 3.11 a cancelled one makes the pool's own thread
    die with a traceback, before it has ended the other workers.
    """

    def set_exception(self, exception: BaseException | None) -> None:
        with contextlib.suppress(InvalidStateError):
            super().set_exception(exception)


def submit(executor: Executor, chunk: Chunk) -> Future[Reply | None]:
    if not isinstance(executor, ProcessPoolExecutor):
        return executor.submit(run_chunk, chunk)
    future = _submit_deaf_to_ctrl_c(executor, chunk)
    if type(future) is Future:
        future.__class__ = _Withdrawable
    return future


def _submit_deaf_to_ctrl_c(pool: ProcessPoolExecutor, chunk: Chunk) -> Future[Reply | None]:
    """A terminal sends Ctrl-C to the workers too, but only the driver may act on it.

    A process pool starts its workers in `submit`, and they inherit the signal mask.
    """
    if sys.platform == "win32":
        return pool.submit(run_chunk, chunk)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return pool.submit(run_chunk, chunk)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
