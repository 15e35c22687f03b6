"""Exports under onnxruntime, beside our own programs."""

import numpy as np
import onnx

from nnet.backends.reference import ReferenceBackend
from nnet.export.framing import Embedding, Frames
from nnet.export.model import build_model
from nnet.export.runtime import open_session
from nnet.inference.forward import ForwardPass, InferenceOptions, Utterance
from nnet.inference.utterances import compute_utterances
from nnet.inference.xvectors import XvectorExtractor, XvectorOptions

TOLERANCE = 1e-4


def session_of(framing):
    model = build_model(framing).model
    onnx.checker.check_model(model, full_check=True)
    return open_session(model.SerializeToString())


def largest_error(session, compute, lengths):
    """Relative to the largest output, or to 1. The batch size changes from one length to the next."""
    random, errors = np.random.default_rng(0), []
    for number, frames in enumerate(lengths):
        dims = {"batch": 1 + number % 3, "time": frames}
        shapes = {port.name: [dims.get(dim, dim) for dim in port.shape] for port in session.get_inputs()}
        inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        utterances = [Utterance("key", *own) for own in zip(*inputs.values(), strict=True)]
        expected = np.stack([output for _, output in compute(utterances)])
        (actual,) = session.run(["output"], inputs)
        assert actual.shape == expected.shape
        errors.append(np.abs(actual - expected).max() / np.abs(expected).max(initial=1))
    return np.max(errors)


def frames_error(network, lengths, backend=None, **options):
    session = session_of(Frames(network, InferenceOptions(**options), None))
    forward = ForwardPass(network, InferenceOptions(frames_per_chunk=max(lengths), **options))
    return largest_error(session, lambda own: compute_utterances(forward, backend or ReferenceBackend(), own), lengths)


def embedding_error(network, lengths, min_chunk_size, backend=None):
    session = session_of(Embedding(network, min_chunk_size))
    extractor = XvectorExtractor(network, XvectorOptions(min_chunk_size=min_chunk_size))
    return largest_error(session, lambda own: extractor.compute(backend or ReferenceBackend(), own), lengths)
