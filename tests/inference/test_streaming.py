"""Streams against whole utterances, and against Kaldi's looped computation."""

import gc
import re
import tracemalloc

import numpy as np
import pytest

import nnet
from nnet.api import model as api
from nnet.inference import increments
from nnet.model import frame_keys
from nnet.model.files import Model, read_model, write_model
from tests import recurrent_networks
from tests.conftest import ROOT
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of, relative_error, write_table
from tests.random_networks import random_network
from tests.recurrent_networks import CELLS, KINDS, random_recurrent_network

ONE_CHUNK = {"frames_per_chunk": 10000}
MODELS = ROOT / "tests" / "fixtures" / "models"
LSTM = """
input name=ivector dim=2
input name=input dim=4
relu-renorm-layer name=tdnn1 input=Append(-1,0,1,ReplaceIndex(ivector, t, 0)) dim=8
fast-lstmp-layer name=lstm1 cell-dim=8 recurrent-projection-dim=3 non-recurrent-projection-dim=3 delay=-3
relu-renorm-layer name=tdnn2 input=Append(-3,0,3) dim=8
lstmp-layer name=lstm2 cell-dim=6 recurrent-projection-dim=2 non-recurrent-projection-dim=2 delay=-2
output-layer name=output output-delay=2 dim={} include-log-softmax=false param-stddev=1 bias-stddev=1
"""


@pytest.fixture
def on(monkeypatch):
    """`on(name)` makes later models compute on that backend."""
    return lambda name: monkeypatch.setattr(api, "select_backend", lambda *_: make_backend(name))


@pytest.fixture
def forward_delays(monkeypatch):
    delay = recurrent_networks._Builder.delay
    monkeypatch.setattr(recurrent_networks._Builder, "delay", lambda builder: -abs(delay(builder)))


def model_of(config, seed=0):
    return nnet.Model(Model(network_of(config, seed, statistics=True)), use_gpu="no")


def reading(descriptor, *lines):
    """A network whose output is this descriptor of `input` and of `a`, its tanh."""
    head = ["input-node name=input dim=2", "component name=a type=TanhComponent dim=2"]
    nodes = lines or ["component-node name=a component=a input=input"]
    return model_of("\n".join([*head, *nodes, f"output-node name=output input={descriptor}"]))


def streamed(model, features, sizes, ivector=None, **options):
    stream, ends = model.stream(**options), np.cumsum(np.resize(sizes, 2 * len(features) + 2))
    pieces = np.split(features, ends[ends < len(features)])
    return np.concatenate([*(stream.accept(piece, ivector) for piece in pieces), stream.finish()])


def ivector_for(model):
    return np.linspace(-1, 1, model.dim("ivector")) if "ivector" in model.input_names else None


def check(model, seed, lengths=(1, 47)):
    random = np.random.default_rng(seed)
    options = {
        "frame_subsampling_factor": random.choice([1, 2, 3]),
        "extra_left_context_initial": random.choice([0, 4]),
    }
    ivector = ivector_for(model)
    for length in lengths:
        features, sizes = random.standard_normal((length, model.dim("input"))), random.permutation([0, 1, 2, 9, 20])
        whole = model(features, ivector, **options, **ONE_CHUNK)
        assert relative_error(streamed(model, features, sizes, ivector, **options), whole) < 1e-5


def streamable(make, seed):
    """The first of some random configs that streams. Others read a fixed t, recur backward, or have gaps."""
    for attempt in range(seed, seed + 2000, 100):
        model = model_of(make(attempt).config, seed)
        try:
            model.stream()
            for length in (1, 2, 47):
                model(np.zeros((length, model.dim("input"))), ivector_for(model), **ONE_CHUNK)
        except nnet.NnetError as error:
            assert re.search("one frame of the whole utterance|runs backward|cannot compute", str(error))
        else:
            return model
    pytest.fail("no network streams")


@pytest.mark.parametrize("seed", range(12))
def test_feed_forward_networks(on, seed):
    on("reference")
    check(streamable(lambda own: random_network(own, ivector=seed % 3 == 0, chunk_dependent=seed % 2), seed), seed)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "bidirectional"])
def test_each_kind_of_recurrence_pooling_and_attention(on, forward_delays, kind):
    on("reference")
    seed = KINDS.index(kind)
    model = streamable(lambda own: random_recurrent_network(own, kinds=(kind,), layers=2, ivector=seed % 2), seed)
    check(model, seed)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_every_backend(on, backend):
    on(backend)
    model = reading(
        "Append(a, Offset(a, 1))", "component-node name=a component=a input=Sum(input, IfDefined(Offset(a, -2)))"
    )
    check(model, 1, lengths=[12])


@pytest.mark.parametrize(
    "descriptor",
    [
        "Append(a, IfDefined(Offset(a, 4)))",
        "Append(a, Failover(Offset(a, 3), Offset(a, -7)))",
        "Append(a, Failover(Offset(a, -6), Offset(a, 2)))",
        "Offset(a, -4)",
        "Append(a, Round(Offset(Round(a, 4), 1), 3))",
    ],
)
def test_reads_that_depend_on_the_edges(on, descriptor):
    on("reference")
    model, features = reading(descriptor), np.random.default_rng(0).standard_normal((27, 2))
    for step, length, sizes in [(1, 27, [1]), (3, 27, [1]), (3, 25, [2, 5]), (2, 14, [14])]:
        whole = model(features[:length], frame_subsampling_factor=step, **ONE_CHUNK)
        assert relative_error(streamed(model, features[:length], sizes, frame_subsampling_factor=step), whole) < 1e-6


@pytest.mark.parametrize(("step", "size"), [(1, 1), (3, 1), (3, 4), (2, 5000)])
def test_outputs_come_as_soon_as_they_exist(step, size):
    stream = reading("Append(Offset(a, -2), Offset(a, 5))").stream(frame_subsampling_factor=step)
    given = np.cumsum([len(stream.accept(np.ones((size, 2)))) for _ in range(12)])
    assert given.tolist() == [len(range(0, size * pieces - 5, step)) for pieces in range(1, 13)]
    assert stream.latency == 5 and given[-1] + len(stream.finish()) == len(range(0, size * 12, step))


def test_no_frame_is_computed_twice_and_a_steady_stream_compiles_nothing(on, monkeypatch):
    on("reference")
    model, rows = nnet.Model.from_xconfig(LSTM.format(5)), []
    compute = increments.Trace._compute

    def counting(trace, name, plan, stepping=None):
        if name in ("tdnn1.affine", "lstm1.W_all", "tdnn2.affine"):
            rows.append(len(plan.frames))
        compute(trace, name, plan, stepping)

    stream, piece = model.stream(), np.ones((6, 4))
    for _ in range(5):
        stream.accept(piece, [1, 1])
    monkeypatch.setattr(increments.Trace, "_compute", counting)
    for _ in range(5):
        stream.accept(piece)
    assert rows == []
    stream.accept(np.ones((9, 4)))
    assert rows == [9, 9, 9]


def test_each_frame_has_the_ivector_of_its_piece(on):
    on("reference")
    inputs = "input name=ivector dim=2\ninput name=input dim=1\n"
    model = nnet.Model.from_xconfig(
        f"{inputs}no-op-component name=a input=Append(0, ReplaceIndex(ivector, t, 0))\n"
        "output name=output input=Append(-2, 3)"
    )
    stream, sizes = model.stream(), [1, 0, 7, 2, 40]
    outputs = [stream.accept(np.zeros((size, 1)), [number, 0]) for number, size in enumerate(sizes)]
    given = np.repeat(np.arange(len(sizes)), sizes)
    expected = given.take(np.arange(len(given))[:, None] + [-2, 3], mode="clip")
    assert np.array_equal(np.concatenate([*outputs, stream.finish()])[:, [1, 4]], expected)


def test_memory_is_flat_and_t_stays_small_over_ten_hours(monkeypatch):
    monkeypatch.setattr(frame_keys, "T_RANGE", range(-5000, 5000))
    model = reading(
        "Append(a, Offset(a, 4))", "component-node name=a component=a input=Sum(input, IfDefined(Offset(a, -3)))"
    )
    stream, six_seconds = model.stream(frame_subsampling_factor=3), np.ones((600, 2), np.float32)

    def hours(count):
        frames = sum(len(stream.accept(six_seconds)) for _ in range(600 * count))
        gc.collect()
        # Other threads of the test process allocate too.
        traces = tracemalloc.take_snapshot().filter_traces([ours]).traces if tracemalloc.is_tracing() else []
        return frames, sum(trace.size for trace in traces)

    ours = tracemalloc.Filter(True, f"{ROOT / 'nnet'}/*", all_frames=True)
    first, _ = hours(1)
    tracemalloc.start(4)
    try:
        (second, early), (rest, late) = hours(1), hours(8)
    finally:
        tracemalloc.stop()
    assert 0 < late < early + 4096
    assert first + second + rest + len(stream.finish()) == 10 * 3600 * 100 // 3


def test_streams_of_one_model_are_independent():
    model, random = nnet.Model.from_xconfig(LSTM.format(5), use_gpu="no"), np.random.default_rng(0)
    features, streams = random.standard_normal((2, 8, 5, 4)), [model.stream(), model.stream()]
    outputs = [
        [stream.accept(own, [1, 2]) for stream, own in zip(streams, both, strict=True)]
        for both in features.swapaxes(0, 1)
    ]
    for own, stream, pieces in zip(features, streams, zip(*outputs, strict=True), strict=True):
        whole = model(own.reshape(-1, 4), [1, 2], **ONE_CHUNK)
        assert relative_error(np.concatenate([*pieces, stream.finish()]), whole) < 1e-5


def test_networks_that_cannot_stream_are_refused():
    backward = reading("a", "component-node name=a component=a input=Sum(input, IfDefined(Offset(a, 3)))")
    xvector = (ROOT / "tools" / "networks" / "xvector.config").read_text()
    for model, message in [
        (backward, "node 'a' cannot be streamed: its recurrence through 'a' runs backward"),
        (
            reading("Sum(a, IfDefined(ReplaceIndex(a, t, 0)))"),
            "node 'output' cannot be streamed: it reads ReplaceIndex",
        ),
        (model_of(xvector), r"node 'stats-pooling\S*' cannot be streamed: it reads 10000 frames ahead"),
    ]:
        with pytest.raises(nnet.NnetError, match=message):
            model.stream()


def looped_outputs(kaldi, folder, model, features, *flags):
    """What nnet3-latgen-faster-looped computes. On a graph that allows everything, its lattice holds every score."""
    transitions = read_model(str(MODELS / "hmm.mdl")).transition_model
    write_model(Model(model._contents.network, transitions), str(folder / "mdl"))
    count = int(re.search(rb"transition-ids (\d+)", kaldi("hmm-info", folder / "mdl").stdout)[1])
    pdfs = kaldi(
        "ali-to-pdf", folder / "mdl", "ark:-", "ark,t:-", stdin=f"a {' '.join(map(str, range(1, count + 1)))}\n"
    )
    pdf_of = [int(word) for word in pdfs.stdout.split()[1:]]
    kaldi("fstcompile", "-", folder / "fst", stdin="".join(f"0 0 {at} 0\n" for at in range(1, count + 1)) + "0\n")
    flags += ("--acoustic-scale=1", "--beam=1000", "--lattice-beam=1000", "--determinize-lattice=false")
    table = write_table(folder / "features", [features])
    lattice = kaldi("nnet3-latgen-faster-looped", *flags, folder / "mdl", folder / "fst", table, "ark,t:-").stdout
    arcs = [line.split() for line in lattice.decode().splitlines() if len(line.split()) == 5]
    outputs = np.full((len(arcs) // count, transitions.num_pdfs), np.nan)
    for state, _, transition, _, costs in arcs:
        outputs[int(state), pdf_of[int(transition) - 1]] = -float(costs.split(",")[1])
    return outputs


@pytest.mark.parametrize(("step", "extra"), [(1, 0), (3, 0), (3, 7)])
def test_kaldis_looped_result_with_changing_ivectors(kaldi, tmp_path, step, extra):
    pdfs, random, chunk = read_model(str(MODELS / "hmm.mdl")).transition_model.num_pdfs, np.random.default_rng(0), 12
    model = nnet.Model.from_xconfig(LSTM.format(pdfs), use_gpu="no")
    features, ivectors = (random.standard_normal((100, dim), np.float32) for dim in (4, 2))
    flags = [
        f"--frame-subsampling-factor={step}",
        f"--extra-left-context-initial={extra}",
        f"--frames-per-chunk={chunk}",
    ]
    flags += [f"--online-ivectors={write_table(tmp_path / 'ivectors', [ivectors])}", "--online-ivector-period=1"]
    expected = looped_outputs(kaldi, tmp_path, model, features, *flags)
    stream, right = model.stream(frame_subsampling_factor=step, extra_left_context_initial=extra), model.context[1]
    # Kaldi takes the i-vector for a chunk's frames at the end of the first input that it reads any of them in.
    outputs = [
        stream.accept(piece, ivectors[min(max(start, chunk) + right, 99)])
        for start in range(0, 100, chunk)
        for piece in np.split(features[start : start + chunk], [5])
    ]
    assert relative_error(np.concatenate([*outputs, stream.finish()]), expected) < 1e-4


@pytest.mark.parametrize("kind", CELLS[:-1])
def test_kaldis_looped_result_for_each_cell(kaldi, tmp_path, on, forward_delays, monkeypatch, kind):
    on("reference")
    # Kaldi's looped computation takes an optional frame to be absent if it lies in a later chunk.
    monkeypatch.setattr(
        recurrent_networks._Builder, "spliced", lambda _, below: recurrent_networks._append(below, below.at(1))
    )
    seed, pdfs = CELLS.index(kind), read_model(str(MODELS / "hmm.mdl")).transition_model.num_pdfs
    model = model_of(random_recurrent_network(seed, kinds=(kind,), layers=2).config, seed)
    model.add_config(
        f"component name=top type=AffineComponent input-dim={model.dim('output')} output-dim={pdfs}\n"
        "component-node name=top component=top input=output.log-softmax\noutput-node name=output input=top"
    )
    features, step = np.random.default_rng(seed).standard_normal((75, model.dim("input")), np.float32), 1 + seed % 3
    expected = looped_outputs(kaldi, tmp_path, model, features, f"--frame-subsampling-factor={step}")
    assert relative_error(streamed(model, features, [7, 0, 1, 20], frame_subsampling_factor=step), expected) < 1e-4
