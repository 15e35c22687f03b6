"""Choosing components by name."""

import re
from collections.abc import Collection

from nnet.components.config_line import quoted, suggestion
from nnet.errors import NnetError


def matching(pattern: str, names: Collection[str], what: str) -> list[str]:
    """Only `*` is special. A layer's name also matches its components, as `tdnn1` does `tdnn1.affine`."""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))) + r"([./].*)?")
    if matches := [name for name in names if expression.fullmatch(name)]:
        return matches
    layers = {name.partition(".")[0] for name in names}
    raise NnetError(f"{quoted(pattern)} matches no {what}{suggestion(pattern, sorted({*names, *layers}))}")
