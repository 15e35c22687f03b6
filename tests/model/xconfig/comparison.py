"""Whether two configs give the same network. It reads them as Kaldi does, without our config parser."""

import hashlib
import re
from itertools import zip_longest
from pathlib import Path

from nnet.model.descriptors import parse_descriptor

FIXTURES = Path(__file__).parent / "fixtures"
NUMBER = r"[-+]?[0-9.]+(e[-+]?[0-9]+)?"
# Options that mean the same as their absence, in every component that has them.
NEUTRAL = {
    "l2-regularize": "0",
    "learning-rate-factor": "1",
    "target-rms": "1",
    "height-subsample-out": "1",
    "add-log-stddev": "false",
    "use-dropout": "false",
    "objective": "linear",
}


def canonical_value(name, text):
    """Numbers are compared by value, since Kaldi's script writes some integers as 4.0."""
    if name == "input":
        return str(parse_descriptor(re.sub(r"(, \d+)\.0\)", r"\1)", text)))
    if re.fullmatch(rf"{NUMBER}(,{NUMBER})*", text):
        return ",".join(f"{float(number):.8g}" for number in text.split(","))
    return text.lower() if text in ("True", "False") else text


def canonical(lines):
    """The components in order, then the nodes in order, each with its effective options."""
    components, nodes = [], []
    for line in lines:
        keyword, *words = re.split(r"\s+([\w-]+)=", line.partition("#")[0].strip())
        options = {}
        for name, text in zip(words[::2], words[1::2], strict=True):
            options.setdefault(name, canonical_value(name, text))  # the first of two values holds
        if keyword:
            head = [keyword, options.pop("name")]
            rest = [f"{name}={value}" for name, value in sorted(options.items()) if NEUTRAL.get(name) != value]
            (components if keyword == "component" else nodes).append(" ".join(head + rest))
    return components + nodes


def first_difference(ours, kaldis):
    for our_line, kaldi_line in zip_longest(canonical(ours), canonical(kaldis)):
        if our_line != kaldi_line:
            return f"ours has `{our_line}` where Kaldi's has `{kaldi_line}`"
    return None


def digest(lines):
    return hashlib.sha256("\n".join(canonical(lines)).encode()).hexdigest()[:10]
