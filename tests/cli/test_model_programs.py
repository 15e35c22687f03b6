"""nnet-init, nnet-info and nnet-copy."""

import pytest

from nnet.cli.main import run
from tests.model.kaldi_models import FIXTURES, train_in_kaldi

CONFIG = """
input-node name=input dim=4
input-node name=ivector dim=2
component name=first type=NaturalGradientAffineComponent input-dim=8 output-dim=6 learning-rate-factor=0.3
component-node name=first component=first input=Append(Offset(input, -1), input)
component name=tanh type=TanhComponent dim=6
component-node name=tanh component=tanh input=first
component name=norm type=BatchNormComponent dim=6
component-node name=norm component=norm input=tanh
component name=dropout type=GeneralDropoutComponent dim=6
component-node name=dropout component=dropout input=norm
dim-range-node name=half input-node=dropout dim-offset=3 dim=3
component name=side.linear type=LinearComponent input-dim=3 output-dim=2
component-node name=side component=side.linear input=half
output-node name=output input=Sum(dropout, Scale(0.5, first))
output-node name=output-side input=side objective=quadratic
"""

REPLACEMENTS = """
component name=tanh type=SigmoidComponent dim=6
component name=extra type=NoOpComponent dim=6
component-node name=norm component=norm input=extra
component-node name=extra component=extra input=Offset(tanh, 2)
"""


@pytest.fixture(scope="module")
def trained(kaldi, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    kaldi("nnet3-init", "-", folder / "0.raw", stdin=CONFIG)
    train_in_kaldi(kaldi, folder / "0.raw", folder / "1.raw")
    return folder / "1.raw"


@pytest.mark.parametrize(
    "options",
    [
        ["--learning-rate=0.0123", "--binary=false"],
        ["--learning-rate=0.0123", "--scale=0.9"],
        ["--scale=0"],
        ["--scale=-1.7"],
        ["--batchnorm-test-mode=true", "--prepare-for-test=False"],
        ["--edits=set-learning-rate name=f*t learning-rate=0.7; set-learning-rate-factor learning-rate-factor=0"],
        ["--edits=set-dropout-proportion name=* proportion=0.1;set-learning-rate name=fir?t learning-rate=1"],
        ["--edits=rename-node old-name=dropout new-name=d; rename-node old-name=output new-name=o"],
        ["--edits=remove-output-nodes name=*-side"],
        ["--edits=remove-output-nodes name=*-side; remove-orphan-nodes"],
        ["--edits=remove-output-nodes name=*-side; remove-orphan-components"],
        ["--edits=remove-output-nodes name=*-side; remove-orphans remove-orphan-inputs=true"],
        ["--edits=convert-to-fixed-affine"],
        ["--edits-config=echo set-learning-rate learning-rate=2 |", "--learning-rate=1"],
    ],
    ids=" ".join,
)
def test_copy_writes_kaldis_bytes(kaldi, trained, tmp_path, options):
    assert run(["copy", *options, str(trained), str(tmp_path / "copy")]) == 0
    assert (tmp_path / "copy").read_bytes() == kaldi("nnet3-copy", *options, trained, "-").stdout


def test_a_config_changes_an_existing_model_as_in_kaldi(kaldi, trained, tmp_path):
    config = tmp_path / "config"
    config.write_text(REPLACEMENTS)
    expected = kaldi("nnet3-init", trained, config, "-").stdout
    for command in (["init", str(trained), str(config)], ["copy", f"--nnet-config={config}", str(trained)]):
        assert run([*command, str(tmp_path / "out")]) == 0
        assert (tmp_path / "out").read_bytes() == expected


def test_the_programs_work_in_a_pipeline(nnet):
    model = nnet("init", "--srand=-3", "-", "-", stdin=CONFIG).stdout
    lines = nnet("info", "--verbose=2", "nnet-copy --binary=false - - |", stdin=model).stdout.decode().splitlines()
    assert lines[:4] == ["left-context: 1", "right-context: 0", "num-parameters: 60", "modulus: 1"]
    assert "params-singular-values=[ " in lines[-1]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--scale=inf", "--scale"),
        ("--edits=apply-svd name=*", "a positive bottleneck-dim or energy-threshold"),
        ("--edits=apply-svd bottleneck-dim=2", "option 'name' is missing"),
        ("--edits=apply-svd name=* energy-threshold=90", "at most 1"),
        ("--edits=reduce-rank name=* rank=0", "rank must be positive"),
        ("--edits=remove-orphan", "did you mean 'remove-orphans'"),
        ("--edits=remove-orphans; set-learning-rate rate=1", "--edits: line 2: option 'learning-rate' is missing"),
        ("--edits=set-dropout-proportion proportion=2", "between 0 and 1"),
        ("--edits=set-dropout-proportion proportion=0 nmae=a", "unknown option 'nmae'"),
        ("--edits=remove-output-nodes name=*", "every output"),
        ("--edits=rename-node old-name=input new-name=output", "already a node"),
        ("--edits=rename-node old-name=absent new-name=a", "no node 'absent'"),
    ],
)
def test_a_bad_copy_gives_one_error_and_keeps_the_output(tmp_path, capfd, option, message):
    (tmp_path / "out").write_text("precious")
    assert run(["copy", option, str(FIXTURES / "trained.raw"), str(tmp_path / "out")]) == 1
    errors = [line for line in capfd.readouterr().err.splitlines() if line.startswith("ERROR")]
    assert len(errors) == 1
    assert message in errors[0]
    assert (tmp_path / "out").read_text() == "precious"


def test_a_pattern_that_matches_nothing_only_warns(tmp_path, capfd):
    edit = "--edits=set-learning-rate name=absent* learning-rate=1"
    assert run(["copy", edit, str(FIXTURES / "trained.raw"), str(tmp_path / "out")]) == 0
    assert "name=absent* matches no component" in capfd.readouterr().err
    assert (tmp_path / "out").read_bytes() == (FIXTURES / "trained-copy.raw").read_bytes()
