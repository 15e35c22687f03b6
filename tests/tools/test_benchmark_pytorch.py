"""Our side of the benchmark, which needs no PyTorch."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from nnet.training.trainer import TrainingOptions
from tests.conftest import ROOT
from tests.random_data import network_of, random_example

SCRIPT = ROOT / "tools" / "benchmark-pytorch"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark pins itself to a core")


def test_our_side_is_plain_sgd_with_momentum(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    train_ours = runpy.run_path(str(SCRIPT))["train_ours"]
    network = network_of("""
        input-node name=input dim=5
        component name=affine type=NaturalGradientAffineComponent input-dim=5 output-dim=3 max-change=0.01 \
            l2-regularize=0.5
        component-node name=affine component=affine input=input
        output-node name=output input=affine objective=quadratic""")
    example = random_example(network, np.random.default_rng(0), context=(0, 0), labels=0)
    case = SimpleNamespace(LEARNING_RATE=0.01, OPTIONS=TrainingOptions(momentum=0.5, max_param_change=0.01))
    plain, own = (train_ours(case, network, [example] * 4, plain).totals for plain in (True, False))

    affine, (inputs, targets) = network.components["affine"], (io.dense() for io in example.io)
    inputs, weights = np.c_[inputs, np.ones(len(inputs))], np.c_[affine.weights, affine.bias]
    velocity, expected = 0, []
    for _ in range(4):
        errors = targets - inputs @ weights.T
        expected.append(-0.5 * np.square(errors).sum())
        velocity = 0.5 * velocity + errors.T @ inputs
        weights = weights + 0.01 * 0.5 * velocity
    np.testing.assert_allclose(plain, expected, rtol=1e-5)
    assert own[0] == plain[0] and own[-1] < plain[-1]


def test_says_that_it_needs_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, SCRIPT], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install torch" in result.stderr and "Traceback" not in result.stderr
