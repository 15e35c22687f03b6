"""nnet-xvector-compute beside Kaldi's program, and how few programs it compiles."""

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.cli.main import run
from nnet.inference import xvectors
from nnet.inference.forward import Utterance
from nnet.io.codecs import VECTOR
from nnet.io.tables import read_table
from nnet.model.files import write_network
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of, relative_error, succeed, write_table


def pool(name, source, left=0, input_period=1, period=1, right=10000):
    return f"""
        component name={name}.sums type=StatisticsExtractionComponent input-dim=6 input-period={input_period} \
            output-period={period}
        component name={name} type=StatisticsPoolingComponent input-dim=13 input-period={period} left-context={left} \
            right-context={right} output-stddevs=true num-log-count-features=1
        component-node name={name}.sums component={name}.sums input={source}
        component-node name={name} component={name} input={name}.sums"""


def embedder(middle, top="Round(pool, 1)", top_dim=13, splice="Offset(input, -2), input, Offset(input, 3)"):
    config = f"""
        input-node name=input dim=4
        component name=affine type=AffineComponent input-dim=12 output-dim=6
        component name=tanh type=TanhComponent dim=6
        component name=norm type=BatchNormComponent dim=6
        component name=top type=AffineComponent input-dim={top_dim} output-dim=5
        component-node name=affine component=affine input=Append({splice})
        component-node name=tanh component=tanh input=affine
        component-node name=norm component=norm input=tanh
        {middle}
        component-node name=top component=top input={top}
        output-node name=output input=top"""
    return network_of(config, statistics=True)


CUT = {
    "usual": lambda: embedder(pool("pool", "norm")),
    "periods": lambda: embedder(pool("pool", "norm", 9, 3, 9, 900), "Round(pool, 9)"),
    "short-window": lambda: embedder(pool("pool", "norm", 8, right=30), "ReplaceIndex(pool, t, 12)"),
    "looks-ahead": lambda: embedder(
        pool("pool", "norm", 20), splice="Offset(input, 2), Offset(input, 3), Offset(input, 5)"
    ),
    "two-pools": lambda: embedder(
        pool("pool", "norm") + pool("other", "Offset(affine, -4)", 0, 2, 2), "Append(pool, other)", 26
    ),
}
WHOLE = {
    "optional-frames": lambda: embedder(pool("pool", "Sum(norm, IfDefined(Offset(norm, 4)))")),
    "recurrent": lambda: embedder(
        pool("pool", "loop")
        + """
        component name=loop type=TanhComponent dim=6
        component-node name=loop component=loop input=Sum(norm, IfDefined(Offset(loop, -1)))"""
    ),
    "two-windows": lambda: embedder(pool("pool", "norm"), "Append(pool, Offset(pool, 4))", 26),
    "bypass": lambda: embedder(pool("pool", "norm"), "Append(pool, Offset(norm, 5))", 19),
    "no-pooling": lambda: embedder("", "Offset(norm, 7)", 6),
}


def features_of(lengths):
    random = np.random.default_rng(0)
    return [random.standard_normal((length, 4), np.float32) for length in lengths]


def compare(kaldi, folder, network, lengths, *flags):
    write_network(network, str(folder / "0.raw"))
    arguments = ["--use-gpu=no", *flags, folder / "0.raw", write_table(folder / "features", features_of(lengths))]
    kaldi("nnet3-xvector-compute", *arguments, f"ark:{folder}/kaldi")
    succeed("xvector-compute", *arguments, f"ark:{folder}/ours")
    ours, theirs = (dict(read_table(f"ark:{folder}/{name}", VECTOR)) for name in ("ours", "kaldi"))
    assert list(ours) == list(theirs)
    assert max(relative_error(ours[key], expected) for key, expected in theirs.items()) < 1e-4


@pytest.mark.parametrize("name", CUT | WHOLE)
def test_networks(kaldi, tmp_path, name):
    lengths = [31, 3, 1700 if name in CUT else 100, 64, 23]
    compare(kaldi, tmp_path, (CUT | WHOLE)[name](), lengths, "--min-chunk-size=22")


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--chunk-size=60 --min-chunk-size=25 --cache-capacity=3",
        "--chunk-size=60 --min-chunk-size=25 --pad-input=false",
        "--chunk-size=11 --min-chunk-size=11",  # more chunks than a tile takes
    ],
)
def test_chunks(kaldi, tmp_path, flags):
    compare(kaldi, tmp_path, CUT["usual"](), [130, 0, 20, 85, 60, 2007], *flags.split())


def embeddings(network, backend, lengths, read_ahead=True):
    extractor = xvectors.XvectorExtractor(network, xvectors.XvectorOptions(min_chunk_size=22))
    utterances = [Utterance(str(number), features) for number, features in enumerate(features_of(lengths))]
    return np.array([vector for _, vector in extractor.compute(backend, utterances, read_ahead)])


@pytest.mark.parametrize("read_ahead", [True, False])
@pytest.mark.parametrize("name", [*CUT, "no-pooling"])
def test_different_lengths_share_a_few_programs(monkeypatch, name, read_ahead):
    graphs, lower = [], xvectors.lower
    monkeypatch.setattr(xvectors, "lower", lambda graph: graphs.append(graph) or lower(graph))
    assert len(embeddings((CUT | WHOLE)[name](), ReferenceBackend(), range(30, 230, 5), read_ahead)) == 40
    assert 1 <= len(graphs) <= 3


@pytest.mark.parametrize("name", CUT)
def test_a_tile_may_end_at_any_frame_of_a_chunk(name):
    network, lengths, small_tiles = CUT[name](), range(30, 180), ReferenceBackend()
    small_tiles.batch_frames = 1
    expected = embeddings(network, ReferenceBackend(), lengths, read_ahead=False)
    np.testing.assert_allclose(embeddings(network, small_tiles, lengths), expected, atol=1e-4)


@pytest.mark.parametrize("name", BACKENDS[1:])
def test_backends_agree(name):
    lengths = [40, 300, 25]
    actual, expected = (embeddings(CUT["usual"](), own, lengths) for own in (make_backend(name), ReferenceBackend()))
    assert relative_error(actual, expected) < 2e-5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--min-chunk-size=2", "utterance 'key001', in a chunk of 5 frames"),
        ("--chunk-size=0", "--chunk-size must be positive"),
        ("--pad-input=false --chunk-size=50", "would leave out every chunk"),
        ("--pad-input=false", "no utterance to compute (2 failed)"),
    ],
)
def test_errors_leave_the_output_alone(tmp_path, capsys, flags, cause):
    write_network(CUT["usual"](), str(tmp_path / "0.raw"))
    features, output = write_table(tmp_path / "features", features_of([50, 5])), tmp_path / "output"
    output.write_text("earlier")
    assert run(["xvector-compute", "--use-gpu=no", *flags.split(), f"{tmp_path}/0.raw", features, f"ark:{output}"])
    assert cause in capsys.readouterr().err
    assert output.read_text() == "earlier"
