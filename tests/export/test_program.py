"""nnet-export: its options, its refusals, and the page that describes it."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from nnet.export.runtime import open_session
from nnet.model.files import write_network
from tests.cli.outcomes import the_error, written
from tests.conftest import ROOT
from tests.inference.test_xvectors import CUT
from tests.random_data import network_of, read_matrices, relative_error, succeed, write_table
from tests.recurrent_networks import random_recurrent_network

MODELS = ROOT / "tests" / "fixtures" / "models"


def inputs_for(session, frames=31):
    dims, random = {"batch": 1, "time": frames}, np.random.default_rng(0)
    shapes = {port.name: [dims.get(dim, dim) for dim in port.shape] for port in session.get_inputs()}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def recurrent(tmp_path):
    config = random_recurrent_network(1, kinds=["lstm"], layers=2).config
    write_network(network_of(config, statistics=True), str(tmp_path / "0.raw"))
    return tmp_path / "0.raw"


def assert_equals_its_command(folder, model, *flags):
    session = open_session(written(folder, "export", *flags, model))
    program, *options = session.get_modelmeta().custom_metadata_map["equals"].split()
    assert set(flags) <= set(options)
    inputs = inputs_for(session, 77)
    succeed(
        program.removeprefix("nnet-"), *options, model, write_table(folder / "in", inputs["input"]), f"ark:{folder}/e"
    )
    assert relative_error(session.run(None, inputs)[0], list(read_matrices(folder / "e").values())) < 1e-5


@pytest.mark.parametrize("flags", ["", "--use-priors=true --acoustic-scale=0.1", "--apply-exp=true"])
def test_an_acoustic_model_equals_the_command_in_its_metadata(tmp_path, flags):
    assert_equals_its_command(tmp_path, MODELS / "hmm.mdl", *flags.split())


def test_a_recurrent_model_equals_the_command_in_its_metadata(tmp_path, recurrent):
    assert_equals_its_command(tmp_path, recurrent, "--frame-subsampling-factor=2", "--extra-left-context=5")


def test_int8_reaches_into_a_recurrence(tmp_path, recurrent):
    exact, rounded = (written(tmp_path, "export", f"--int8={flag}", recurrent) for flag in ("false", "true"))
    scans = [node for node in onnx.load_from_string(rounded).graph.node if node.op_type == "Scan"]
    assert len(scans) == 2
    for scan in scans:
        operators = {node.op_type for node in onnx.helper.get_node_attr_value(scan, "body").node}
        assert "MatMulInteger" in operators and "MatMul" not in operators
    assert {"equals", "chunking", "quantization"} <= open_session(rounded).get_modelmeta().custom_metadata_map.keys()
    inputs = inputs_for(open_session(exact))
    assert 0 < relative_error(*(open_session(own).run(None, inputs)[0] for own in (rounded, exact))) < 0.02


def test_a_refusal_leaves_the_old_file(tmp_path, capfd, recurrent):
    write_network(CUT["usual"](), xvector := str(tmp_path / "xvector.raw"))
    (output := tmp_path / "out.onnx").write_bytes(b"old")
    for flag, model, complaint in [
        ("--xvector=false", xvector, "xvector.raw: cannot export node 'pool'"),
        ("--min-chunk-size=2", xvector, "cannot compute 'output'"),
        ("--frame-subsampling-factor=3", xvector, "an x-vector takes none"),
        ("--min-chunk-size=20", recurrent, "needs an x-vector network"),
        ("--use-priors", recurrent, "needs a .mdl"),
    ]:
        assert complaint in the_error(capfd, "export", flag, model, output)
    assert output.read_bytes() == b"old"


def test_a_missing_extra_is_named(tmp_path, capfd, monkeypatch, recurrent):
    monkeypatch.delitem(sys.modules, "nnet.export.runtime")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "install the 'onnx' extra" in the_error(capfd, "export", recurrent, tmp_path / "out.onnx")


def test_the_examples_run(tmp_path, checkout_environment):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / "export.md").read_text("utf-8"), re.M | re.S)
    commands = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
    for language, text in blocks:
        subprocess.run([*commands[language], text], cwd=tmp_path, env=checkout_environment(), check=True)
    assert (tmp_path / "final.int8.onnx").stat().st_size < (tmp_path / "final.onnx").stat().st_size
