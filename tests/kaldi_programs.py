"""Kaldi's programs, for the scripts that make fixtures. Tests use the `kaldi` fixture, which can skip."""

import os
import subprocess
from pathlib import Path

KALDI_BIN = Path(os.environ.get("KALDI_BIN", Path(__file__).resolve().parent.parent / ".kaldi" / "bin"))


def kaldi(program, *arguments, stdin=""):
    command = [KALDI_BIN / program, *map(str, arguments)]
    return subprocess.run(command, input=stdin.encode(), stdout=subprocess.PIPE, check=True).stdout
