"""What goes to stderr: log lines in Kaldi's shape, and progress bars."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_LEVEL_NAMES = {logging.DEBUG: "VLOG[1]", logging.INFO: "LOG", logging.WARNING: "WARNING"}
_CLEAR_LINE = "\r\x1b[K"
_PACKAGE_LOGGER = logging.getLogger("nnet")
# Kaldi's scripts find these lines by the C++ function and file in their prefix, and all others by their words alone.
# Program: (how the message starts, the function and file).
_PARSED_PLACES = {
    "nnet3-compute-prob": ("Overall ", "PrintTotalStats():nnet-diagnostics.cc"),
    "nnet3-chain-compute-prob": ("Overall ", "PrintTotalStats():nnet-chain-diagnostics.cc"),
}


class _KaldiHandler(logging.Handler):
    def __init__(self, program: str) -> None:
        super().__init__()
        self._program = program

    def emit(self, record: logging.LogRecord) -> None:
        level = _LEVEL_NAMES.get(record.levelno, "ERROR")
        message = record.getMessage()
        start, source = _PARSED_PLACES.get(self._program, ("", ""))
        if not (source and message.startswith(start)):
            source = f"{record.funcName}():{record.filename}"
        place = f"{self._program}:{source}:{record.lineno}"
        if record.levelno >= logging.ERROR:
            message = " ".join(message.splitlines())
        over_bar = _CLEAR_LINE if "tqdm" in sys.modules and sys.stderr.isatty() else ""
        # One write, so that lines from the programs of a pipeline do not mix.
        sys.stderr.write(f"{over_bar}{level} ({place}) {message}\n")
        sys.stderr.flush()


@contextmanager
def kaldi_logging(program: str) -> Iterator[None]:
    """Send the package's log records to stderr."""
    handler, level = _KaldiHandler(program), _PACKAGE_LOGGER.level
    _PACKAGE_LOGGER.addHandler(handler)
    set_verbosity(0)
    try:
        yield
    finally:
        _PACKAGE_LOGGER.removeHandler(handler)
        _PACKAGE_LOGGER.setLevel(level)


def set_verbosity(verbose: int) -> None:
    _PACKAGE_LOGGER.setLevel(logging.DEBUG if verbose > 0 else logging.INFO if verbose == 0 else logging.WARNING)


def progress(items: Iterable[T], unit: str = "item", total: int | None = None) -> Iterable[T]:
    """The same items, counted by a progress bar if stderr is a terminal and the work lasts."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    bar: Iterable[T] = tqdm(items, unit=f" {unit}", total=total, leave=False, delay=1.0, dynamic_ncols=True)
    return bar
