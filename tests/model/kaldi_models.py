"""Models and egs for comparisons with Kaldi. `kaldi` is the fixture of that name, or anything that acts like it."""

import re
from pathlib import Path

import numpy as np

from nnet.components.base import Component
from nnet.model.config import build_network
from nnet.model.files import read_model, write_network
from nnet.model.info import info_lines
from tests.random_networks import example_lines

FIXTURES = Path(__file__).parent.parent / "fixtures" / "models"
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


def picks_frames(component):
    return type(component).input_indexes is not Component.input_indexes


def example_config(examples, input_dim=24, recurrent=False):
    """The output is these components, `tested0` and so on, side by side. Each reads an affine layer of its own.

    If `recurrent`, that layer also reads an earlier output of the component.
    A narrow input makes smaller files, but its rows span too few directions for natural gradient to be repeatable.
    """
    lines, parts = [f"input-node name=input dim={input_dim}"], []
    for index, options in enumerate(examples):
        component, before, tested = single_component(options), f"before{index}", f"tested{index}"
        dim, initial, source, part = max(component.input_dim, 1), "", before, tested
        fed, fed_dim = "input", input_dim
        if recurrent:
            fed, fed_dim = f"Append(input, IfDefined(Offset({tested}, -2)))", input_dim + component.output_dim
            initial = " param-stddev=0.1 bias-stddev=0.5"
        if picks_frames(component):
            # A type that picks its own frames may read a count and sums, have a period in t, or spread over x.
            dim, initial = dim - 1, " param-stddev=0.05 bias-stddev=0.1"
            source = f"Append(Const(8, 1), Sum(ReplaceIndex({before}, x, 0), Const(2, {dim})))"
            part = f"Round({tested}, 6), Round(ReplaceIndex({tested}, x, 1), 6)"
        if type(component).__name__ == "EmbeddingComponent":
            source = f"Sum(Scale(0, {before}), Const(1, {dim}))"  # it takes symbol numbers
        if columns := getattr(component, "memory_columns", 0):
            source += f" memory=memory{index}"
            lines += [
                f"component name=memory{index} type=AffineComponent input-dim={input_dim} output-dim={columns}",
                f"component-node name=memory{index} component=memory{index} input=input",
            ]
        lines += [
            f"component name={before} type=AffineComponent input-dim={fed_dim} output-dim={dim}{initial}",
            f"component name={tested} {options}",
            f"component-node name={before} component={before} input={fed}",
            f"component-node name={tested} component={tested} input={source}",
        ]
        parts.append(part)
    return "\n".join(
        [*lines, f"output-node name=output input=Append({', '.join(parts)}, input) objective=quadratic", ""]
    )


def every_example_config():
    return example_config(example_lines(), input_dim=3)


def single_component(options):
    lines = ["input-node name=input dim=1", "output-node name=output input=input", f"component name=c {options}"]
    return build_network(lines).components["c"]


def text_eg(key, inputs_and_outputs):
    """One eg in text form, from {name: (list of (n, t, x), matrix)}."""
    text = f"{key} <Nnet3Eg> <NumIo> {len(inputs_and_outputs)} "
    for name, (indexes, values) in inputs_and_outputs.items():
        text += f"<NnetIo> {name} <I1V> {len(indexes)} " + "".join(f"<I1> {n} {t} {x} " for n, t, x in indexes)
        text += " [\n" + "\n".join(" ".join(f"{value:.4f}" for value in row) for row in values) + " ]\n</NnetIo> "
    return text + "</Nnet3Eg> \n"


def train_in_kaldi(kaldi, model, trained, steps=4, context=60):
    """A few steps of nnet3-train on random data, which fill the stored statistics."""
    network = read_model(str(model)).network
    random = np.random.default_rng(0)
    frames = dict.fromkeys(network.output_names, range(7)) | {"input": range(-context, 7 + context), "ivector": [0]}
    egs = ""
    for step in range(steps):
        egs += text_eg(
            step,
            {
                name: ([(0, t, 0) for t in frames[name]], random.random((len(frames[name]), network.dim(name))))
                for name in network.input_names + network.output_names
            },
        )
    kaldi("nnet3-train", "--use-gpu=no", model, "ark:-", trained, stdin=egs)


def our_copy(source, target, binary):
    write_network(read_model(str(source)).network, str(target), binary)
    return target.read_bytes()


def assert_same_info(model, expected, singular_values=False):
    """The same text, except that a printed statistic may be off by one in its last digit.

    Sums are in single precision, in an order that depends on the BLAS.
    """
    expected = expected.replace("stddev=-nan", "stddev=0")  # the root of a variance rounded below zero
    lines = info_lines(read_model(str(model)).network, singular_values)
    assert len(lines) == len(expected.splitlines())
    for ours, theirs in zip(lines, expected.splitlines(), strict=True):
        our_pieces, their_pieces = _NUMBER.split(ours), _NUMBER.split(theirs)
        assert our_pieces[::2] == their_pieces[::2], (ours, theirs)
        for index in range(1, len(our_pieces), 2):
            if our_pieces[index] != their_pieces[index]:
                label = "".join(our_pieces[:index]).rsplit(", ", 1)[-1]
                assert re.search("mean|stddev|rms|percentiles|norms|avg", label), (ours, theirs)
                mantissa, _, exponent = their_pieces[index].partition("e")
                unit = 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))
                assert abs(float(our_pieces[index]) - float(their_pieces[index])) <= 1.01 * unit, (ours, theirs)
