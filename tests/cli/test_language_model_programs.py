"""nnet-get-lm-egs and nnet-lm-score."""

import select
import subprocess
import sys

import numpy as np
import pytest

from nnet.data.examples import EXAMPLE
from nnet.io.tables import read_table
from nnet.model.files import write_network
from tests.cli.outcomes import messages, the_error
from tests.random_data import network_of, succeed

CONFIG = """
input-node name=input dim=3
component name=lm type=CompositeComponent num-components=3 \
    component1='type=EmbeddingComponent input-dim=3 num-symbols=5 embedding-dim=2' \
    component2='type=AffineComponent input-dim=6 output-dim=5' component3='type=LogSoftmaxComponent dim=5'
component-node name=lm component=lm input=input
output-node name=output input=lm
"""
TEXT = "a b a b\n\nzebra\n"
# Three words of history, then the word, for each sentence of the text.
NGRAMS = [[(-1, -1, 0, 3), (-1, 0, 3, 4), (0, 3, 4, 3), (3, 4, 3, 4), (4, 3, 4, 1)], [(-1, -1, 0, 2), (-1, 0, 2, 1)]]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words").write_text("<s> 0\n</s> 1\n<unk> 2\na 3\nb 4\n")
    (tmp_path / "text").write_text(TEXT)
    write_network(network_of(CONFIG), "model")


def expected_scores(ngrams):
    words, affine, _ = network_of(CONFIG).components["lm"].chain
    ngrams = np.array(ngrams)
    vectors = np.vstack([words.table, [0, 0]])[ngrams[:, :3]].reshape(-1, 6)
    logits = vectors @ affine.weights.T + affine.bias
    return logits[np.arange(len(ngrams)), ngrams[:, 3]] - np.logaddexp.reduce(logits, axis=1)


def test_examples_hold_each_ngram_once():
    orders = []
    for seed in (0, 1):
        succeed(
            "get-lm-egs", "--unknown-word=<unk>", "--ngrams-per-eg=3", f"--srand={seed}", "words", "text", "ark:egs"
        )
        examples = [example.io for _, example in read_table("ark:egs", EXAMPLE)]
        assert [inputs.indexes[:, 1].tolist() for inputs, _ in examples] == [[0, 1, 2], [0, 1, 2], [0]]
        rows = np.vstack([np.c_[inputs.features, output.features.indices] for inputs, output in examples])
        orders.append(list(map(tuple, rows)))
        assert sorted(orders[-1]) == sorted(NGRAMS[0] + NGRAMS[1])
    assert orders[0] != orders[1]


@pytest.mark.parametrize("repeats", [1, 50])
def test_scores_and_perplexity(capfd, tmp_path, repeats):
    (tmp_path / "text").write_text(TEXT * repeats)
    succeed("lm-score", "--unknown-word=<unk>", "--per-word", "model", "words", "text")
    output, log = capfd.readouterr()
    expected = list(map(expected_scores, NGRAMS)) * repeats
    for line, scores in zip(output.splitlines(), expected, strict=True):
        np.testing.assert_allclose(np.array(line.split(), float), [scores.sum(), *scores], atol=1e-4)
    words = messages(log, "Perplexity")[0].split()
    assert (float(words[2]), int(words[4])) == (pytest.approx(np.exp(-np.hstack(expected).mean()), 1e-4), 7 * repeats)


def test_each_line_is_answered_before_the_next_is_sent(checkout_environment):
    command = [sys.executable, "-m", "nnet", "lm-score", "--unknown-word=<unk>", "model", "words"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=checkout_environment()) as process:
        for line, ngrams in zip((b"a b a b\n", b"zebra\n"), NGRAMS, strict=True):
            process.stdin.write(line)
            process.stdin.flush()
            assert select.select([process.stdout], [], [], 120)[0]
            assert float(process.stdout.readline()) == pytest.approx(expected_scores(ngrams).sum(), abs=1e-4)
        assert process.communicate()[0] == b""
    assert process.returncode == 0


@pytest.mark.parametrize(
    "arguments", [("get-lm-egs", "words", "text", "ark:out"), ("lm-score", "model", "words", "text", "out")]
)
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text", TEXT.encode(), "text: line 3: the symbol 'zebra' is not in words"),
        ("text", b"a\n<s> a </s>", "text: line 2: <s> and </s> are added to each line"),
        ("text", b"a\n\xff", "text: line 2 is not UTF-8 text"),
        ("text", b" \n", "text holds no sentences"),
        ("words", b"<s> 0\na 4", "the symbol '</s>' is not in words"),
    ],
)
def test_bad_text(capfd, tmp_path, arguments, name, content, message):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "out").write_text("kept")
    assert message in the_error(capfd, *arguments)
    assert (tmp_path / "out").read_text() == "kept"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("LogSoftmax", "Softmax", "the outputs are not log-probabilities"),
        ("input=lm\n", "input=Append(lm, lm)\n", "the network has 10 outputs, but words has 5 symbols"),
        ("input=input", "input=Offset(input, 1)", "an n-gram model computes each row of 'output' from one row"),
        ("num-symbols=5", "num-symbols=4", "component 'lm/1' takes whole numbers from -1 to 3, but got 4"),
    ],
)
def test_a_model_that_does_not_fit(capfd, old, new, message):
    write_network(network_of(CONFIG.replace(old, new)), "model")
    assert f"model: {message}" in the_error(capfd, "lm-score", "--unknown-word=<unk>", "model", "words", "text")
