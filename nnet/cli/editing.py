"""The options that nnet-copy and nnet-am-copy share."""

from collections.abc import Callable
from typing import Any, TypeVar

from nnet.cli.program import option
from nnet.errors import located
from nnet.io.files import input_name, read_lines
from nnet.model.edits import apply_edits
from nnet.model.network import Network

F = TypeVar("F", bound=Callable[..., Any])

_LARGEST = 3e38  # in single precision
_OPTIONS = {
    "nnet-config": option("nnet-config", "", "Config file that adds or replaces nodes and components."),
    "learning-rate": option(
        "learning-rate", -1.0, "Unless negative, every learning rate, before its own factor.", maximum=_LARGEST
    ),
    "scale": option(
        "scale", 1.0, "Factor on the parameters and the statistics' counts.", minimum=-_LARGEST, maximum=_LARGEST
    ),
    "edits-config": option("edits-config", "", "File of edit directives, one a line."),
    "edits": option("edits", "", "Edit directives, separated by semicolons."),
    "prepare-for-test": option(
        "prepare-for-test", False, "Put batch norm and dropout in test mode, and merge neighbouring affine components."
    ),
}


def editing_options(*names: str) -> Callable[[F], F]:
    """Declare these, in this order."""

    def declare(function: F) -> F:
        for name in reversed(names):
            function = _OPTIONS[name](function)
        return function

    return declare


def edit(network: Network, edits_config: str, edits: str) -> None:
    if edits_config:
        lines = read_lines(edits_config)
        with located(input_name(edits_config)):
            apply_edits(network, lines)
    with located("--edits"):
        apply_edits(network, edits.replace(";", "\n").splitlines())
