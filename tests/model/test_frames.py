import functools
import random

import numpy as np
import pytest

from nnet.components.normalization import BatchNormComponent
from nnet.errors import NnetError
from nnet.model.config import build_network
from nnet.model.files import read_model, write_network
from nnet.model.frames import depends_on_chunking, lookup, pack, plan_frames, shift_time, simple_context, unpack
from nnet.model.network import ComponentNode, DimRangeNode, InputNode
from tests.model.kaldi_models import text_eg
from tests.random_networks import random_network


def network_of(descriptor, *lines):
    return build_network(["input-node name=input dim=1", *lines, f"output-node name=output input={descriptor}"])


def identity(name, descriptor):
    return [
        f"component name={name} type=NoOpComponent dim=1",
        f"component-node name={name} component={name} input={descriptor}",
    ]


def triples(keys):
    return list(zip(*(axis.tolist() for axis in unpack(keys)), strict=True))


class FrameByFrame:
    """The slow, obvious meaning of descriptors. A frame is (t, x, n), and a read is (node, scale, frame)."""

    def __init__(self, network, inputs):
        self.network, self.inputs = network, inputs
        self.exists = functools.cache(self.exists)

    def reads(self, descriptor, frame):
        """None where the descriptor is undefined."""
        (t, x, n), form, operands, numbers = frame, descriptor.form, descriptor.operands, descriptor.numbers
        if form == "node":
            return [(descriptor.name, descriptor.value, frame)] if self.exists(descriptor.name, frame) else None
        if form == "Offset":
            return self.reads(operands[0], (t + numbers[0], x + numbers[1], n))
        if form == "Round":
            return self.reads(operands[0], (t // numbers[0] * numbers[0], x, n))
        if form == "ReplaceIndex":
            return self.reads(operands[0], (numbers[0], x, n) if descriptor.name == "t" else (t, numbers[0], n))
        if form == "Switch":
            return self.reads(operands[t % len(operands)], frame)
        results = [self.reads(operand, frame) for operand in operands]
        if form == "IfDefined":
            return results[0] or []
        if form == "Failover":
            return results[1] if results[0] is None else results[0]
        return None if None in results else [read for result in results for read in result]

    def spliced(self, node, frame, kind):
        offsets = getattr(self.network.components[node.component], kind) if isinstance(node, ComponentNode) else [0]
        return [(frame[0] + offset, *frame[1:]) for offset in offsets]

    def exists(self, name, frame):
        node = self.network.nodes[name]
        if isinstance(node, InputNode):
            return frame in self.inputs[name]
        if isinstance(node, DimRangeNode):
            return self.exists(node.source, frame)
        return all(self.reads(node.input, at) is not None for at in self.spliced(node, frame, "required_time_offsets"))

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
                    for at in self.spliced(node, frame, "time_offsets"):
                        pending += [(source, read) for source, _, read in self.reads(node.input, at) or []]
        return needed


def as_keys(frames):
    return {name: pack(*np.array(list(group)).reshape(-1, 3).T) for name, group in frames.items()}


@pytest.mark.parametrize("seed", range(60))
def test_plans_match_a_frame_by_frame_evaluation(seed):
    network = build_network(random_network(seed, second_output=True, ivector=seed % 2).config.splitlines())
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
    plans = plan_frames(network, as_keys(inputs), as_keys(outputs))
    needed = reference.needed(outputs)
    assert plans.keys() == needed.keys()
    for position, (name, plan) in enumerate(plans.items()):
        node = network.nodes[name]
        if isinstance(node, InputNode | DimRangeNode):
            expected = sorted(inputs[name]) if isinstance(node, InputNode) else triples(plans[node.source].frames)
            assert triples(plan.frames) == expected
            continue
        assert triples(plan.frames) == sorted(needed[name])
        spliced = {at for frame in needed[name] for at in reference.spliced(node, frame, "time_offsets")}
        assert triples(plan.input_frames) == sorted(at for at in spliced if reference.reads(node.input, at) is not None)
        for part, descriptor in zip(plan.parts, node.input.parts, strict=True):
            assert all(term.node in list(plans)[:position] and (term.rows >= 0).any() for term in part.terms)
            sources = [triples(plans[term.node].frames) for term in part.terms]
            for row, frame in enumerate(triples(plan.input_frames)):
                terms = zip(part.terms, sources, strict=True)
                reads = [(term.node, term.scale, rows[term.rows[row]]) for term, rows in terms if term.rows[row] >= 0]
                assert reads == reference.reads(descriptor, frame)
    impossible = next((frame for frame in candidates if not reference.exists("output", frame)), None)
    if impossible:
        with pytest.raises(NnetError, match=rf"'output' at t={impossible[0]}\b.*missing input 'input' at t="):
            plan_frames(network, as_keys(inputs), as_keys({"output": [impossible]}))


@pytest.mark.parametrize("seed", range(8))
def test_kaldi_computes_the_same_number_of_frames(kaldi, tmp_path, seed):
    """A batch norm counts the frames that Kaldi gives it, so one is put after every layer."""
    network = build_network(random_network(100 + seed).config.splitlines())
    for name, node in list(network.nodes.items()):
        if isinstance(node, ComponentNode):
            lines = [
                f"component name={name}.count type=BatchNormComponent dim={network.dim(name)}",
                f"component-node name={name}.inner component={node.component} input={node.input}",
                f"component-node name={name} component={name}.count input={name}.inner",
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
            assert component.count == (len(plan.frames) if plan else 0)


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
    ],
)
def test_depends_on_chunking(descriptor, expected):
    network = network_of(
        descriptor,
        "input-node name=ivector dim=1",
        "component name=padded type=TimeHeightConvolutionComponent num-filters-in=1 num-filters-out=1 height-in=1"
        " height-out=1 offsets=-1,0;0,0 required-time-offsets=0",
        "component-node name=padded component=padded input=input",
    )
    assert depends_on_chunking(network, "output") == expected


def test_random_networks_can_be_made_independent_of_chunking():
    for seed in range(40):
        config = random_network(seed, chunk_dependent=False, ivector=True).config
        assert not depends_on_chunking(build_network(config.splitlines()), "output")
