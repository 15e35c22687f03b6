import shutil
from pathlib import Path

import numpy as np
import pytest

from nnet.cli.main import run
from nnet.data.examples import EXAMPLE
from nnet.data.shuffling import sampled
from nnet.io.codecs import MATRIX
from nnet.io.tables import read_table
from tests.io.tables import FIXTURES, write_table

GET = "get-egs --num-pdfs=7"
DENSE = "get-egs-dense-targets"
SIMPLE = "get-egs-simple"
INPUTS = "ark:matrices.ark ark:posteriors.ark"


@pytest.fixture(autouse=True)
def among_fixtures(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    keys = list(dict(read_table("ark:egs.ark", EXAMPLE)))[1:]
    Path("weights").write_text("".join(f"{key} {number / 3}\n" for number, key in enumerate(keys)))
    Path("names").write_text("".join(f"{key} output-{number % 2}\n" for number, key in enumerate(keys)))
    ivectors = [(key, matrix[:1]) for key, matrix in read_table("ark:matrices.ark", MATRIX)]
    write_table("ark:ivectors", MATRIX, ivectors[:1] + ivectors[2:])
    write_table("ark:short", MATRIX, [(key, matrix[1:, :2]) for key, matrix in read_table("ark:matrices.ark", MATRIX)])
    Path("classes").write_text("b rows=1 dim=4 [ 3 1 ] \n\na rows=2 dim=4 [ 0 0.5 2 0.5 ] dim=4 [ ] \n")


def output_of(command):
    assert run([*command.split(), "ark:out"]) == 0
    return Path("out").read_bytes()


def examples_of(command):
    output_of(command)
    return list(read_table("ark:out", EXAMPLE))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"{GET} --left-context=3 --right-context=2 --num-frames=4 {INPUTS}", "egs.ark"),
        ("shuffle-egs --srand=-5 ark:egs.ark", "shuffled.ark"),
        ("merge-egs --minibatch-size=1:4 ark:egs.ark", "merged.ark"),
        ("copy-egs --frame=2 --left-context=1 --frame-shift=-1 ark:egs.ark", "trimmed.ark"),
    ],
)
def test_fixtures(command, expected):
    assert output_of(command) == Path(expected).read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        f"{GET} --num-frames=2 {INPUTS}",
        f"{GET} --num-frames=-1 --left-context=1 --left-context-initial=130 --compress=false {INPUTS}",
        f"{GET} --num-frames=4 --left-context=5 --left-context-initial=0 --right-context-final=7 {INPUTS}",
        f"{GET} --num-frames=8 --num-frames-overlap=4 {INPUTS}",
        f"{GET} --num-frames=4 --online-ivectors=ark:ivectors --online-ivector-period=10 {INPUTS}",
        f"{GET} --num-frames=4 --ivectors=ark:ivectors --length-tolerance=15 --compress=false {INPUTS}",
        f"{GET} --num-frames=4 --left-context=4 --right-context-final=1 ark:CM.ark ark:posteriors.ark",
        f"{GET} --num-frames=4 --left-context=3 --compress=false ark:CM.ark ark:posteriors.ark",
        f"{GET} --num-frames=2 --left-context=3 ark:CM2.ark ark:posteriors.txt",
        f"{GET} --num-frames=2 --right-context=9 ark:CM3.ark ark,s,cs:posteriors.ark",
        f"{DENSE} --num-frames=4 --left-context=3 --right-context-final=9 ark:matrices.ark ark:CM.ark",
        f"{DENSE} --num-frames=-1 --num-targets=2 ark:CM.ark ark:short",
        f"{DENSE} --num-frames=8 --num-frames-overlap=4 --compress=false ark:matrices.ark ark:short",
        f"{DENSE} --num-frames=4 --targets-length-tolerance=20 --frame-subsampling-factor=2 ark:CM2.ark ark:short",
        f"{DENSE} --num-frames=2 --ivectors=ark:ivectors ark:matrices.ark ark:CM3.ark",
        f"{SIMPLE} input=ark:CM.ark",
        f"{SIMPLE} z=ark:matrices.ark ivector=ark:ivectors 100%=ark:CM2.ark output=ark,o:CM3.ark",
        f"{SIMPLE} output=ark:classes input=ark:CM.ark",
        "subset-egs ark:egs.ark",
        "subset-egs --n=9 --srand=3 ark:egs.txt",
        "subset-egs --n=4 ark:egs.ark",
        "subset-egs --n=1 ark:egs.ark",
        "subset-egs --n=0 ark:egs.ark",
        "subset-egs --n=3 --randomize-order=false ark:egs.ark",
        "copy-egs ark:egs.txt",
        "copy-egs --keep-proportion=2 --frame-shift=200 ark:egs.ark",
        "copy-egs --frame=0 --left-context=0 --right-context=0 ark:egs.ark",
        "copy-egs --frame=3 ark:egs.txt",
        "copy-egs --left-context=9 --right-context=1 ark:egs.ark",
        "copy-egs --weights=ark:weights --outputs=ark:names ark:egs.ark",
        "copy-egs --weights=ark:weights --outputs=ark:names --frame=1 ark:egs.ark",
        "shuffle-egs ark:merged.ark",
        "merge-egs --minibatch-size=4,2 --compress ark:egs.ark",
        "merge-egs --minibatch-size=5=9/10=3:5 --discard-partial-minibatches=true ark:egs.txt",
        "merge-egs --minibatch-size=2 ark:merged.ark",
    ],
)
def test_kaldis_bytes(command, kaldi):
    name, *arguments = command.split()
    assert output_of(command) == kaldi(f"nnet3-{name}", *arguments, "ark:-").stdout


@pytest.mark.parametrize("count", [2, 1000, 1001, 65536])
def test_shuffling_and_sampling_give_kaldis_order(count, kaldi):
    example = Path("trimmed.ark").read_bytes().split(b" ", 1)[1].split(b"</Nnet3Eg> ")[0] + b"</Nnet3Eg> "
    Path("many").write_bytes(b"".join(b"%d %b" % (number, example) for number in range(count)))
    expected = kaldi("nnet3-shuffle-egs", "--srand=7", "ark:many", "ark:-").stdout
    assert output_of("shuffle-egs --srand=7 ark:many") == expected
    assert output_of("subset-egs --n=50 ark:many") == kaldi("nnet3-subset-egs", "--n=50", "ark:many", "ark:-").stdout


def test_simple_examples_from_sparse_tables_and_ranges(kaldi):
    kaldi("post-to-smat", "--dim=7", "ark:posteriors.ark", "ark,scp:sparse,sparse.scp")
    kaldi("copy-feats", "--compress", "ark:matrices.ark", "ark,scp:dense,dense.scp")
    Path("ranges").write_text(Path("dense.scp").read_text().replace("\n", "[1:2,0:1]\n"))
    tables = "input=scp:ranges output=ark:sparse again=scp:sparse.scp"
    assert output_of(f"{SIMPLE} {tables}") == kaldi("nnet3-get-egs-simple", *tables.split(), "ark:-").stdout


def test_a_windows_text_table_gives_the_same_examples():
    Path("windows").write_bytes(b"\xef\xbb\xbf" + Path("classes").read_bytes().replace(b"\n", b"\r\n"))
    assert output_of(f"{SIMPLE} output=ark:windows") == output_of(f"{SIMPLE} output=ark:classes")


def test_a_subset_is_uniform():
    counts = np.bincount([item for seed in range(-300, 300) for item in sampled(range(10), 3, seed * 7919)[0]])
    assert np.abs(counts - 180).max() < 45


@pytest.mark.parametrize(
    "command",
    [
        f"{GET} --num-frames=3 {INPUTS}",
        "shuffle-egs --buffer-size=4 ark:egs.ark",
        "subset-egs --n=3 --randomize-order=false ark:egs.ark",
        "copy-egs --keep-proportion=0.5 ark:egs.ark",
        "copy-egs --frame=random ark:egs.ark",
        "copy-egs --random ark:egs.ark ark:other",
    ],
)
def test_the_seed_decides(command):
    first = output_of(f"{command} --srand=1")
    assert output_of(f"{command} --srand=1") == first
    assert any(output_of(f"{command} --srand={seed}") != first for seed in (-1, 2, 3))


def test_a_buffered_shuffle_and_a_split_lose_nothing():
    keys = [key for key, _ in read_table("ark:egs.ark", EXAMPLE)]
    assert sorted(dict(examples_of("shuffle-egs --buffer-size=4 ark:egs.ark"))) == sorted(keys)
    assert list(dict(examples_of("copy-egs ark:egs.ark ark:first"))) == keys[1::2]
    assert list(dict(read_table("ark:first", EXAMPLE))) == keys[::2]


def test_subsampled_labels_are_taken_in_order_and_missing_ones_are_empty():
    Path("labels").write_text("a [ 0 1 ] [ 1 1 ] [ 2 1 ]\n")
    examples = examples_of(f"{GET} --num-frames=5 --frame-subsampling-factor=3 ark:matrices.ark ark:labels")
    assert [key for key, _ in examples] == ["a-0", "a-6"]
    assert [example.io[1].indexes[:, 1].tolist() for _, example in examples] == [[0, 3], [0, 3]]
    assert np.array_equal(
        np.vstack([example.io[1].dense() for _, example in examples]), np.eye(4, 7) * (np.arange(7) < 3)
    )


def test_merging_drops_nothing_unless_told_to(capsys):
    assert [key for key, _ in examples_of("merge-egs ark:egs.ark")] == ["merged-0-9"]
    assert "WARNING" not in capsys.readouterr().err
    assert [key for key, _ in examples_of("merge-egs --minibatch-size=7 ark:egs.ark")] == ["merged-0-7"]
    assert "Dropped 2 of 9 examples" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"get-egs {INPUTS}", "--num-pdfs"),
        (f"get-egs --num-pdfs=2 {INPUTS}", "utterance 'a': the label"),
        (f"{GET} --num-frames=99 {INPUTS}", "no example was made"),
        (f"{GET} --num-frames=8,0 {INPUTS}", "--num-frames=8,0"),
        (f"{GET} --num-frames=4 --num-frames-overlap=4 {INPUTS}", "must be less"),
        (f"{GET} --compress=false ark:nan ark:posteriors.ark", "utterance 'b': the features hold NaN"),
        (f"{DENSE} --num-targets=9 ark:matrices.ark ark:short", "utterance 'a': the targets have dimension 2"),
        (f"{DENSE} ark:matrices.ark ark:nan", "utterance 'b': the targets hold NaN"),
        (f"{DENSE} ark:matrices.ark ark:posteriors.ark", "expected a binary matrix"),
        (f"{SIMPLE} ark:matrices.ark", "NAME=RSPECIFIER"),
        (f"{SIMPLE} input=matrices.ark", "not a table specifier"),
        (f"{SIMPLE} input=ark:CM.ark input=ark:CM2.ark", "two tables are named 'input'"),
        (f"{SIMPLE} input=ark:CM.ark output=ark:empty", "no example was made"),
        (f"{SIMPLE} input=ark:nan", "nan: key 'b': the matrix holds NaN"),
        (f"{SIMPLE} input=ark:no-rows", "this is 0 x 0"),
        (f"{SIMPLE} input=ark:outside", "the label 4 is outside"),
        (f"{SIMPLE} input=ark:cut-sparse", "truncated inside a sparse matrix"),
        ("subset-egs --n=2 ark:cut", "cut: key 'grüß-16'"),
        ("subset-egs ark:empty", "no examples"),
        ("subset-egs --n=-1 ark:egs.ark", "--n"),
        ("copy-egs ark:cut", "cut: key 'grüß-16'"),
        ("copy-egs ark:matrices.ark", "expected <Nnet3Eg>"),
        ("copy-egs --frame=0 ark:merged.ark", "already merged"),
        ("copy-egs --frame=first ark:egs.ark", "--frame=first"),
        ("copy-egs --frame=50 ark:egs.ark", "no example was written"),
        ("shuffle-egs ark:cut", "cut: key 'grüß-16'"),
        ("shuffle-egs ark:empty", "no examples"),
        ("merge-egs --minibatch-size=2 ark:cut", "cut: key 'grüß-16'"),
        ("merge-egs --minibatch-size=64 ark:egs.ark", "drops all 9 examples"),
    ],
)
def test_bad_input_gives_one_error_and_leaves_the_output(command, message, capsys):
    Path("cut").write_bytes(Path("egs.ark").read_bytes()[:-30])
    Path("nan").write_text("b [ 1\n 2\n nan\n 4 ]\n")
    Path("no-rows").write_text("a [ ]\n")
    Path("outside").write_text("a rows=1 dim=4 [ 4 1 ]\n")
    Path("cut-sparse").write_bytes(b"a \0BSM \4\2\0\0\0SV \4\7\0\0\0\4\0\0\0\0SV ")
    Path("empty").touch()
    Path("out").write_text("old")
    assert run([*command.split(), "ark:out"]) == 1
    (error,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("ERROR (")]
    assert message in error
    assert Path("out").read_text() == "old"
