"""How the command ends: an exit status and at most one message, never a traceback for bad input."""

import errno
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

FAILED, BAD_INPUT = 1, 2


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised as Ctrl-C is, so that the same clean-up runs."""


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def explained(error: BaseException) -> tuple[int, str]:
    """The exit status and message for an interruption, a failure of the disk, or bad input."""
    if isinstance(error, KeyboardInterrupt):
        number = signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
        return 128 + number, "Stopped. Run the same command to resume."
    if isinstance(error, OSError):
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return FAILED, f"Error: {error.strerror}. Free some space, and run the same command to resume."
        if error.filename:
            return FAILED, f"Error: Can't use {error.filename}: {error.strerror}. Check the path."
        return FAILED, f"Error: {error}"
    return BAD_INPUT, f"Error: {error}"
