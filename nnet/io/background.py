"""Reading ahead in a thread."""

import queue
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from typing import TypeVar

T = TypeVar("T")

_ITEMS_AHEAD = 2


def in_background(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items, and the same exception after them if there is one, produced a little ahead of their use."""
    ready: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(_ITEMS_AHEAD)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            with closing(items):
                for item in items:
                    ready.put((item,))
                    if abandoned.is_set():
                        return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    # A daemon, because it may be waiting on a pipe when the program ends.
    threading.Thread(target=produce, name="table reader", daemon=True).start()
    try:
        while (message := ready.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            yield message[0]
    finally:
        abandoned.set()
        with suppress(queue.Empty):  # Makes room for the producer's last put.
            ready.get_nowait()
