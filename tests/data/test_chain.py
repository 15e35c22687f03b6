"""Chain examples and FSTs, against the files that Kaldi wrote."""

import struct

import numpy as np
import pytest

from nnet.data.examples import CHAIN_EXAMPLE, EXAMPLE
from nnet.data.merging import merge
from nnet.data.records import pack, record_codec, unpack
from nnet.data.trellis import trellis_of
from nnet.errors import NnetError
from nnet.io.fst import arcs_of, format_fst, parse_fst, read_fst_file
from nnet.io.tables import TableWriter, read_table
from tests.chain_data import FIXTURES, KINDS, PDFS, forward_backward, random_chain_example
from tests.conftest import ROOT
from tests.io.tables import FIXTURES as TABLES

PUBLIC_EXAMPLES = ROOT.parent / "shared" / "public-cases" / "kaldi" / "aishell_test.cegs"


def examples_in(path, codec=CHAIN_EXAMPLE):
    return [example for _, example in read_table(f"ark:{path}", codec)]


def rewritten(source, target, codec, options="ark"):
    with TableWriter(f"{options}:{target}", codec) as writer:
        for key, example in read_table(f"ark:{source}", codec):
            writer.write(key, example)
    return target.read_bytes()


@pytest.mark.parametrize("codec", [CHAIN_EXAMPLE, record_codec(CHAIN_EXAMPLE)], ids=["parsed", "packed"])
@pytest.mark.parametrize("kind", KINDS)
def test_both_forms_are_written_as_kaldi_writes_them(tmp_path, kind, codec):
    for name in (f"{kind}.cegs", f"{kind}.merged.cegs"):
        assert rewritten(FIXTURES / name, tmp_path / "out", codec) == (FIXTURES / name).read_bytes()
    text = (FIXTURES / f"{kind}.txt").read_bytes()
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n"))
    for source in (FIXTURES / f"{kind}.cegs", FIXTURES / f"{kind}.txt", tmp_path / "windows"):
        assert rewritten(source, tmp_path / "out", codec, "ark,t") == text


@pytest.mark.parametrize("options", ["ark", "ark,t"])
@pytest.mark.parametrize("kind", KINDS)
def test_merging_gives_what_kaldi_gives(tmp_path, kind, options):
    records = examples_in(FIXTURES / f"{kind}.cegs", record_codec(CHAIN_EXAMPLE))
    with TableWriter(f"{options}:{tmp_path}/merged", CHAIN_EXAMPLE) as writer:
        writer.write("key", merge([pack(merge(records[:2])), pack(merge(records[2:4]))]))
    ours, theirs = (examples_in(path)[0].io for path in (tmp_path / "merged", FIXTURES / f"{kind}.merged.cegs"))
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(own.indexes, other.indexes)
    ours, theirs = ours[1].features, theirs[1].features
    np.testing.assert_allclose(ours.derivative_weights, theirs.derivative_weights, rtol=1e-6)
    scores = np.random.default_rng(0).standard_normal((len(ours) // len(ours.fsts), PDFS))
    for own, other in zip(ours.fsts, theirs.fsts, strict=True):
        np.testing.assert_allclose(forward_backward(own, scores)[1], forward_backward(other, scores)[1], atol=1e-5)


def test_only_examples_of_one_kind_share_a_minibatch():
    random = np.random.default_rng(0)
    structures = [pack(random_chain_example(random, kind))[0].structure for kind in KINDS * 2]
    assert structures[0] == structures[2] != structures[1] == structures[3]


def test_older_forms_of_derivative_weights(tmp_path):
    data = (FIXTURES / "constrained.cegs").read_bytes()
    head = data[: data.index(b"<DW2>")]
    as_bytes = b"<DW> \x01" + struct.pack("<i", 6) + bytes([0, 51, 255, 255, 255, 102])
    for stored, expected in ((as_bytes, [0, 0.2, 1, 1, 1, 0.4]), (b"", [])):
        (tmp_path / "old").write_bytes(head + stored + b"</NnetChainSup> </Nnet3ChainEg> ")
        assert examples_in(tmp_path / "old")[0].io[1].features.derivative_weights == pytest.approx(expected)


def test_each_kind_of_example_is_refused_where_the_other_is_needed():
    with pytest.raises(NnetError, match="this is a chain example"):
        examples_in(FIXTURES / "constrained.cegs", EXAMPLE)
    with pytest.raises(NnetError, match="this is an ordinary example"):
        examples_in(TABLES / "egs.ark")


@pytest.mark.parametrize("name", ["constrained.merged.cegs", "end-to-end.cegs", "end-to-end.txt", "den.fst"])
def test_damage_gives_an_error_or_valid_tables(tmp_path, name):
    data, random, errors = (FIXTURES / name).read_bytes(), np.random.default_rng(0), 0
    for trial in range(100):
        damaged, place = bytearray(data), random.integers(max(data.find(b"<NumOutputs>"), 0), min(len(data), 7000))
        damaged[place : None if trial % 5 == 0 else place + 1] = bytes([random.integers(256)])
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            if name == "den.fst":
                arcs, firsts = arcs_of([read_fst_file(str(tmp_path / "damaged"))])
                assert arcs.targets.max() < firsts[-1]
                continue
            for record in examples_in(tmp_path / "damaged", record_codec(CHAIN_EXAMPLE)):
                supervision = unpack(record).io[1].features
                trellis = supervision.trellis
                assert trellis.moves.columns.max() < supervision.columns
                assert trellis.moves.targets.max() < trellis.most_states
        except NnetError:
            errors += 1
    assert errors > 20


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("0 1 1 1;1 2 10 10;2", "label 10, outside the range 1 to 9"),
        ("0 1 0 0;1 2 1 1;2", "label 0"),
        ("0 1 1 1;1", "do not all have 1 x 2 frames"),
        ("0 1 1 1;1 2 1 1;1;2", "do not all have 1 x 2 frames"),
        ("0 1 1 1;1 2 1 1;0 2 1 1;2", "must belong to one frame"),
        ("0 1 1 1;1 2 1 1;2 1 1 1;2", "must belong to one frame"),
        ("1 0 1 1;0 2 1 1;2", "must start in state 0"),
        ("0 1 1 1 nan;1 2 1 1;2", "NaN"),
        ("0 1 1;1", "expected an arc or a final state"),
    ],
)
def test_wrong_constrained_supervision(lines, message):
    with pytest.raises(NnetError, match=message):
        trellis_of([parse_fst(lines.replace(";", "\n").encode())], False, 2, 1, PDFS)


def test_a_denominator_graph_as_text(tmp_path):
    fst = read_fst_file(str(FIXTURES / "den.fst"))
    (tmp_path / "den.txt").write_bytes(format_fst(fst))
    assert read_fst_file(str(tmp_path / "den.txt")) == fst


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"0\t1\t3\t0.69\n1\t1\t2\t1.2\n", "line 1 of the FST: expected an arc or a final state"),
        (b"0 1 3 3\r\n\r\n1 x 2 2 0.5\r\n", "line 3 of the FST: .* found '1 x 2 2 0.5'"),
        ((FIXTURES / "den.fst").read_bytes().replace(b"\6\0\0\0vector", b"\5\0\0\0const"), "fstconvert"),
    ],
    ids=["acceptor", "word", "const"],
)
def test_a_denominator_graph_in_another_form_is_refused(tmp_path, content, message):
    (tmp_path / "den").write_bytes(content)
    with pytest.raises(NnetError, match=message):
        read_fst_file(str(tmp_path / "den"))


@pytest.mark.shared
@pytest.mark.skipif(not PUBLIC_EXAMPLES.exists(), reason="the public cases are absent")
def test_examples_from_a_real_system():
    supervisions = [example.io[1].features for example in examples_in(PUBLIC_EXAMPLES)]
    assert [(own.columns, own.trellis.layers == own.frames) for own in supervisions] == [(4336, True)] * 2
