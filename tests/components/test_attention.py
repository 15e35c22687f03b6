"""Additive attention and the attention LSTM, against loops over single sequences in double precision."""

import numpy as np
import pytest

from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.errors import NnetError
from nnet.model.frame_keys import pack, unpack
from nnet.model.info import info_lines
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer, Loop, Product
from nnet.training.natural_gradient import summed_gradients
from tests.components.derivatives import TRAINING, check_finite_differences
from tests.components.test_formats import read, written
from tests.every_backend import BACKENDS, make_backend
from tests.model.kaldi_models import single_component
from tests.random_data import network_of

LSTM = "type=AttentionLstmComponent input-dim=3 cell-dim=4"
ATTENTION = "type=AdditiveAttentionComponent input-dim=3 memory-dim=5"
CASES = [
    ATTENTION,
    f"{ATTENTION} attention-dim=6 use-mask=true",
    LSTM,
    f"{LSTM} reverse=true use-resets=true projection-dim=2",
    f"{LSTM} memory-dim=5",
    f"{LSTM} memory-dim=5 attention-dim=2 projection-dim=7 use-mask=true use-resets=true",
    f"{LSTM} memory-dim=2 reverse=true",
]
# The (target, source) lengths of each sequence.
LENGTHS = {"one": [(1, 1)], "equal": [(4, 5)] * 3, "ragged": [(2, 6), (5, 1), (1, 3), (4, 4)]}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def context_of(layer, p, query, memory):
    if layer.use_mask:
        memory = memory[: max(np.count_nonzero(memory[:, -1]), 1), :-1]
    asked = p["query_weights"] @ query + p["query_bias"]
    powers = np.exp([p["score_weights"] @ np.tanh(p["key_weights"] @ m + p["key_bias"] + asked) for m in memory])
    return powers @ memory / powers.sum()


def by_hand(layer, p, inputs, memory):
    """The outputs for one sequence, with the parameters `p`."""
    if not layer.direction:
        return np.array([context_of(layer, p, query, memory) for query in inputs])
    c, h, outputs = np.zeros(layer.cell_dim), np.zeros(layer.cell_dim), []
    for x in inputs[:: layer.direction]:
        x, k = (x[:-1], x[-1] if outputs else 1) if layer.use_resets else (x, 1)
        fed_back = p["recurrent_weights"] @ h
        if layer.memory_dim:
            fed_back = fed_back + p["context_weights"] @ context_of(layer, p, c, memory)
        i, f, o, g = np.split(p["input_weights"] @ x + p["bias"] + k * fed_back, 4)
        c = k * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        outputs.append(p["projection_weights"] @ h + p["projection_bias"] if layer.projection_dim else h)
    return np.array(outputs)[:: layer.direction]


def probed(options):
    """The layer between two offsets of zero, whose gradients are those of its input and its memory."""
    layer = single_component(options)
    lines = [f"component name=layer {options}", "output-node name=output input=layer"]
    for name, dim in (("input", layer.input_dim), ("source", layer.memory_columns or 1)):
        lines += [
            f"input-node name={name} dim={dim}",
            f"component name={name}-probe type=PerElementOffsetComponent dim={dim}",
            f"component-node name={name}-probe component={name}-probe input={name}",
        ]
    memory = " memory=source-probe" if layer.memory_columns else ""
    return network_of("\n".join([*lines, f"component-node name=layer component=layer input=input-probe{memory}"]))


class Minibatch:
    """Random sequences, and random slopes for the outputs. Masks and resets are zero here and there."""

    def __init__(self, layer, lengths):
        random, self.lengths = np.random.default_rng(0), lengths
        self.inputs = [random.standard_normal((count, layer.input_dim)) for count, _ in lengths]
        self.sources = [random.standard_normal((count, layer.memory_columns or 1)) for _, count in lengths]
        self.slopes = [random.standard_normal((count, layer.output_dim)) for count, _ in lengths]
        for rows in self.inputs * getattr(layer, "use_resets", False) + self.sources * layer.use_mask:
            rows[:, -1] *= random.random(len(rows)) < 0.6

    def frames(self, side):
        keys = np.sort(np.concatenate([pack(np.arange(own[side]), n=n) for n, own in enumerate(self.lengths)]))
        return keys[:: self.sequences]

    @property
    def sequences(self):
        return len(self.lengths) if len(set(self.lengths)) == 1 else 1

    def time_major(self, arrays):
        rows = [own[t] for t in range(max(map(len, arrays))) for own in arrays if t < len(own)]
        return np.reshape(rows, (-1, self.sequences, arrays[0].shape[1]))

    def run(self, network, backend):
        """The output, the gradients by component and parameter, and the program."""
        graph, state = Graph(backend.dtype), NetworkState(network, trainable=True)
        inputs = {"input": self.frames(0), "source": self.frames(1)}
        trace = Trace(graph, state, Request(inputs, {"output": self.frames(0)}, self.sequences), TRAINING)
        for name, variable in trace.inputs.items():
            backend.write(variable, self.time_major(self.inputs if name == "input" else self.sources))
        slopes = Tensor.read(graph, Buffer.holding("slopes", self.time_major(self.slopes)))
        gradients = differentiate([(trace.outputs["output"], slopes)])
        exported = {
            (owner, name): gradient.export(name)
            for owner, uses in trace.uses.items()
            if uses
            for name, gradient in summed_gradients(uses, gradients, list(state.components[owner].parameters())).items()
        }
        output = trace.outputs["output"].export("output")
        backend.run(program := lower(graph))
        return backend.read(output), {key: backend.read(own) for key, own in exported.items()}, program


def check_against_loops(options, lengths, backend):
    """A complex step gives the loops' derivative along a direction, exact to rounding."""
    network, random = probed(options), np.random.default_rng(1)
    layer = network.components["layer"]
    for array in layer.parameters().values():
        array += random.normal(0, 0.3, array.shape)
    minibatch = Minibatch(layer, lengths)
    output, gradients, _ = minibatch.run(network, make_backend(backend, np.float64))

    def outputs(moved=None, step=0):
        p = {name: array + step * (moved == ("layer", name)) if moved == ("layer", name) else array.astype(float)
             for name, array in layer.parameters().items()}  # fmt: skip
        shift, memory_shift = (step if moved and moved[0] == name else 0 for name in ("input-probe", "source-probe"))
        pairs = zip(minibatch.inputs, minibatch.sources, strict=True)
        return minibatch.time_major([by_hand(layer, p, x + shift, m + memory_shift) for x, m in pairs])

    np.testing.assert_allclose(output, outputs(), atol=1e-12)
    assert len(gradients) == len(layer.parameters()) + 1 + bool(layer.memory_columns)
    for key, gradient in gradients.items():
        direction = random.standard_normal(gradient.shape)
        if key[0] == "source-probe" and layer.use_mask:
            assert gradient[-1] == 0
            direction[-1] = 0
        expected = np.vdot(minibatch.time_major(minibatch.slopes), outputs(key, 1e-30j * direction).imag) * 1e30
        assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-9, abs=1e-12), key


@pytest.mark.parametrize("options", CASES)
@pytest.mark.parametrize("lengths", LENGTHS)
def test_outputs_and_gradients(options, lengths):
    check_against_loops(options, LENGTHS[lengths], "reference")


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_ragged_minibatches_on_every_backend(backend):
    check_against_loops(CASES[5], LENGTHS["ragged"], backend)


def test_a_mask_of_zeros_leaves_the_first_frame():
    network = probed(f"{ATTENTION} use-mask=true")
    minibatch = Minibatch(network.components["layer"], [(2, 3)])
    minibatch.sources[0][:, -1] = 0
    output, _, _ = minibatch.run(network, make_backend("reference", np.float64))
    np.testing.assert_allclose(output[:, 0], minibatch.sources[0][[0, 0], :-1])


def test_a_reset_forgets_what_came_before():
    network = probed(f"{LSTM} use-resets=true")
    layer = network.components["layer"]
    minibatch = Minibatch(layer, [(6, 1)])
    minibatch.inputs[0][:, -1] = [0, 1, 1, 0, 1, 1]
    minibatch.inputs[0][3:] = minibatch.inputs[0][:3]
    output, _, _ = minibatch.run(network, make_backend("reference", np.float64))
    np.testing.assert_allclose(output[3:], output[:3], atol=1e-14)


@pytest.mark.parametrize("threshold", [0, 0.03125])
def test_the_threshold_clamps_the_gradient_of_the_gates_at_every_step(threshold):
    network = probed(f"{LSTM} clipping-threshold={threshold}")
    layer = network.components["layer"]
    minibatch = Minibatch(layer, [(5, 1)])
    _, gradients, _ = minibatch.run(network, make_backend("reference", np.float64))
    c, h, steps = np.zeros(4), np.zeros(4), []
    for x in minibatch.inputs[0]:
        *gates, g = np.split(layer.input_weights @ x + layer.bias + layer.recurrent_weights @ h, 4)
        (i, f, o), g, before = map(sigmoid, gates), np.tanh(g), c
        c = f * c + i * g
        h = o * np.tanh(c)
        steps.append((i, f, o, g, before, np.tanh(c)))
    dc, dp, slopes = np.zeros(4), np.zeros(16), []
    for (i, f, o, g, before, squashed), slope in zip(steps[::-1], minibatch.slopes[0][::-1], strict=True):
        dh = slope + dp @ layer.recurrent_weights
        dc = dc + dh * o * (1 - squashed**2)
        dp = np.r_[dc * g * i * (1 - i), dc * before * f * (1 - f), dh * squashed * o * (1 - o), dc * i * (1 - g * g)]
        assert np.abs(dp).max() > threshold
        dp, dc = np.clip(dp, -threshold, threshold) if threshold else dp, dc * f
        slopes.append(dp)
    np.testing.assert_allclose(gradients["layer", "bias"], np.sum(slopes, axis=0), atol=1e-12)
    np.testing.assert_allclose(gradients["layer", "input_weights"], np.transpose(slopes[::-1]) @ minibatch.inputs[0])


def test_a_frozen_decoder_passes_the_gradient_to_its_memory():
    results = []
    for rate in (0.001, 0.0):
        network = probed(CASES[4])
        network.components["layer"].learning_rate = network.components["input-probe"].learning_rate = rate
        minibatch = Minibatch(network.components["layer"], LENGTHS["equal"])
        results.append(minibatch.run(network, make_backend("reference", np.float64))[1]["source-probe", "offsets"])
    np.testing.assert_allclose(*results)


def test_only_the_recurrent_products_are_in_the_loop():
    """W_h h, W c and W_c z, and their transposes. The keys, the input and all weight gradients are outside."""
    network = probed(CASES[4])
    program = Minibatch(network.components["layer"], LENGTHS["equal"]).run(network, make_backend("reference"))[2]
    loops = [work for work in program.instructions if isinstance(work, Loop)]
    assert [sum(isinstance(work, Product) for work in loop.body) for loop in loops] == [3, 3]


@pytest.mark.parametrize("lengths", ["equal", "ragged"])
def test_attention_on_a_cycle_of_nodes(lengths):
    network = network_of(f"""
        input-node name=input dim=5
        input-node name=source dim=5
        component name=layer {ATTENTION.replace("input-dim=3", "input-dim=5")} attention-dim=3
        component-node name=layer component=layer input=Sum(input, IfDefined(Offset(layer, -1))) memory=source
        output-node name=output input=layer""")
    layer = network.components["layer"]
    minibatch = Minibatch(layer, LENGTHS[lengths])
    output, gradients, _ = minibatch.run(network, make_backend("reference", np.float64))

    def outputs(step):
        p, sequences = layer.parameters() | {"key_weights": layer.key_weights + step}, []
        for queries, memory in zip(minibatch.inputs, minibatch.sources, strict=True):
            found = [0]
            for query in queries:
                found.append(context_of(layer, p, query + found[-1], memory))
            sequences.append(np.array(found[1:]))
        return minibatch.time_major(sequences)

    direction = np.random.default_rng(0).standard_normal(layer.key_weights.shape)
    moved = outputs(1e-30j * direction)
    np.testing.assert_allclose(output, moved.real, atol=1e-12)
    expected = np.vdot(minibatch.time_major(minibatch.slopes), moved.imag) * 1e30
    assert np.vdot(gradients["layer", "key_weights"], direction) == pytest.approx(expected)


def test_finite_differences_through_stacked_layers_that_share_a_component():
    config = """
        input-node name=input dim=3
        component name=encoder type=AttentionLstmComponent input-dim=3 cell-dim=2 reverse=true
        component-node name=encoder component=encoder input=input
        component name=decoder type=AttentionLstmComponent input-dim=3 cell-dim=3 memory-dim=4
        component-node name=first component=decoder input=input memory=Append(encoder, Offset(encoder, 1))
        component-node name=second component=decoder input=first memory=Append(encoder, encoder)
        output-node name=output input=second"""
    assert check_finite_differences(config) == 12


def test_a_gap_or_another_x_starts_a_new_run():
    network = probed(LSTM)
    layer, backend, graph = network.components["layer"], make_backend("reference", np.float64), Graph(np.float64)
    frames = np.sort(np.r_[pack([0, 1, 2, 5, 6]), pack([1, 2], x=1)])
    wanted = np.sort(np.r_[pack([2, 6]), pack([2], x=1)])
    trace = Trace(
        graph, NetworkState(network), Request({"input": frames}, {"output": wanted}), TRAINING._replace(training=False)
    )
    values, (t, x, _) = np.random.default_rng(0).standard_normal((len(frames), 3)), unpack(frames)
    backend.write(trace.inputs["input"], values)
    output = trace.outputs["output"].export("output")
    backend.run(lower(graph))
    expected = [
        by_hand(layer, layer.parameters(), values[run], None)[-1] for run in ((t < 3) & (x == 0), x == 1, t > 3)
    ]
    np.testing.assert_allclose(backend.read(output)[:, 0], expected, atol=1e-12)


def test_the_order_shapes_and_initial_values_of_parameters():
    layer = single_component("type=AttentionLstmComponent input-dim=30 cell-dim=40 memory-dim=50 projection-dim=60")
    assert [(name, array.shape) for name, array in layer.parameters().items()] == [
        ("input_weights", (160, 30)),
        ("recurrent_weights", (160, 40)),
        ("bias", (160,)),
        ("projection_weights", (60, 40)),
        ("projection_bias", (60,)),
        ("context_weights", (160, 50)),
        ("key_weights", (40, 50)),
        ("key_bias", (40,)),
        ("query_weights", (40, 40)),
        ("query_bias", (40,)),
        ("score_weights", (40,)),
    ]
    for name, array in layer.parameters().items():
        if name.endswith("bias"):
            assert (array == np.float32(0.1)).all()
        else:
            assert 0.8 < np.abs(array).max() / (3 / array.shape[-1]) ** 0.5 <= 1
    assert list(single_component(LSTM).parameters()) == ["input_weights", "recurrent_weights", "bias"]
    assert single_component(ATTENTION).attention_dim == 1


def test_the_clockwork_bias_opens_the_forget_gate():
    bias = single_component(f"{LSTM} clockwork-forget-bias=true").bias
    np.testing.assert_allclose(bias, np.repeat([0.1, 5, 0.1, 0.1], 4))


def test_info_lines():
    lines = info_lines(probed(f"{LSTM} memory-dim=5 clipping-threshold=2 param-stddev=0"))
    assert "component-node name=layer component=layer input=input-probe memory=source-probe input-dim=3" in lines[-4]
    assert lines[-3].startswith(
        "component name=layer type=AttentionLstmComponent, input-dim=3, output-dim=4, learning-rate=0.001, cell-dim=4,"
        " memory-dim=5, clipping-threshold=2, use-natural-gradient=true, rank-in=20, rank-out=40,"
        " input-weights-rms=0, recurrent-weights-rms=0, bias-rms=0.1,"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("type=AttentionLstmComponent cell-dim=4", "'input-dim' is missing"),
        ("type=AdditiveAttentionComponent input-dim=4", "'memory-dim' is missing"),
        (f"{LSTM} use-mask=true", "need a memory-dim"),
        (f"{LSTM} memory-dim=2 attention-dim=0", "attention-dim must be between 1"),
        (f"{LSTM} clipping-threshold=-1", "must be zero or more"),
        ("type=AttentionLstmComponent input-dim=1000 cell-dim=1000000", "exceed the limit"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(NnetError, match=message):
        single_component(options)


def test_a_file_whose_arrays_do_not_fit_is_refused():
    text = written(single_component(CASES[4]), False)
    with pytest.raises(NnetError, match="must have 4 x 6 elements, not 4 x 5"):
        read(text.replace(b"<MemoryDim> 5", b"<MemoryDim> 6"), False)
