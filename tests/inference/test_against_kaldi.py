"""nnet-compute beside nnet3-compute, on seeded random networks."""

import numpy as np
import pytest

from nnet.io.codecs import MATRIX, VECTOR
from nnet.model.files import read_model, write_network
from tests.model.kaldi_models import FIXTURES
from tests.random_data import network_of, read_matrices, relative_error, succeed, write_table
from tests.random_networks import random_network

LENGTHS = [1, 2, 3, 7, 49, 50, 51, 130]


def compare(kaldi, folder, model, features, *flags):
    arguments = ["--use-gpu=no", *flags, model, write_table(folder / "feats", features)]
    kaldi("nnet3-compute", *arguments, f"ark:{folder}/kaldi")
    succeed("compute", *arguments, f"ark:{folder}/ours")
    ours, theirs = read_matrices(folder / "ours"), read_matrices(folder / "kaldi")
    assert list(ours) == list(theirs)
    assert len(ours) == len(features)
    for key, matrix in ours.items():
        assert np.array_equal(matrix, theirs[key]) or relative_error(matrix, theirs[key]) < 1e-4, key


def case(folder, seed, lengths=LENGTHS, **switches):
    network = network_of(random_network(seed, **switches).config, seed, statistics=True)
    write_network(network, str(folder / "model"))
    random = np.random.default_rng(seed)
    return network, random, [random.standard_normal((length, network.dim("input")), np.float32) for length in lengths]


# Kaldi cannot compute seeds 0 and 15: it finds too little context for their Switch. It can compute 117, given the
# extra context drawn for it. 46 and 104 have a Const under optional convolution offsets.
@pytest.mark.parametrize("seed", [*range(1, 15), *range(16, 24), 46, 104, 117])
def test_any_chunk_size_and_subsampling(kaldi, tmp_path, seed):
    _, random, features = case(tmp_path, seed, chunk_dependent=seed % 2 == 0)
    choices = {
        "frames-per-chunk": [1, 7, 50, 1000],
        "frame-subsampling-factor": [1, 1, 2, 3, 4],
        "extra-left-context": [0, 0, 5],
        "extra-right-context": [0, 0, 3],
        "extra-left-context-initial": [-1, 0, 2],
        "extra-right-context-final": [-1, 0, 7],
    }
    flags = [f"--{name}={random.choice(values)}" for name, values in choices.items()]
    compare(kaldi, tmp_path, tmp_path / "model", features, *flags)


@pytest.mark.parametrize("seed", [30, 31, 33])
@pytest.mark.parametrize("subsampling", [1, 3])
def test_utterances_across_tiles(kaldi, tmp_path, seed, subsampling):
    _, _, features = case(tmp_path, seed, [700, 1, 4000, 833, 1535, 2], chunk_dependent=False)
    compare(kaldi, tmp_path, tmp_path / "model", features, f"--frame-subsampling-factor={subsampling}")


@pytest.mark.parametrize("seed", range(40, 44))
@pytest.mark.parametrize("kind", ["utterance", "speaker", "online"])
def test_ivectors(kaldi, tmp_path, seed, kind):
    network, random, features = case(tmp_path, seed, ivector=True, chunk_dependent=seed % 2 == 0)
    rows = [(-(-len(matrix) // 10),) if kind == "online" else () for matrix in features]
    ivectors = [random.standard_normal((*own, network.dim("ivector")), np.float32) for own in rows]
    table = write_table(tmp_path / "ivectors", ivectors, MATRIX if kind == "online" else VECTOR)
    (tmp_path / "utt2spk").write_text("".join(f"key{number:03} key{number // 3:03}\n" for number in range(len(rows))))
    flags = {
        "utterance": [f"--ivectors={table}"],
        "speaker": [f"--ivectors={table}", f"--utt2spk=ark:{tmp_path}/utt2spk"],
        "online": [f"--online-ivectors={table}", "--online-ivector-period=10", "--frame-subsampling-factor=3"],
    }
    compare(kaldi, tmp_path, tmp_path / "model", features, *flags[kind])


@pytest.mark.parametrize("flags", ["", "--use-priors", "--use-priors --acoustic-scale=0.1 --apply-exp"])
def test_a_model_with_priors(kaldi, tmp_path, flags):
    network, random = read_model(str(FIXTURES / "hmm.mdl")).network, np.random.default_rng(0)
    (tmp_path / "counts").write_text(f"[ {' '.join(map(str, random.uniform(1, 9, network.dim('output'))))} ]\n")
    kaldi("nnet3-am-adjust-priors", FIXTURES / "hmm.mdl", tmp_path / "counts", tmp_path / "model")
    features = [random.standard_normal((20, network.dim("input")), np.float32)]
    compare(kaldi, tmp_path, tmp_path / "model", features, *flags.split())
