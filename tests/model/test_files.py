from pathlib import Path

import numpy as np
import pytest

from nnet.errors import NnetError
from nnet.model.config import build_network
from nnet.model.files import read_model, write_network
from tests.model.kaldi_models import FIXTURES, assert_same_info, our_copy, train_in_kaldi
from tests.random_networks import random_network

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def assert_copies_agree(kaldi, model, folder):
    for binary in (True, False):
        expected = kaldi("nnet3-copy", f"--binary={str(binary).lower()}", model, "-").stdout
        assert our_copy(model, folder / "ours", binary) == expected


def test_a_trained_model_is_copied_and_printed_as_kaldi_did(tmp_path):
    trained = FIXTURES / "trained.raw"
    assert trained.read_bytes() != (FIXTURES / "trained-copy.raw").read_bytes()  # the rounding matters
    assert our_copy(trained, tmp_path / "copy", True) == (FIXTURES / "trained-copy.raw").read_bytes()
    assert our_copy(trained, tmp_path / "copy", False) == (FIXTURES / "trained-copy.txt").read_bytes()
    assert_same_info(trained, (FIXTURES / "trained.info").read_text())


def test_a_text_model_is_copied_as_kaldi_does(kaldi, tmp_path):
    assert_copies_agree(kaldi, FIXTURES / "trained-copy.txt", tmp_path)


def test_singular_values_are_printed_as_kaldi_does(kaldi):
    model = FIXTURES / "trained.raw"
    assert_same_info(model, kaldi("nnet3-info", "--verbose=2", model).stdout.decode(), singular_values=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_agree_with_kaldi(kaldi, tmp_path, seed):
    objective = "quadratic" if seed % 4 == 0 else "linear"
    config = random_network(seed, second_output=seed % 2, ivector=seed % 3 == 0, objective=objective).config
    ours, theirs, trained = tmp_path / "0.ours", tmp_path / "0.raw", tmp_path / "1.raw"
    write_network(build_network(config.splitlines(), seed), str(ours), binary=seed % 2)
    kaldi("nnet3-init", "-", theirs, stdin=config)
    assert ours.read_bytes().lstrip(b"\0B").split(b"\n\n")[0] == theirs.read_bytes()[2:].split(b"\n\n")[0]
    train_in_kaldi(kaldi, ours, trained)
    for model in (theirs, trained):
        assert_copies_agree(kaldi, model, tmp_path)
        assert_same_info(model, kaldi("nnet3-info", model).stdout.decode())


def test_a_benchmark_network_agrees_with_kaldi(kaldi, tmp_path):
    model = tmp_path / "0.raw"
    kaldi("nnet3-init", ROOT / "tools" / "networks" / "cnn-tdnnf.config", model)
    assert our_copy(model, tmp_path / "ours", True) == kaldi("nnet3-copy", model, "-").stdout
    assert_same_info(model, kaldi("nnet3-info", model).stdout.decode())


@pytest.mark.shared
@pytest.mark.parametrize("path", ["digits/xent/final.mdl", "digits/chain/final.mdl", "public-cases/kaldi/final.mdl"])
def test_real_models_agree_with_kaldi(kaldi, tmp_path, path):
    model = SHARED / path
    if not model.exists():
        pytest.skip(f"{path} is absent")
    assert our_copy(model, tmp_path / "ours", True) == kaldi("nnet3-copy", model, "-").stdout
    assert_same_info(model, kaldi("nnet3-info", model).stdout.decode())


@pytest.mark.parametrize("suffix", [".mdl", "-text.mdl"])
@pytest.mark.parametrize(
    ("name", "self_loop_class", "tuples"),
    [("hmm", 0, [[1, 0, 0, 0], [2, 0, 1, 1]]), ("chain", 1, [[1, 0, 0, 1], [2, 0, 2, 3]])],
)
def test_an_mdl_keeps_its_priors_and_transition_model(name, self_loop_class, tuples, suffix):
    network, transitions, priors = read_model(str(FIXTURES / (name + suffix)))
    counts = np.arange(network.dim("output")) + 1
    np.testing.assert_allclose(priors, counts / counts.sum(), rtol=1e-6)
    assert transitions.topology == [([1, 2], [(0, self_loop_class, [(0, 0.75), (1, 0.25)]), (-1, -1, [])])]
    assert transitions.tuples.tolist() == tuples
    np.testing.assert_allclose(np.exp(transitions.log_probabilities[1:]), [0.75, 0.25] * 2, rtol=1e-6)


def test_a_raw_model_has_no_priors():
    assert read_model(str(FIXTURES / "trained.raw"))[1:] == (None, None)


def test_a_text_model_may_have_a_bom_and_crlf(tmp_path):
    clean, windows = FIXTURES / "trained-copy.txt", tmp_path / "windows.txt"
    windows.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n"))
    assert our_copy(windows, tmp_path / "a", True) == our_copy(clean, tmp_path / "b", True)


@pytest.mark.parametrize("name", ["trained.raw", "trained-copy.txt", "chain.mdl", "chain-text.mdl"])
def test_a_truncated_model_is_an_error_that_names_the_file(tmp_path, name):
    data = (FIXTURES / name).read_bytes()
    for length in np.linspace(0, len(data) - 4, 25).astype(int):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(NnetError, match="cut"):
            read_model(str(tmp_path / "cut"))


def test_an_unknown_component_is_named(tmp_path):
    data = (FIXTURES / "trained.raw").read_bytes()
    (tmp_path / "model").write_bytes(data.replace(b"TanhComponent>", b"WaveletComponent>"))
    with pytest.raises(NnetError, match=r"component 'tested\d+': unknown component type 'WaveletComponent'"):
        read_model(str(tmp_path / "model"))
