"""nnet-link."""

import logging
import os
import shlex
import sys
from pathlib import Path

import nnet
from nnet.cli.kaldi_names import COMPUTING, KALDI_PREFIX, NAMESAKES
from nnet.cli.program import argument, option, program
from nnet.errors import NnetError
from nnet.io.files import open_output

logger = logging.getLogger(__name__)

# This is how later versions know the files that they may replace, so it must never change.
_HEADER = b"#!/bin/sh\n# Made by `nnet link`, which may replace or remove this file.\n"
# Its arguments are the folder that holds the package, the name to run under, and the program's own.
_START = (
    "import sys; _, home, *sys.argv = sys.argv; home in sys.path or sys.path.insert(0, home); "
    "from nnet.cli.main import main; main()"
)


@program("nnet-link ~/nnet3-links", "nnet-link --all links && echo 'export PATH=$PWD/links:$PATH' >> path.sh")
@option("all", False, "Link every program that has a namesake in Kaldi, not only those that compute.")
@argument("folder")
def command(all: bool, folder: str) -> None:
    """Put programs named nnet3-*, and cuda-compiled, in a folder, so that Kaldi's scripts run on these programs.

    The folder must come first on PATH, so add it in the last line of the recipe's path.sh. Files from an earlier
    run are replaced or removed, and no other file is touched.
    """
    if not folder:
        raise NnetError("the folder's name is empty")
    place = Path(folder).absolute()
    if os.pathsep in str(place):
        raise NnetError(f"{place} cannot be on PATH, since its name holds '{os.pathsep}'")
    commands = {KALDI_PREFIX + name: _launcher(KALDI_PREFIX + name) for name in (NAMESAKES if all else COMPUTING)}
    # Recipes stop unless this succeeds. Whether there is a GPU is for each job to find out, on its own machine.
    commands["cuda-compiled"] = "exit 0"
    _install(place, commands)
    logger.info(
        "Linked %d programs. End the recipe's path.sh with: export PATH=%s:$PATH",
        len(commands),
        shlex.quote(str(place)),
    )


def _launcher(name: str) -> str:
    """Names this Python and package, since path.sh often puts another Python first. -P hides the recipe's files."""
    home = Path(nnet.__file__).absolute().parent.parent
    return f'exec {shlex.join([sys.executable, "-P", "-c", _START, str(home), name])} "$@"'


def _install(folder: Path, commands: dict[str, str]) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise NnetError(f"{folder} is not a folder")
    for name in commands:
        if os.path.lexists(folder / name) and not _is_ours(folder / name):
            raise NnetError(f"{folder / name} was not made by nnet link; remove it, or name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name, line in commands.items():
        path = folder / name
        with open_output(str(path)) as stream:
            stream.write(_HEADER + os.fsencode(line) + b"\n")
        mode = path.stat().st_mode
        path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
    for name in NAMESAKES:
        path = folder / (KALDI_PREFIX + name)
        if path.name not in commands and _is_ours(path):
            path.unlink()


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(_HEADER)) == _HEADER
