import functools
import random
import re

import numpy as np
import pytest

from nnet.components.normalization import BatchNormComponent
from nnet.errors import NnetError, located
from nnet.model.config import build_network
from nnet.model.context import depends_on_chunking, full_context, ignores_extra_right_context, simple_context
from nnet.model.files import read_model, write_network
from nnet.model.frame_keys import lookup, pack, shift_time, unpack
from nnet.model.frames import plan_frames
from nnet.model.network import ComponentNode, DimRangeNode, InputNode
from tests.model.kaldi_models import text_eg
from tests.random_networks import random_network
from tests.recurrent_networks import FEED_FORWARD, KINDS, random_recurrent_network


def network_of(descriptor, *lines):
    return build_network(["input-node name=input dim=1", *lines, f"output-node name=output input={descriptor}"])


def identity(name, descriptor):
    return [
        f"component name={name} type=NoOpComponent dim=1",
        f"component-node name={name} component={name} input={descriptor}",
    ]


def pooling(left, right, period=1):
    return [
        f"component name=sums type=StatisticsExtractionComponent input-dim=1 output-period={period}"
        " include-variance=false",
        f"component name=pooled type=StatisticsPoolingComponent input-dim=2 input-period={period}"
        f" left-context={left} right-context={right} output-stddevs=false",
        "component-node name=sums component=sums input=input",
        "component-node name=pooled component=pooled input=sums",
    ]


def triples(keys):
    return list(zip(*(axis.tolist() for axis in unpack(keys)), strict=True))


def moved(descriptor, frame):
    """The operands that count at a frame, and the frame at which they are read."""
    (t, x, n), form, operands, numbers = frame, descriptor.form, descriptor.operands, descriptor.numbers
    if form == "Offset":
        return operands, (t + numbers[0], x + numbers[1], n)
    if form == "Round":
        return operands, (t // numbers[0] * numbers[0], x, n)
    if form == "ReplaceIndex":
        return operands, (numbers[0], x, n) if descriptor.name == "t" else (t, numbers[0], n)
    return [operands[t % len(operands)]] if form == "Switch" else operands, frame


class FrameByFrame:
    """The slow, obvious meaning of descriptors. A frame is (t, x, n), and a read is (node, scale, frame).

    A recurrence ends because evaluation stops at the first undefined operand, so its feedback must come last.
    """

    def __init__(self, network, inputs):
        self.network, self.inputs = network, inputs
        self.exists, self.is_defined = functools.cache(self.exists), functools.cache(self.is_defined)

    def is_defined(self, descriptor, frame):
        if descriptor.form == "node":
            return self.exists(descriptor.name, frame)
        operands, at = moved(descriptor, frame)
        defined = (self.is_defined(operand, at) for operand in operands)
        return descriptor.form == "IfDefined" or (any(defined) if descriptor.form == "Failover" else all(defined))

    def reads(self, descriptor, frame):
        """Where the descriptor is defined."""
        if descriptor.form == "node":
            return [(descriptor.name, descriptor.value, frame)]
        operands, at = moved(descriptor, frame)
        if descriptor.form in ("IfDefined", "Failover"):
            operands = operands[:1] if self.is_defined(operands[0], at) else operands[1:]
        return [read for operand in operands for read in self.reads(operand, at)]

    def taps(self, node, frame):
        if not isinstance(node, ComponentNode):
            return [frame]
        indexes = self.network.components[node.component].input_indexes(np.array([frame[:1]]), np.array([frame[1:2]]))
        return [(int(t), int(x), frame[2]) for t, x in np.broadcast(*indexes)]

    def input_frames(self, node, frame):
        return [at for at in self.taps(node, frame) if self.is_defined(node.input, at)]

    def exists(self, name, frame):
        node = self.network.nodes[name]
        if isinstance(node, InputNode):
            return frame in self.inputs[name]
        if isinstance(node, DimRangeNode):
            return self.exists(node.source, frame)
        present = [self.is_defined(node.input, at) for at in self.taps(node, frame)]
        if not isinstance(node, ComponentNode):
            return present[0]
        return self.network.components[node.component].can_compute(np.array(frame[:1]), np.array([present], bool))[0]

    def needed(self, outputs):
        pending, needed = [(name, frame) for name, frames in outputs.items() for frame in frames], {}
        while pending:
            name, frame = pending.pop()
            node = self.network.nodes[name]
            if frame not in needed.setdefault(name, set()):
                needed[name].add(frame)
                if isinstance(node, DimRangeNode):
                    pending.append((node.source, frame))
                elif not isinstance(node, InputNode):
                    for at in self.input_frames(node, frame):
                        pending += [(source, read) for source, _, read in self.reads(node.input, at)]
        return needed


def as_keys(frames):
    return {name: pack(*np.array(list(group)).reshape(-1, 3).T) for name, group in frames.items()}


def check_order(network, plans):
    """Each node follows those it reads, but for those of its own cycle, which are its neighbours."""
    order = list(plans)
    for position, (name, plan) in enumerate(plans.items()):
        node = network.nodes[name]
        read = {term.node for part in plan.parts for term in part.terms}
        assert read | ({node.source} if isinstance(node, DimRangeNode) else set()) <= {*order[:position], *plan.cycle}
        if plan.cycle:
            start = order.index(plan.cycle[0])
            assert name in plan.cycle
            assert tuple(order[start : start + len(plan.cycle)]) == plan.cycle
            assert all(name in network.ancestors([other]) for other in plan.cycle)
            assert {plans[other].cycle for other in plan.cycle} == {plan.cycle}


def check_plans(network, inputs, outputs, reference):
    plans = plan_frames(network, as_keys(inputs), as_keys(outputs))
    needed = reference.needed(outputs)
    assert plans.keys() == needed.keys()
    check_order(network, plans)
    for name, plan in plans.items():
        node = network.nodes[name]
        if isinstance(node, InputNode | DimRangeNode):
            expected = sorted(inputs[name]) if isinstance(node, InputNode) else triples(plans[node.source].frames)
            assert triples(plan.frames) == expected
            continue
        assert triples(plan.frames) == sorted(needed[name])
        input_frames = sorted({at for frame in needed[name] for at in reference.input_frames(node, frame)})
        assert triples(plan.input_frames) == input_frames
        for part, descriptor in zip(plan.parts, node.input.parts if input_frames else [], strict=True):
            assert all((term.rows >= 0).any() for term in part.terms)
            sources = [triples(plans[term.node].frames) for term in part.terms]
            for row, frame in enumerate(input_frames):
                terms = zip(part.terms, sources, strict=True)
                reads = [(term.node, term.scale, rows[term.rows[row]]) for term, rows in terms if term.rows[row] >= 0]
                assert reads == reference.reads(descriptor, frame)


def generated(generate, seed, **options):
    return build_network(generate(seed, **options).config.splitlines())


@pytest.mark.parametrize("generate", [random_network, random_recurrent_network])
@pytest.mark.parametrize("seed", range(60))
def test_plans_match_a_frame_by_frame_evaluation(generate, seed):
    network = generated(generate, seed, second_output=True, ivector=seed % 2)
    generator = random.Random(seed)
    left, right = simple_context(network)
    inputs = {"input": {(t, 0, n) for n in range(2) for t in range(-left - 2 * n, 12 + right) if t != 9 or n == 0}}
    if seed % 2:
        inputs["ivector"] = {(0, 0, 0), (0, 0, 1)}
    reference = FrameByFrame(network, inputs)
    candidates = [(t, 0, n) for t in range(-3, 15) for n in range(2)]
    outputs = {
        name: [frame for frame in candidates if reference.exists(name, frame) and generator.random() < 0.5]
        for name in network.output_names
    }
    check_plans(network, inputs, outputs, reference)
    impossible = next((frame for frame in candidates if not reference.exists("output", frame)), None)
    if impossible:
        with pytest.raises(NnetError, match=rf"'output' at t={impossible[0]}\b.*missing input 'input' at t="):
            plan_frames(network, as_keys(inputs), as_keys({"output": [impossible]}))


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_contexts_match_kaldis(kaldi, seed):
    config = random_recurrent_network(seed, kinds=[KINDS[seed], *FEED_FORWARD], ivector=seed % 2).config
    model = kaldi("nnet3-init", "-", "-", stdin=config.encode()).stdout
    expected = re.findall(rb"^\w+-context: (\d+)", kaldi("nnet3-info", "-", stdin=model).stdout, re.MULTILINE)
    assert simple_context(build_network(config.splitlines())) == tuple(map(int, expected))


@pytest.mark.parametrize(
    "generate", [random_network, functools.partial(random_recurrent_network, natural_gradient=False)]
)
@pytest.mark.parametrize("seed", range(8))
def test_kaldi_computes_the_same_number_of_frames(kaldi, tmp_path, generate, seed):
    """A batch norm counts the values that Kaldi gives it, so one is put after every layer that can bear it."""
    network = generated(generate, 100 + seed)
    for name, node in list(network.nodes.items()):
        if isinstance(node, ComponentNode) and name not in node.input.sources and not name.endswith(".extraction"):
            lines = [
                f"component name={name}.count type=BatchNormComponent dim={network.dim(name)} block-dim=1",
                f"component-node name={name}.counted component={node.component} input={node.input}",
                f"component-node name={name} component={name}.count input={name}.counted",
            ]
            network = build_network(lines, existing=network)
    write_network(network, str(tmp_path / "0.raw"))
    left, right = simple_context(network)
    times = {"input": range(-left, 10 + right), "output": [0, 3, 9]}
    values = {name: np.random.default_rng(0).random((len(t), network.dim(name))) for name, t in times.items()}
    eg = text_eg("eg", {name: ([(0, t, 0) for t in times[name]], values[name]) for name in times})
    options = ["--use-gpu=no", "--batchnorm-stats-scale=1"]
    kaldi("nnet3-train", *options, tmp_path / "0.raw", "ark:-", tmp_path / "1.raw", stdin=eg)
    plans = plan_frames(network, {"input": pack(times["input"])}, {"output": pack(times["output"])})
    for name, component in read_model(str(tmp_path / "1.raw")).network.components.items():
        if name.endswith(".count"):
            plan = plans.get(name.removesuffix(".count"))
            assert isinstance(component, BatchNormComponent)
            assert component.count == (len(plan.frames) * component.input_dim if plan else 0)


def test_kaldi_gives_descriptors_the_same_values(kaldi, tmp_path):
    network = network_of(
        "Append(Offset(Round(input, 3), 1), Round(Offset(input, 1), 3), Switch(input, Offset(input, 1, 1), a),"
        " IfDefined(Sum(Offset(input, -3), Offset(input, 2))), Failover(Offset(a, 4), Scale(-2, input)),"
        " Sum(ReplaceIndex(input, t, 1), Const(0.5, 1), ReplaceIndex(input, x, 1)))",
        *identity("a", "input"),
    )
    write_network(network, str(tmp_path / "0.raw"))
    indexes, wanted = [(0, t, x) for t in range(-6, 6) for x in range(2)], range(-4, 4)
    values = np.arange(len(indexes), dtype=float)[:, None] + 1
    eg = text_eg("eg", {"input": (indexes, values), "output": ([(0, t, 0) for t in wanted], np.zeros((8, 6)))})
    text = kaldi("nnet3-compute-from-egs", "--use-gpu=no", tmp_path / "0.raw", "ark:-", "ark,t:-", stdin=eg).stdout
    expected = np.array(text.split(b"[")[1].split(b"]")[0].split(), float).reshape(8, 6)
    _, t, x = np.array(indexes).T
    plans = plan_frames(network, {"input": pack(t, x)}, {"output": pack(wanted)})
    rows = {name: values[lookup(plans["input"].frames, plans[name].frames), 0] for name in ("input", "a")}
    columns = [
        part.constant + sum(np.where(term.rows >= 0, term.scale * rows[term.node][term.rows], 0) for term in part.terms)
        for part in plans["output"].parts
    ]
    np.testing.assert_array_equal(np.transpose(columns), expected)


def test_keys_sort_by_t_then_x_then_n():
    extremes = [
        (t, x, n) for t in (-(2**26), -1, 0, 2**26 - 1) for x in (-(2**15), -1, 0, 2**15 - 1) for n in (0, 2**20 - 1)
    ]
    keys = pack(*np.array(extremes).T)
    assert (np.diff(keys) > 0).all()
    assert triples(keys) == extremes
    assert triples(shift_time(keys, -7)) == [(t - 7, x, n) for t, x, n in extremes]


@pytest.mark.parametrize("frame", [(2**26, 0, 0), (-(2**31), 0, 0), (0, 2**15, 0), (0, 0, -1), (0, 0, 2**20)])
def test_a_frame_out_of_range_is_refused(frame):
    with pytest.raises(NnetError, match="is outside"):
        pack(*frame)


def test_lookup_marks_absent_keys():
    assert lookup(pack([1, 3]), pack([4, 3, 2, 1, 0])).tolist() == [-1, 1, -1, 0, -1]
    assert lookup(pack([]), pack([1])).tolist() == [-1]


def test_missing_frames_are_named_in_one_line():
    network = network_of("Append(Offset(input, -3), Offset(input, -2), IfDefined(Offset(input, -9)), Offset(input, 7))")
    with pytest.raises(NnetError) as error:
        plan_frames(network, {"input": pack(range(5))}, {"output": pack(range(3))})
    assert str(error.value) == (
        "cannot compute 'output' at t=0 (nor at 2 more frames): missing input 'input' at t=-3..-2, t=7"
    )


def test_an_absent_input_and_an_unknown_output_are_named():
    network = network_of("Append(input, ReplaceIndex(ivector, t, 0))", "input-node name=ivector dim=2")
    with pytest.raises(NnetError, match="missing input 'ivector' at t=0"):
        plan_frames(network, {"input": pack([0])}, {"output": pack([0])})
    with pytest.raises(NnetError, match=r"no output 'ouput' \(did you mean 'output'"):
        plan_frames(network, {"input": pack([0])}, {"ouput": pack([0])})


@pytest.mark.parametrize(
    "feedback",
    ["Sum(Offset(input, -2), IfDefined(Offset(b, -1)))", "Sum(input, Failover(Offset(b, -1), Offset(input, -2)))"],
)
def test_a_recurrence_has_a_context_and_a_plan(feedback):
    network = network_of("Append(Offset(b, 1), a)", *identity("a", feedback), *identity("b", "a"))
    assert simple_context(network) == (2, 1 if "Failover" in feedback else 0)
    plans = plan_frames(network, {"input": pack(range(9))}, {"output": pack([4])})
    assert [plan.cycle for plan in plans.values()] == [(), ("a", "b"), ("a", "b"), ()]
    assert triples(plans["a"].frames) == [(t, 0, 0) for t in range(2, 6)]


@pytest.mark.parametrize(
    ("feedback", "message"),
    [
        ("IfDefined(Offset(b, -1))", "never ends"),
        ("Sum(ReplaceIndex(input, t, 0), IfDefined(Offset(b, 3)))", "never ends"),
        ("Sum(ReplaceIndex(input, x, 0), IfDefined(Offset(b, 0, 1)))", "never ends"),
        ("Failover(Offset(b, -1), input)", "never ends"),
        ("Sum(input, Offset(b, -1))", "cannot start"),
        ("Sum(input, b)", "cannot start"),
    ],
)
def test_a_recurrence_without_a_beginning_is_refused(feedback, message):
    network = network_of("b", *identity("a", feedback), *identity("b", "a"))
    with pytest.raises(NnetError, match=f"^egs: the recurrence through 'a', 'b' {message}"), located("egs"):
        plan_frames(network, {"input": pack(range(9))}, {"output": pack([4])})
    if "IfDefined" not in feedback:
        with pytest.raises(NnetError, match=f"the recurrence through 'a', 'b' {message}"):
            simple_context(network)


@pytest.mark.parametrize(("below", "delay", "first"), [(0, 3000, 0), (90, 1, -90), (1000, 7, -1000)])
def test_a_recurrence_is_followed_far_from_the_frames_of_the_request(below, delay, first):
    network = network_of("a", *identity("a", f"Sum(Offset(input, {below}), IfDefined(Offset(a, {-delay})))"))
    last = first + 3 * delay
    plans = plan_frames(network, {"input": pack(range(last + below + 1))}, {"output": pack([last])})
    assert unpack(plans["a"].frames)[0].tolist() == list(range(first, last + 1, delay))


def test_a_recurrence_is_followed_through_frames_that_a_wide_pooling_gives():
    network = network_of("a", *pooling(0, 300), *identity("a", "Sum(pooled, IfDefined(Offset(a, -1)))"))
    plans = plan_frames(network, {"input": pack(range(5))}, {"output": pack([2])})
    assert unpack(plans["a"].frames)[0].tolist() == list(range(-300, 3))


def test_a_node_that_reads_nothing_may_name_itself():
    lines = ["component name=c type=ConstantComponent output-dim=1", "component-node name=c component=c input=c"]
    network = network_of("Sum(input, Offset(c, 5))", *lines)
    frames, input_frames, parts, cycle, _ = plan_frames(network, {"input": pack([0])}, {"output": pack([0])})["c"]
    assert (triples(frames), triples(input_frames), parts, cycle) == ([(5, 0, 0)], [], [], ())
    assert not depends_on_chunking(network, "output")


def test_pooling_over_a_whole_utterance_reads_the_frames_that_exist():
    network = network_of("pooled", *pooling(0, 10000))
    assert (simple_context(network), full_context(network)) == ((0, 0), (0, 10000))
    plans = plan_frames(network, {"input": pack(range(3, 50))}, {"output": pack([0])})
    np.testing.assert_array_equal(plans["pooled"].input_frames, pack(range(3, 50)))


def test_a_frame_that_a_component_never_gives_is_named():
    with pytest.raises(NnetError, match=r"'output' at t=1: 'pooled' has no frame at t=1$"):
        plan_frames(
            network_of("pooled", *pooling(2, 2, period=2)), {"input": pack(range(-9, 9))}, {"output": pack([1])}
        )


def test_a_context_beyond_the_largest_window_is_refused():
    assert simple_context(network_of("Offset(input, 600)")) == (0, 600)
    with pytest.raises(NnetError, match="no frame of 'output'"):
        simple_context(network_of("Offset(input, 700)"))


@pytest.mark.parametrize(
    ("descriptor", "expected"),
    [
        ("Append(Round(input, 3), Switch(input, Offset(input, 1)), ReplaceIndex(input, x, 0))", False),
        ("Append(input, ReplaceIndex(ivector, t, 0))", False),
        ("Append(input, ReplaceIndex(input, t, 0))", True),
        ("Sum(input, IfDefined(Offset(input, 1)))", True),
        ("Failover(Offset(input, 1), input)", True),
        ("Round(Round(input, 3), 2)", True),
        ("padded", True),
        ("pooled", True),
        ("restarting", True),
        ("Offset(blocks, 0, 1)", False),
    ],
)
def test_depends_on_chunking(descriptor, expected):
    network = network_of(
        descriptor,
        "input-node name=ivector dim=1",
        "component name=padded type=TimeHeightConvolutionComponent num-filters-in=1 num-filters-out=1 height-in=1"
        " height-out=1 offsets=-1,0;0,0 required-time-offsets=0",
        "component-node name=padded component=padded input=input",
        "component name=blocks type=DistributeComponent input-dim=2 output-dim=1",
        "component-node name=blocks component=blocks input=Append(input, input)",
        *pooling(1, 0),
        *identity("restarting", "Switch(input, Offset(restarting, -1))"),
    )
    assert depends_on_chunking(network, "output") == expected


def test_random_networks_can_be_made_independent_of_chunking():
    for seed in range(40):
        config = random_network(seed, chunk_dependent=False, ivector=True).config
        assert not depends_on_chunking(build_network(config.splitlines()), "output")


@pytest.mark.parametrize(
    ("feedback", "expected"),
    [
        ("Sum(Offset(input, 2), IfDefined(Offset(a, -3)))", True),
        ("Sum(Offset(input, 2), IfDefined(Offset(input, 1)), ReplaceIndex(ivector, t, 0))", True),
        ("Sum(input, IfDefined(Offset(a, 1)))", False),
        ("Sum(input, IfDefined(Offset(input, 1)))", False),
        ("Sum(input, IfDefined(ReplaceIndex(input, t, 9)))", False),
        ("Sum(input, pooled)", False),
    ],
)
def test_ignores_extra_right_context(feedback, expected):
    network = network_of("a", "input-node name=ivector dim=1", *pooling(1, 1), *identity("a", feedback))
    assert ignores_extra_right_context(network) == expected


def test_padding_leaves_the_plan_of_a_network_that_ignores_it_alone():
    networks = [generated(random_recurrent_network, seed, layers=2) for seed in range(60)]
    qualifying = list(filter(ignores_extra_right_context, networks))
    assert len(qualifying) >= 5
    for network in qualifying:
        left, right = simple_context(network)
        plain, padded = (
            plan_frames(network, {"input": pack(range(-left, 7 + right + extra))}, {"output": pack(range(7))})
            for extra in (0, 20)
        )
        assert plain.keys() == padded.keys()
        for name, plan in plain.items():
            np.testing.assert_array_equal(plan.input_frames, padded[name].input_frames)
            for part, other in zip(plan.parts, padded[name].parts, strict=True):
                assert [term.rows.tolist() for term in part.terms] == [term.rows.tolist() for term in other.terms]
