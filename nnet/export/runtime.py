"""What is done with onnxruntime: trying a model out, and quantising it."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto

from nnet.backends.selection import select_backend
from nnet.errors import NnetError, located
from nnet.export.framing import Framing
from nnet.export.model import Built
from nnet.inference.forward import Utterance
from nnet.tensor.operations import Array

# Of the largest output, or of 1. The usual error is far less, but a deviation over a few frames is mostly rounding.
_TOLERANCE = 2e-3
_BATCH = 2
_ONLY_FATAL = 4


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions have no base of their own.
        raise NnetError(f"onnxruntime fails: {' '.join(str(error).split())}") from None


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _ONLY_FATAL
    with _reported():
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def check_model(built: Built, framing: Framing) -> float:
    """Refuses a model that differs from our own programs on noise. Returns the error, as a share of the output."""
    (model, shortest, takes_numbers), random = built, np.random.default_rng(0)
    session, backend, errors = open_session(model.SerializeToString()), select_backend("no", 1), []
    # One length is padded to the shortest. The other lies between those that were traced.
    for frames in (framing.fewest_frames, (shortest + 3 * framing.period) * framing.subsampling + 1):
        shapes = {"input": (_BATCH, frames), "ivector": (_BATCH,)}
        inputs: dict[str, Array] = {}
        for name in (port.name for port in model.graph.input):
            noise = random.standard_normal((*shapes[name], framing.network.dim(name)), np.float32)
            inputs[name] = np.floor(noise).clip(-1, 0) if takes_numbers else noise  # every table takes -1 and 0
        with located(f"cannot export node 'output' for an input of {frames} frames"):
            utterances = [Utterance("trial", *own) for own in zip(*inputs.values(), strict=True)]
            expected = np.stack([output for _, output in framing.expected(backend, utterances)])
            with _reported():
                (actual,) = session.run(None, inputs)
            errors.append(_difference(actual, expected))
            if not errors[-1] <= _TOLERANCE:
                raise NnetError(f"onnxruntime differs from {framing.metadata['equals']} by {errors[-1]:.2g}")
    return max(errors)


def _difference(actual: Array, expected: Array) -> float:
    if not np.isfinite(expected).all():
        raise NnetError("the network's output is not finite")
    if actual.shape != expected.shape:
        return np.inf
    return float(np.abs(actual - expected).max() / np.abs(expected).max(initial=1))


def quantize(model: ModelProto) -> bytes:
    """The weights of a MatMul become integers with a scale for each column. Its input is scaled at run time."""
    from onnxruntime.quantization import quantize_dynamic

    model.metadata_props.add(key="quantization", value="dynamic int8")
    # The quantiser gives advice through the root logger, which would otherwise be set up to print it.
    logging.root.addHandler(silence := logging.NullHandler())
    try:
        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(
                model,
                path := Path(folder) / "model.onnx",
                ["MatMul"],
                nodes_to_exclude=_first_products(model),
                per_channel=True,
                reduce_range=True,  # With 7 bits, sums of pairs cannot saturate on processors that lack VNNI.
                extra_options={"EnableSubgraph": True},
            )
            return path.read_bytes()
    finally:
        logging.root.removeHandler(silence)


def _first_products(model: ModelProto) -> list[str]:
    """Those that read features, whose columns differ too much in size to share one scale."""
    features, names = {port.name for port in model.graph.input}, []
    for node in model.graph.node:
        if node.op_type == "MatMul" and not features.isdisjoint(node.input):
            names.append(node.name)
        elif node.op_type not in ("Conv", "Scan", "Shape") and not features.isdisjoint(node.input):
            features.update(node.output)
    return names
