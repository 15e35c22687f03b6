"""The model object, beside the programs and Kaldi."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnet
from nnet.data.examples import EXAMPLE
from nnet.io.tables import read_table
from nnet.model.files import read_model
from tests.conftest import ROOT
from tests.random_data import parameters_of, read_matrices, relative_error, succeed, write_examples, write_table

FIXTURES = ROOT / "tests" / "fixtures"
XCONFIG = """
input name=input dim=4
relu-renorm-layer name=tdnn1 input=Append(-1,0,2) dim=16
output-layer name=output dim=3 param-stddev=0.5
"""
WITH_IVECTOR = "input name=ivector dim=2" + XCONFIG.replace("2)", "2,ReplaceIndex(ivector, t, 0))")
WEIGHTS, BIAS = "tdnn1.affine.weights", "output.affine.bias"
FEATURES = np.random.default_rng(0).standard_normal((20, 4), np.float32)


@pytest.fixture
def model():
    return nnet.Model.from_xconfig(XCONFIG, use_gpu="no")


def by_hand(parameters, features):
    spliced = features.take(np.arange(len(features))[:, None] + [-1, 0, 2], 0, mode="clip").reshape(len(features), -1)
    hidden = np.maximum(spliced @ parameters[WEIGHTS].T + parameters["tdnn1.affine.bias"], 0)
    hidden /= np.sqrt((hidden**2).mean(1, keepdims=True))
    scores = hidden @ parameters["output.affine.weights"].T + parameters[BIAS]
    return scores - np.log(np.exp(scores).sum(1, keepdims=True))


def test_importing_and_loading_stay_light():
    script = f"""
import sys, nnet
assert "numpy" not in sys.modules
nnet.load({str(FIXTURES / "models" / "hmm.mdl")!r}).info()
assert not [name for name in sys.modules if name.startswith(("llvmlite", "cupy", "click", "nnet.compiler"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_a_call_gives_what_kaldi_gave():
    model = nnet.load(FIXTURES / "models" / "trained.raw", use_gpu="no")
    features, expected = (read_matrices(FIXTURES / "models" / name) for name in ("features.ark", "trained-output.ark"))
    batched = dict(model.compute(features.items()))
    for key, own in features.items():
        assert relative_error(model(own), expected[key]) < 1e-4
        assert relative_error(batched[key], expected[key]) < 1e-4


def test_results_are_the_callers_own_and_any_real_array_will_do(model):
    first = model(FEATURES)
    kept = first.copy()
    for other in (FEATURES[::-1], np.asfortranarray(FEATURES, np.float64), FEATURES.tolist(), FEATURES.astype(int)):
        assert relative_error(model(other), by_hand(model.parameters, np.array(other, float))) < 1e-5
    assert np.array_equal(first, kept) and first.dtype == np.float32
    assert relative_error(model(FEATURES, frame_subsampling_factor=3, apply_exp=True), np.exp(kept[::3])) < 1e-5


def test_weights_set_from_numpy_are_read_by_kaldi(kaldi, model, tmp_path):
    random = np.random.default_rng(1)
    values = {name: random.normal(size=array.shape[::-1]).T for name, array in model.parameters.items()}
    model.parameters.update(values)
    for binary in (True, False):
        model.save(tmp_path / "set.raw", binary=binary)
        kaldi("nnet3-compute", tmp_path / "set.raw", write_table(tmp_path / "in", [FEATURES]), f"ark:{tmp_path}/out")
        assert relative_error(read_matrices(tmp_path / "out")["key000"], by_hand(values, FEATURES)) < 1e-5


def zero_bias(model):
    with model.changing() as network:
        network.components["tdnn1.affine"].bias[:] = 0
    network.components["tdnn1.affine"].bias[:] = np.nan


CHANGES = {
    "set": lambda model: model.parameters.update({WEIGHTS: -model.parameters[WEIGHTS]}),
    "config": lambda model: model.add_config(
        "component name=output.affine type=AffineComponent input-dim=16 output-dim=3"
    ),
    "edit": lambda model: model.edit("set-learning-rate learning-rate=1; reduce-rank name=tdnn1.affine rank=2 # a; b"),
    "train": lambda model: model.train([(FEATURES, np.arange(20) % 3)], learning_rate=0.01),
    "surgery": zero_bias,
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_program_keeps_stale_weights(model, tmp_path, change):
    before, twin, stream = model(FEATURES), copy.copy(model), model.stream()
    results = model.compute([("a", FEATURES), ("b", FEATURES)], read_ahead=False)
    stream.accept(FEATURES), next(results)
    CHANGES[change](model)
    model.save(tmp_path / "changed.raw")
    expected = nnet.load(tmp_path / "changed.raw", use_gpu="no")(FEATURES)
    assert relative_error(before, expected) > 1e-3
    assert np.array_equal(model(FEATURES), expected) and np.array_equal(twin(FEATURES), before)
    assert relative_error(model.stream().accept(FEATURES), expected[:-2]) < 1e-6
    for begun in (lambda: stream.accept(FEATURES), stream.finish, lambda: next(results)):
        with pytest.raises(nnet.NnetError, match="the model has changed"):
            begun()


def test_arrays_are_not_shared_with_the_model(model):
    with pytest.raises(ValueError, match="read-only"):
        model.parameters[BIAS][0] = 1
    model.parameters[BIAS] = values = np.ones(3, np.float32)
    values[0] = 5
    assert model.parameters[BIAS].tolist() == [1, 1, 1]
    assert BIAS in model.parameters and "bias" not in model.parameters and len(model.parameters) == 4
    assert np.array_equal(pickle.loads(pickle.dumps(model))(FEATURES), model(FEATURES))


def test_setting_a_tied_member_sets_all():
    member = "type=AffineComponent input-dim=2 output-dim=2 share-id=1"
    model = nnet.Model.from_config(
        f"component name=c type=CompositeComponent num-components=2 component1='{member}' component2='{member}'\n"
        "input-node name=input dim=2\ncomponent-node name=c component=c input=input\noutput-node name=output input=c",
        use_gpu="no",
    )
    model.parameters.update({"c/2.weights": 3 * np.eye(2), "c/1.bias": [0, 1]})
    assert model([[1, 1]]).tolist() == [[9, 13]]
    assert np.array_equal(model.parameters["c/1.weights"], model.parameters["c/2.weights"])


def test_a_mdl_keeps_its_transition_model_and_priors(tmp_path):
    model = nnet.load(FIXTURES / "models" / "hmm.mdl")
    model.edit("")
    model.save(tmp_path / "copy.mdl")
    model.save(tmp_path / "copy.raw")
    succeed("am-copy", FIXTURES / "models" / "hmm.mdl", tmp_path / "expected.mdl")
    assert (tmp_path / "copy.mdl").read_bytes() == (tmp_path / "expected.mdl").read_bytes()
    assert read_model(str(tmp_path / "copy.raw")).transition_model is None


def test_a_path_is_never_a_command(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("| touch ran", "-"):
        model.save(Path(name))
        assert nnet.load(Path(name)).info() == model.info()
    with pytest.raises(nnet.NnetError, match="would be taken for a command"):
        nnet.load(Path("touch ran |"))
    assert not Path("ran").exists()


def test_text_gives_what_the_programs_make_of_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = XCONFIG.replace("relu-", "idct-layer name=idct dim=4 affine-transform-file=idct.mat\nrelu-")
    nnet.Model.from_xconfig("\ufeff" + text.replace("\n", "\r\n"), srand=3).save("api.raw")
    Path("xconfig").write_text(text)
    succeed("xconfig", "xconfig", "config")
    succeed("init", "--srand=3", "config", "program.raw")
    assert Path("api.raw").read_bytes() == Path("program.raw").read_bytes()


def test_layers_are_added(model):
    model.add_xconfig("output-layer name=output-2 input=tdnn1.renorm dim=7")
    assert repr(model) == "<nnet.Model input[4] -> output[3], output-2[7]>" and model.context == (1, 2)


def test_training_on_a_table_equals_kaldis():
    folder = FIXTURES / "chain"
    model = nnet.load(FIXTURES / "training" / "0.raw", use_gpu="no")
    twin = copy.copy(model)
    objectives = model.train(FIXTURES / "training" / "egs", momentum=0.3)
    examples = (example for _, example in read_table(f"ark:{FIXTURES}/training/egs", EXAMPLE))
    assert twin.train(examples, momentum=0.3) == objectives
    assert relative_error(parameters_of(model._contents.network), parameters_of(FIXTURES / "training" / "1.raw")) < 1e-3
    chain = nnet.load(folder / "0.raw", use_gpu="no")
    assert chain.train(folder / "constrained.merged.cegs", den_fst=folder / "den.fst", l2_regularize=0.1)["output"] < 0


@pytest.mark.parametrize("dense", [False, True])
def test_an_example_of_arrays_has_the_frames_of_inference(kaldi, tmp_path, dense):
    model, random = nnet.Model.from_xconfig(WITH_IVECTOR, use_gpu="no"), np.random.default_rng(0)
    features, ivectors, labels = (
        random.normal(size=(3, 10, 4)),
        random.normal(size=(3, 2)),
        random.integers(3, size=(3, 4)),
    )
    example = model.example(features, np.eye(3)[labels] if dense else labels, ivectors, frame_subsampling_factor=3)
    outputs = np.array([model(*own, frame_subsampling_factor=3) for own in zip(features, ivectors, strict=True)])
    expected = np.take_along_axis(outputs, labels[..., None], 2).mean()
    model.save(tmp_path / "0.raw")
    assert model.train([example])["output"] == pytest.approx(expected, 1e-5)
    log = kaldi("nnet3-compute-prob", tmp_path / "0.raw", write_examples(tmp_path / "egs", [example])).stderr.decode()
    assert float(log.split("log-likelihood for 'output' is ")[1].split()[0]) == pytest.approx(expected, 1e-4)


def test_training_on_arrays_learns(model):
    features = np.random.default_rng(0).normal(size=(60, 8, 10, 4))
    model.train(((own, own[..., :3].argmax(-1)) for own in features), learning_rate=0.01)
    assert (model(FEATURES).argmax(1) == FEATURES[:, :3].argmax(1)).mean() > 0.8


def test_threads_may_share_a_model(model):
    inputs = [FEATURES * scale for scale in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(model, inputs)), [model(own) for own in inputs])


def ended(model):
    stream = model.stream()
    assert stream.finish().shape == (0, 3)
    return stream


def failing_block(model):
    with model.changing() as network:
        network.scale(0)
        del network.nodes["tdnn1.relu"]


LABELS = np.zeros(20, int)
MISUSES = {
    "must have 2 axes, but the shape is .4,.": lambda model: model(FEATURES[0]),
    "dimension is 3, but the model's 'input' has dimension 4": lambda model: model(FEATURES[:, :3]),
    "holds a NaN or an infinity": lambda model: model(np.full((2, 4), 1e300)),
    "array of real numbers": lambda model: model("features.ark"),
    "cannot be made an array": lambda model: model([[1], [1, 2]]),
    "there are no frames": lambda model: model(FEATURES[:0]),
    "takes no i-vectors": lambda model: model(FEATURES, [1.0]),
    "needs i-vectors": lambda _: nnet.Model.from_xconfig(WITH_IVECTOR)(FEATURES),
    "needs online_ivector_period": lambda _: nnet.Model.from_xconfig(WITH_IVECTOR)(FEATURES, np.ones((2, 2))),
    "from the first frame on": lambda _: nnet.Model.from_xconfig(WITH_IVECTOR).stream().accept(FEATURES),
    "no option 'aply_exp'.*apply_exp": lambda model: model(FEATURES, aply_exp=True),
    "must be True or False": lambda model: model(FEATURES, apply_exp="false"),
    "must be an integer": lambda model: model(FEATURES, frames_per_chunk=1.5),
    "must be at least 1": lambda model: model.stream(frame_subsampling_factor=0),
    "must be a number, not nan": lambda model: model(FEATURES, acoustic_scale=np.nan),
    "no option 'frames_per_chunk'": lambda model: model.stream(frames_per_chunk=20),
    "this is a raw model": lambda model: model(FEATURES, use_priors=True),
    "each utterance must be": lambda model: list(model.compute([FEATURES])),
    "utterance 'b': the feature matrix holds": lambda model: list(model.compute([("b", FEATURES * np.nan)])),
    "this stream has ended": lambda model: ended(model).accept(FEATURES),
    "no parameter 'output.affine.bais'.*bias": lambda model: model.parameters["output.affine.bais"],
    r"has the shape \(3,\), not \(1,\)": lambda model: model.parameters.update({WEIGHTS: np.ones((16, 12)), BIAS: [1]}),
    "hold a NaN": lambda model: model.parameters.update({BIAS: [1, 2, np.inf]}),
    "no node 'inptu'": lambda model: model.dim("inptu"),
    "unknown directive": lambda model: model.edit("convert-to-fixed-affine; nonsense"),
    "no node 'tdnn1.relu'": failing_block,
    "expected the text itself": lambda model: model.add_config(Path("nnet.config")),
    "minibatch 2: the label 4294967296 is outside": lambda model: model.train(
        [(FEATURES, LABELS), (FEATURES, LABELS + 2**32)]
    ),
    "targets must be integers of shape .20,.": lambda model: model.train([(FEATURES, LABELS[1:])]),
    "expected an example or a tuple": lambda model: model.train((FEATURES, LABELS)),
    "no frames to train on": lambda model: model.train([]),
    "no option 'xent_regularize'": lambda model: model.train([], xent_regularize=0.1),
    "momentum must be at most": lambda model: model.train([], momentum=1),
    "learning_rate must be at least 0": lambda model: model.train([], learning_rate=-1),
    "use_gpu must be one of": lambda _: nnet.Model.from_xconfig(XCONFIG, use_gpu=True),
    "is made by nnet.load": lambda _: nnet.Model("final.mdl"),
    "expected a filename": lambda _: nnet.load(None),
    "cannot (open|read)": lambda _: nnet.load("/no/such/model"),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained_and_changes_nothing(model, message):
    before = model.info()
    with pytest.raises(nnet.NnetError, match=message):
        MISUSES[message](model)
    assert model.info() == before


def test_an_export_computes_the_same(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "api.onnx", frame_subsampling_factor=3)
    (output,) = runtime.InferenceSession(tmp_path / "api.onnx").run(None, {"input": FEATURES[None]})
    assert relative_error(output[0], model(FEATURES, frame_subsampling_factor=3)) < 1e-5
    with pytest.raises(nnet.NnetError, match="xvector must be True, False or None"):
        model.export(tmp_path / "api.onnx", xvector="false")


def test_a_path_is_not_taken_for_an_offset_into_another_file(tmp_path):
    nnet.Model.from_xconfig(XCONFIG).save(tmp_path / "model")
    assert nnet.load(f"{tmp_path}/model:0").output_names == ["output"]
    with pytest.raises(nnet.NnetError, match="taken for an offset"):
        nnet.load(tmp_path / "model:0")
