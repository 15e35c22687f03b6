"""`Model.fit` beside nnet-fit, and the API's options beside the programs' flags."""

import copy
from threading import Thread

import numpy as np
import pytest

import nnet
from nnet.api import fitting, training
from nnet.cli.main import load
from tests.api.test_model import FIXTURES, XCONFIG
from tests.random_data import succeed, write_examples

SEQUENCES = [(own, own[:, :3].argmax(1)) for own in np.random.default_rng(0).normal(size=(12, 6, 4))]


def test_a_run_on_arrays_is_the_programs_run_and_resumes(tmp_path):
    start = nnet.Model.from_xconfig(XCONFIG, use_gpu="no")
    start.save(tmp_path / "0.raw")
    egs = write_examples(tmp_path / "egs", [start.example(*own) for own in SEQUENCES])
    flags = ["--use-gpu=no", "--num-epochs=3", "--minibatch-size=4", "--momentum=0.5", f"--valid-egs={egs}"]
    succeed("fit", *flags, tmp_path / "0.raw", egs, tmp_path / "program")

    def interrupt(status):
        if status.step == 5:
            raise KeyboardInterrupt

    model, steps = copy.copy(start), []
    options = {"num_epochs": 3, "minibatch_size": 4, "momentum": 0.5, "valid_egs": tmp_path / "egs"}
    with pytest.raises(KeyboardInterrupt):
        model.fit(iter(SEQUENCES), tmp_path / "api", on_step=interrupt, **options)
    assert model.info() == start.info()
    model.fit(SEQUENCES, tmp_path / "api", on_step=steps.append, **options)
    model.save(tmp_path / "final.raw")
    assert steps[0].step > 1 and steps[-1].step == 9
    assert (tmp_path / "final.raw").read_bytes() == (tmp_path / "program" / "final.raw").read_bytes()


def test_a_chain_run_has_the_programs_defaults(tmp_path):
    model, (den_fst, egs) = (
        nnet.load(FIXTURES / "chain" / "0.raw", use_gpu="no"),
        (FIXTURES / "chain" / name for name in ("den.fst", "constrained.cegs")),
    )
    flags = ["--use-gpu=no", "--num-epochs=1", f"--den-fst={den_fst}"]
    succeed("fit", *flags, FIXTURES / "chain" / "0.raw", egs, egs, tmp_path / "program")
    model.fit([egs, f"ark:{egs}"], tmp_path / "api", den_fst=den_fst, num_epochs=1)
    assert (tmp_path / "api" / "final.raw").read_bytes() == (tmp_path / "program" / "final.raw").read_bytes()


@pytest.mark.parametrize(
    ("egs", "options", "message"),
    [
        ("", {}, "needs examples"),
        ([], {}, "no examples|empty"),
        (SEQUENCES, {"num_epochs": 0}, "at least 1"),
        (SEQUENCES, {"xent_regularize": 0.1}, "no option"),
        ([*SEQUENCES, 3], {}, "example 13: expected"),
    ],
)
def test_misuse(tmp_path, egs, options, message):
    with pytest.raises(nnet.NnetError, match=message):
        nnet.Model.from_xconfig(XCONFIG, use_gpu="no").fit(egs, tmp_path, **options)


@pytest.mark.parametrize("program", ["train", "chain-train", "fit"])
def test_options_have_the_defaults_and_limits_of_the_flags(program):
    den_fst = str(FIXTURES / "chain" / "den.fst") * (program != "train")
    options = fitting.fit_options({}, True) if program == "fit" else training._configured(den_fst, {})[1]
    flags, limits = {flag.name: flag for flag in load(program).params}, {**training.TRAINING_LIMITS, **fitting._LIMITS}
    for name, default in options.items():
        if "deriv_time" not in name and default is not None:
            assert flags[name].default == default, name
        declared = [getattr(flags[name].type, side, None) for side in ("min", "max")]
        declared = tuple(None if own in (-(2**31), 2**31 - 1) else own for own in declared)
        assert declared == limits.get(name, (None, None)), name


def test_a_change_that_training_would_undo_is_refused(tmp_path):
    model = nnet.Model.from_xconfig(XCONFIG, use_gpu="no")
    before = model.info()

    def prune(_status=None):
        model.parameters.update({name: 0 * values for name, values in model.parameters.items()})

    with pytest.raises(nnet.NnetError, match="would undo"):
        model.train(prune() or own for own in SEQUENCES)
    with pytest.raises(nnet.NnetError, match="would undo"):
        model.fit(SEQUENCES, tmp_path, on_step=prune)
    with pytest.raises(nnet.NnetError, match="would undo"), model.changing():
        model.add_config("output-node name=extra input=input")
    assert model.info() == before
    prune()
    assert not any(values.any() for values in model.parameters.values())


def test_a_parameter_set_by_another_thread_does_not_undo_training():
    model = nnet.Model.from_xconfig(XCONFIG, use_gpu="no")
    alone, bias = copy.copy(model), {"output.affine.bias": model.parameters["output.affine.bias"] + 1}
    setter = Thread(target=model.parameters.update, args=[bias])
    model.train(SEQUENCES, progress=lambda items: setter.start() or items)
    setter.join()
    alone.train(SEQUENCES)
    alone.parameters.update(bias)
    assert model.info() == alone.info()


def test_collections_of_the_wrong_kind_are_refused():
    model = nnet.Model.from_xconfig(XCONFIG, use_gpu="no")
    with pytest.raises(nnet.NnetError, match="expected a mapping"):
        model.parameters.update([("output.affine.bias", 0)])
    with pytest.raises(nnet.NnetError, match="expected an iterable"):
        model.compute(None)
