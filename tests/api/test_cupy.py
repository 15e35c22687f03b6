"""CuPy in, CuPy out: on the stand-in, and on a card."""

import numpy as np
import pytest

import nnet
from tests.api.test_model import BIAS, FEATURES, XCONFIG
from tests.backends.cuda.device.test_gpu import cupy, gpu, machine  # noqa: F401
from tests.every_backend import make_backend
from tests.random_data import relative_error


def check(upload):
    model = nnet.Model.from_xconfig(XCONFIG, use_gpu="no")
    model.parameters[BIAS] = upload(np.arange(3, dtype=np.float32))
    assert model.parameters[BIAS].tolist() == [0, 1, 2]
    features, stream = upload(FEATURES), model.stream()
    whole, expected = model(features), model(FEATURES)
    pieces = [stream.accept(features[:1]), stream.accept(features[1:]), stream.finish()]
    assert all(isinstance(own, cupy.ndarray) and own.device.id == features.device.id for own in [whole, *pieces])
    assert pieces[0].shape == (0, 3)
    assert relative_error(whole.get(), expected) < 1e-5
    assert relative_error(np.concatenate([own.get() for own in pieces[1:]]), expected) < 1e-5
    with pytest.raises(nnet.NnetError, match="must be float32"):
        model(upload(FEATURES.astype(np.float64)))


def test_on_the_stand_in(machine):  # noqa: F811
    def upload(values):
        with (card := gpu.gpu(1)).active():
            card.upload(array := card.allocate(values.size, values.dtype), values.ravel())
        return array.reshape(values.shape)

    check(upload)
    assert any(entry[0] == "launch" for entry in machine.log)


@pytest.mark.gpu
def test_on_a_card():
    make_backend("cuda")
    check(cupy.asarray)
