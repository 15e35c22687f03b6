"""What a program that ran in this process wrote and logged."""

import re

import numpy as np

from nnet.cli.main import run
from tests.random_data import succeed

_NUMBER = re.compile(r"(-?(?:\d+(?:\.\d+)?(?:e[-+]\d+)?|\bnan\b|\binf\b))")


def written(folder, *arguments, name="out"):
    """The bytes of the file that is the program's last argument."""
    succeed(*arguments, folder / name)
    return (folder / name).read_bytes()


def the_error(capfd, *arguments):
    capfd.readouterr()
    assert run([str(argument) for argument in arguments]) == 1
    (error,) = [line for line in capfd.readouterr().err.splitlines() if line.startswith("ERROR")]
    return error


def messages(log, pattern):
    """The log's messages that start with the pattern, without their prefixes."""
    return re.findall(rf"^\S+ \(\S+\) ((?:{pattern}).*)$", log if isinstance(log, str) else log.decode(), re.MULTILINE)


def assert_same_words(ours, theirs, rtol=1e-4, atol=1e-6):
    """The same text, with nearly the same numbers."""
    our_pieces, their_pieces = (
        _NUMBER.split(text if isinstance(text, str) else text.decode()) for text in (ours, theirs)
    )
    assert our_pieces[::2] == their_pieces[::2]
    assert len(our_pieces) > 1
    np.testing.assert_allclose(np.array(our_pieces[1::2], float), np.array(their_pieces[1::2], float), rtol, atol)
