"""Models from other projects, which are kept outside this one, beside nnet3-compute."""

import numpy as np
import pytest

from nnet.io.codecs import MATRIX
from nnet.io.tables import read_table
from nnet.model.files import read_model
from tests.conftest import ROOT
from tests.inference.test_against_kaldi import compare
from tests.random_data import write_table

CASES = ROOT.parent / "shared" / "public-cases"
MODELS = [path for pattern in ("*/*/*.raw*", "*/*/*.mdl") for path in sorted(CASES.glob(pattern))]

pytestmark = [pytest.mark.shared, pytest.mark.skipif(not MODELS, reason="the public cases are not here")]


@pytest.mark.parametrize("model", MODELS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_small_models(kaldi, tmp_path, model):
    (table,) = (path for path in model.parent.iterdir() if path.name in ("input.ark", "feat.ark.txt"))
    factor = model.with_name("subsampling")
    flags = [f"--frame-subsampling-factor={factor.read_text().strip()}"] if factor.exists() else []
    compare(kaldi, tmp_path, model, [matrix for _, matrix in read_table(f"ark:{table}", MATRIX)], *flags)


def test_a_trained_acoustic_model(kaldi, tmp_path):
    model, random = CASES / "kaldi" / "final.mdl", np.random.default_rng(0)
    network, flags = read_model(str(model)).network, ["--frame-subsampling-factor=3"]
    features = [random.standard_normal((length, network.dim("input")), np.float32) for length in (1, 170)]
    if "ivector" in network.input_names:
        ivectors = random.standard_normal((2, 17, network.dim("ivector")), np.float32)
        flags += [f"--online-ivectors={write_table(tmp_path / 'ivectors', ivectors)}", "--online-ivector-period=10"]
    compare(kaldi, tmp_path, model, features, *flags)
