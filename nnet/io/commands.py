"""Shell commands at the far end of a `cmd |` or `| cmd` filename."""

import fcntl
import os
import signal
import subprocess
from contextlib import suppress
from glob import glob
from shutil import which

from nnet.errors import NnetError

_PIPE_BYTES = 1 << 20  # Linux's limit for ordinary users; its default of 64 KiB holds a fraction of a minibatch.
_SUCCESS = (0, -signal.SIGPIPE, 128 + signal.SIGPIPE)  # A writer whose reader has had enough has not failed.

_running: set["Command"] = set()


class Command:
    """A running shell command. The caller owns `descriptor`, our end of its stdout or stdin."""

    def __init__(self, text: str, *, feeds_us: bool) -> None:
        self.text = text.strip()
        # Without pipefail, a failure before the last stage looks like a short but complete input.
        bash = which("bash")
        shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
        read_end, write_end = os.pipe()
        self.descriptor, theirs = (read_end, write_end) if feeds_us else (write_end, read_end)
        with suppress(AttributeError, OSError):
            fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        try:
            self._process = subprocess.Popen(
                [*shell, "-c", "--", self.text],
                stdin=None if feeds_us else theirs,
                stdout=theirs if feeds_us else None,
                env=os.environ,  # Leaves out what os.putenv set for this process alone.
            )
        except BaseException:
            os.close(self.descriptor)
            raise
        finally:
            os.close(theirs)
        _running.add(self)

    def failure(self, patience: float | None = None) -> str | None:
        """Wait for the end, for at most `patience` seconds, and say how the command failed if it did."""
        try:
            status = self._process.wait(patience)
        except subprocess.TimeoutExpired:
            return None
        _running.discard(self)
        if status in _SUCCESS:
            return None
        ending = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
        return f"command '{self.text}' {ending}"

    def check(self) -> None:
        if failure := self.failure():
            raise NnetError(failure)

    def stop(self) -> None:
        """End the command, and everything it started, if it is still running."""
        if self._process.poll() is None:
            for process_id in _family(self._process.pid):
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(process_id, signal.SIGTERM)
            self.failure(patience=1.0)
        _running.discard(self)


def stop_commands() -> None:
    """End every command still running, such as one behind a table that was not read to its end."""
    for command in list(_running):
        command.stop()


def _family(process_id: int) -> list[int]:
    """A process and its descendants. Commands share our process group, so that job control reaches them."""
    family = [process_id]
    for path in glob(f"/proc/{process_id}/task/*/children"):
        with suppress(OSError), open(path) as children:
            for child in children.read().split():
                family += _family(int(child))
    return family
