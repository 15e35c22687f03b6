"""nnet-get-text-egs and nnet-generate."""

from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from nnet.data.examples import EXAMPLE, Example, ExampleIo
from nnet.io.tables import read_table
from nnet.model.files import read_model, write_network
from tests.cli.outcomes import the_error
from tests.random_data import network_of, parameters_of, read_matrices, relative_error, succeed, write_examples
from tests.sequence_networks import DECODERS, LETTERS, PHONES, sequence_config

GET_EGS = ("get-text-egs", "letters", "phones", "source", "target", "ark:egs")
GENERATE = ("generate", "--use-gpu=no", "--num-threads=1")
FILES = ("model", "letters", "phones", "source", "out")


@pytest.fixture(autouse=True)
def in_prepared_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LETTERS.write("letters")
    PHONES.write("phones")
    write_network(network_of(sequence_config(*DECODERS["plain"])), "model")
    Path("source").write_text("one a b c\none c\n")
    Path("target").write_text("one X Y X X\none\n")


def test_examples_hold_the_source_the_previous_symbols_and_padded_targets():
    succeed(*GET_EGS[:1], "--pad-to-multiple=3", *GET_EGS[1:])
    keys, examples = zip(*read_table("ark:egs", EXAMPLE), strict=True)
    assert keys == ("one", "one")
    source, previous, output = examples[0].io
    assert (source.name, source.dense().T.tolist()) == ("source", [[1, 2, 3]])
    assert (previous.name, previous.dense().T.tolist()) == ("input", [[1, 3, 4, 3, 3, 2]])
    assert output.dense().tolist() == [*np.eye(5)[[3, 4, 3, 3, 2]].tolist(), [0] * 5]
    assert output.indexes.tolist() == [[0, t, 0] for t in range(6)]
    assert examples[1].io[2].dense().sum(1).tolist() == [1, 0, 0]


def test_kaldi_reads_the_examples(kaldi):
    succeed(*GET_EGS)
    assert kaldi("nnet3-copy-egs", "ark:egs", "ark:-").stdout == Path("egs").read_bytes()


def test_a_bom_crlf_and_blank_lines_change_nothing():
    succeed(*GET_EGS)
    clean = Path("egs").read_bytes()
    Path("source").write_bytes(b"\xef\xbb\xbfone a b c\r\n\r\none c")
    succeed(*GET_EGS)
    assert Path("egs").read_bytes() == clean


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("source", "one a\n\none a d\n", "source: line 3: the symbol 'd' is not in letters"),
        ("target", "one X\none Z\n", "target: line 2: the symbol 'Z' is not in phones"),
        ("source", "one a\none\n", "source: line 2: the key 'one' is followed by no symbols"),
        ("source", "\n", "source holds no text"),
        ("target", "one X\ntwo X\n", "target: line 2: the key is 'two', but it is 'one' at source: line 2"),
        ("target", "one X\n", "source: line 2: target ends before 'one'"),
        ("source", "one a\n", "target: line 2: source ends before 'one'"),
        ("target", "one X\none X </s>\n", "target: line 2: <s> and </s> are added"),
        ("phones", "X 0\nY 1\n", "the symbol '<s>' is not in phones"),
    ],
)
def test_bad_texts(capfd, name, text, message):
    Path(name).write_text(text)
    Path("egs").write_text("earlier")
    assert message in the_error(capfd, *GET_EGS)
    assert Path("egs").read_text() == "earlier"


@pytest.mark.parametrize("kind", ["plain", "Kaldi's cell"])
def test_a_ragged_minibatch_trains_as_its_padded_sequences_would_alone(kind):
    """In gradient mode, the changes of single steps from one model add up."""
    network = network_of(sequence_config(*DECODERS[kind]))
    for component in network.updatable_components.values():
        component.is_gradient, component.learning_rate = True, 0.1
    write_network(network, "model")
    Path("source").write_text("one a b\ntwo c a a b\n")
    Path("target").write_text("one X Y X X\ntwo Y\n")

    def examples(multiple):
        succeed(*GET_EGS[:1], f"--pad-to-multiple={multiple}", *GET_EGS[1:])
        return [example for _, example in read_table("ark:egs", EXAMPLE)]

    def change(example):
        succeed("train", *GENERATE[1:], "--max-param-change=0", "model", write_examples("egs", [example]), "trained")
        return parameters_of("trained") - parameters_of("model")

    joined = [
        ExampleIo(one.name, np.r_[one.indexes, two.indexes + np.int32([1, 0, 0])], np.r_[one.dense(), two.dense()])
        for one, two in zip(*(example.io for example in examples(1)), strict=True)
    ]
    assert relative_error(change(Example(joined)), sum(map(change, examples(4)))) < 1e-4


def test_a_trained_model_spells_words_that_it_has_not_seen():
    """a is X, b is Y, and c is silent."""
    words = ["".join(letters) for letters in product("abc", repeat=4)]
    lines = [" ".join([word, *word.translate(str.maketrans("ab", "XY", "c"))]) for word in words]
    Path("source").write_text("".join(f"{word} {' '.join(word)}\n" for at, word in enumerate(words) if at % 8))
    Path("target").write_text("".join(f"{line}\n" for at, line in enumerate(lines) if at % 8))
    succeed(*GET_EGS[:1], "--pad-to-multiple=5", *GET_EGS[1:])
    rates = "--initial-learning-rate=0.02", "--final-learning-rate=0.005", "--max-param-change=0.5"
    succeed("fit", *GENERATE[1:], *rates, "--num-epochs=60", "--minibatch-size=14", "model", "ark:egs", "fit")
    Path("source").write_text("".join(f"{word} {' '.join(word)}\n" for word in words[8::8]))
    succeed(*GENERATE, "fit/final.raw", *FILES[1:])
    assert len(set(Path("out").read_text().splitlines()) & set(lines[8::8])) >= 9


def test_weights_as_a_table_and_a_picture_in_which_symbols_stay_text():
    Path("letters").write_text('<eps> 0\n<b>&amp; 1\n"é\x01 2\nc 3\n')
    Path("source").write_text('</svg> <b>&amp; "é\x01 c\nshort c\n')
    outputs = "--attention=ark:weights", "--attention-picture=picture", "--scores=scores"
    succeed(*GENERATE, "--min-length=2", "--max-length=2", *outputs, *FILES)
    lines, weights = [line.split() for line in Path("out").read_text().splitlines()], read_matrices("weights")
    assert [(key, len(symbols)) for key, *symbols in lines] == [("</svg>", 2), ("short", 2)]
    assert [(key, own.shape) for key, own in weights.items()] == [("</svg>", (3, 3)), ("short", (3, 1))]
    np.testing.assert_allclose(weights["</svg>"].sum(1), 1, rtol=1e-5)
    assert [float(line.split()[1]) < 0 for line in Path("scores").read_text().splitlines()] == [True, True]
    elements = list(ElementTree.parse("picture").getroot())
    texts = [element.text for element in elements if element.text]
    assert texts[:7] == ["</svg>", "<b>&amp;", '"é\ufffd', "c", *lines[0][1:], "</s>"]
    shades = [float(element.get("fill-opacity")) for element in elements if element.get("fill-opacity")]
    np.testing.assert_allclose(shades[:9], weights["</svg>"].ravel(), atol=1e-3)


def test_generating_in_a_pipe_warns_of_outputs_that_were_cut(nnet):
    result = nnet(*GENERATE, "--min-length=1", "--max-length=1", *FILES[:3], "-", "-", stdin="word a b\n")
    assert result.stdout in (b"word X\n", b"word Y\n")
    assert b"1 outputs reached the limit of --max-length, the first at standard input: line 1" in result.stderr


@pytest.mark.parametrize(
    ("options", "name", "text", "message"),
    [
        ([], "source", "one a\ntwo a d\n", "source: line 2: the symbol 'd' is not in letters"),
        ([], "phones", "<s> 0\n</s> 1\n", "'output' has dimension 5, but phones numbers 2 symbols"),
        ([], "letters", "a 1\nb 2\nc 4\n", "takes whole numbers from -1 to 3, but got 4"),
        (["--attention-node=tops"], "", "", "no node 'tops' that attends (did you mean 'top'?)"),
        (["--min-length=3", "--max-length=2"], "", "", "exceeds --max-length"),
        (["--attention-picture=missing/picture"], "", "", "missing/picture"),
        (["--scores=./out"], "", "", "TEXT-OUT and --scores would both be written to ./out"),
        (["--attention=ark,scp:a,b", "--attention-picture=b"], "", "", "would both be written to b"),
    ],
)
def test_bad_input_to_generate(capfd, options, name, text, message):
    Path(name or "unused").write_text(text)
    Path("out").write_text("earlier")
    assert message in the_error(capfd, *GENERATE, *options, *FILES)
    assert Path("out").read_text() == "earlier"


def test_a_symbol_that_the_network_lacks_is_found_among_others_of_its_length(capfd):
    Path("letters").write_text("a 1\nb 2\nc 4\n")
    Path("source").write_text("one a b\ntwo a c\nthree b b\n")
    assert "source: line 2: component" in the_error(capfd, *GENERATE, *FILES)


def test_outputs_that_are_not_log_probabilities_are_refused(capfd):
    network = read_model("model").network
    output = network.nodes["output"]
    network.nodes["output"] = output._replace(input=output.input._replace(value=2.0))
    write_network(network, "model")
    assert "does not give log-probabilities" in the_error(capfd, *GENERATE, *FILES)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (sequence_config(*DECODERS["no attention"]), "no attention weights to write"),
        ("input-node name=input dim=1\noutput-node name=output input=input", "just the inputs 'source' and 'input'"),
    ],
)
def test_unsuitable_models(capfd, config, message):
    write_network(network_of(config), "model")
    assert message in the_error(capfd, *GENERATE, "--attention=ark:weights", *FILES)
