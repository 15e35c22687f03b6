"""What the compiler makes of a CNN + TDNN-F network: the properties that its speed and memory rest on."""

from collections import Counter

import numpy as np

from nnet.compiler.memory import plan_memory
from nnet.inference.forward import ChunkShape, ForwardPass, InferenceOptions
from nnet.tensor.program import Buffer, Kernel, Operand, Product, Result, Step
from tests.random_data import network_of, succeed
from tests.training.small_network import CONFIG, FIXTURES


def test_inference_is_one_product_a_layer_with_no_spliced_copy():
    forward = ForwardPass(network_of(CONFIG, statistics=True), InferenceOptions())
    program = forward.compile(ChunkShape(100, forward.left_context, forward.right_context)).program
    # The kernels pad the convolution's input (2) and make the log-softmax (4); all else is in an epilogue.
    assert Counter(map(type, program.instructions)) == {Product: 4, Kernel: 6}
    assert program.arena_size < 3 * 110 * 24


def test_buffers_in_use_together_never_overlap():
    random = np.random.default_rng(0)
    buffers = [Buffer("", (int(size),), "scratch") for size in random.integers(1, 1000, 200)]
    pairs = [(buffers[max(0, at - int(random.integers(1, 9)))], buffer) for at, buffer in enumerate(buffers)]
    copies = [
        Kernel((1,), (Operand.whole(a),), (), (Step("load", (0,)),), (Operand.whole(b),), (Result(0),))
        for a, b in pairs
    ]
    offsets, size = plan_memory(copies)
    owners = np.full(size, -1)
    for source, target in pairs:
        owners[offsets[target] : offsets[target] + target.size] = buffers.index(target)
        assert (owners[offsets[source] : offsets[source] + source.size] == buffers.index(source)).all()
    assert size < sum(buffer.size for buffer in buffers) / 8


def test_info_prints_the_program(capsys):
    succeed("info", "--computation", "--frames-per-chunk=30", "--frame-subsampling-factor=3", FIXTURES / "1.raw")
    listing = capsys.readouterr().out
    assert listing.count("add_product") == 4
    assert "tanh((product + cnn.bias[" in listing
    assert "output[10*9 9*1] = " in listing
