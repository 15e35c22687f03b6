import io

import numpy as np
import pytest

from nnet.components.config_line import ConfigLine
from nnet.components.registry import read_component
from nnet.errors import NnetError
from nnet.io.tokens import Reader, Writer
from nnet.model.config import build_network
from nnet.model.files import write_network
from tests.model.kaldi_models import assert_same_info, our_copy, single_component

GRAPH = "input-node name=input dim=1\noutput-node name=output input=input\n"
CONVOLUTION = "type=TimeHeightConvolutionComponent num-filters-in=2 num-filters-out=2 height-in=3"
OLD_CONVOLUTION = (
    "type=ConvolutionComponent input-x-dim=1 input-y-dim=3 input-z-dim=1 filt-x-dim=1 filt-x-step=1 filt-y-step=1"
)
COMPOSITE = "type=CompositeComponent num-components=2 component1='type=TanhComponent dim=2'"


def written(component, binary):
    stream = io.BytesIO()
    component.write(Writer(stream, binary))
    return stream.getvalue()


def read(data, binary=False):
    return read_component(Reader(io.BytesIO(data), binary))


def test_statistics_are_rounded_as_kaldi_rounds_them(kaldi, tmp_path):
    lines = [f"component name={kind} type={kind}Component dim=20000" for kind in ("Tanh", "BatchNorm")]
    network = build_network(GRAPH.splitlines() + lines)
    tanh, batchnorm = network.components.values()
    random = np.random.default_rng(0)
    tanh.value_avg, tanh.deriv_avg, tanh.oderiv_rms = np.exp(random.normal(size=(3, 20000)))
    batchnorm.stats_mean, batchnorm.stats_var = np.exp(random.normal(size=(2, 20000)))
    tanh.count, tanh.oderiv_count, batchnorm.count = 12345.678, 777.0, 98765.4321
    for binary in (True, False):
        write_network(network, str(tmp_path / "model"), binary)
        expected = kaldi("nnet3-copy", tmp_path / "model", "-").stdout
        assert our_copy(tmp_path / "model", tmp_path / "copy", True) == expected


PARAMETERS = "<LearningRate> 0.01 <LinearParams> [\n 1 2 \n 3 4 ]\n<BiasParams> [ 5 6 ]\n"
STATISTICS = "<Dim> 2 <ValueAvg> [ 0.5 0.25 ]\n<DerivAvg> [ 1 0 ]\n<Count> 4"
NATURAL_GRADIENT = f"{PARAMETERS}<RankIn> 1 <RankOut> 1 <UpdatePeriod> 4 <NumSamplesHistory> 2000 <Alpha> 3"
OLDER_FORMS = [
    f"<AffineComponent> {PARAMETERS}<IsGradient> T </AffineComponent>",
    f"<NaturalGradientAffineComponent> {NATURAL_GRADIENT} <MaxChangePerSample> 0.075 <IsGradient> F <UpdateCount> 9"
    " <ActiveScalingCount> 1 <MaxChangeScaleStats> 0.5 <NaturalGradientAffineComponent>",
    "<TdnnComponent> <LearningRate> 0.01 <TimeOffsets> [ -1 0 ]\n<LinearParams> [\n 1 2 ]\n<BiasParams> [ ]\n"
    "<OrthonormalConstraint> 0 <UseNaturalGradient> T <NumSamplesHistory> 2000 <Alpha> 3 <RankInOut> 1 1"
    " </TdnnComponent>",
    f"<TanhComponent> {STATISTICS} </TanhComponent>",
    f"<SigmoidComponent> {STATISTICS} <SelfRepairScale> 1e-05 </SigmoidComponent>",
    f"<NoOpComponent> {STATISTICS} <NumDimsSelfRepaired> 0 <NumDimsProcessed> 0 </NoOpComponent>",
    f"<NormalizeComponent> {STATISTICS.replace('<ValueAvg>', '<TargetRms> 2 <ValueAvg>')} </NormalizeComponent>",
    f"<RepeatedAffineComponent> {PARAMETERS.replace('<Lin', '<NumRepeats> 2 <Lin')}<IsGradient> T"
    " </RepeatedAffineComponent>",
    f"<BlockAffineComponent> {PARAMETERS.replace('<Lin', '<NumBlocks> 2 <Lin')}<IsGradient> F </BlockAffineComponent>",
    "<ConvolutionComponent> <LearningRate> 0.01 <InputXDim> 2 <InputYDim> 2 <InputZDim> 1 <FiltXDim> 1 <FiltYDim> 2"
    " <FiltXStep> 1 <FiltYStep> 1 <InputVectorization> 0 <FilterParams> [\n 1 2 ]\n<BiasParams> [ 3 ]\n"
    "</ConvolutionComponent>",
    "<PerElementScaleComponent> <LearningRate> 0.01 <Params> [ 1 2 ]\n<IsGradient> T </PerElementScaleComponent>",
    "<NaturalGradientPerElementScaleComponent> <LearningRate> 0.01 <Params> [ 1 2 ]\n<IsGradient> T <Rank> 1"
    " <UpdatePeriod> 2 <NumSamplesHistory> 20 <Alpha> 3 <MaxChangePerMinibatch> 0.5"
    " </NaturalGradientPerElementScaleComponent>",
    "<PerElementOffsetComponent> <LearningRate> 0.01 <Offsets> [ 1 2 ]\n<IsGradient> F </PerElementOffsetComponent>",
    "<SumGroupComponent> <Sizes> [ 1 2 ]\n<SumGroupComponent>",
    "<ConstantFunctionComponent> <InputDim> 3 <Output> [ 1 2 ]\n<IsUpdatable> T <UseNaturalGradient> F"
    " </ConstantFunctionComponent>",
    "<CompositeComponent> <MaxRowsProcess> 9 <NumComponents> 1"
    " <PnormComponent> <InputDim> 4 <OutputDim> 2 </PnormComponent> </CompositeComponent>",
    "<DropoutComponent> <Dim> 2 <DropoutProportion> 0.5 </DropoutComponent>",
]


def test_older_forms_are_read_as_kaldi_reads_them(kaldi, tmp_path):
    components = "".join(f"<ComponentName> c{index} {text}\n" for index, text in enumerate(OLDER_FORMS))
    model = tmp_path / "old"
    model.write_text(f"<Nnet3> \n{GRAPH}\n<NumComponents> {len(OLDER_FORMS)}\n{components}</Nnet3>\n")
    assert our_copy(model, tmp_path / "copy", True) == kaldi("nnet3-copy", model, "-").stdout
    assert_same_info(model, kaldi("nnet3-info", model).stdout.decode())


def test_an_old_permutation_holds_floats():
    floats = b"FV \x04" + np.int32(4).tobytes() + np.array([2, 0, 1, 99], np.float32).tobytes()
    data = b"<PermuteComponent> <ColumnMap> " + floats + b"</PermuteComponent> "
    assert read(data, binary=True).column_map == (2, 0, 1, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<TanhComponent> <Dim> 2 </TanhComponent>", "<ValueAvg> is missing"),
        ("<TanhComponent> <Dim> 2 <Size> 3", "unexpected token '<Size>'"),
        ("<TanhComponent> <Dim> -2", "dim must be between 1 and"),
        (f"<TanhComponent> {STATISTICS} <Dim> 3 </TanhComponent>", "2 elements, but dim=3"),
        (f"<AffineComponent> {PARAMETERS.replace('5 6', '5')} </AffineComponent>", "bias has 1 elements"),
        ("<FixedScaleComponent> <Scales> [ ]\n</FixedScaleComponent>", "one or more elements"),
        ("<CompositeComponent> <MaxRowsProcess> 1 <NumComponents> 0 </CompositeComponent>", "at least one member"),
        ("<CompositeComponent> <MaxRowsProcess> 1 <NumComponents> 1 <DropoutComponent>", "cannot be part of"),
    ],
)
def test_a_damaged_component_is_refused(text, message):
    with pytest.raises(NnetError, match=message):
        read(text.encode())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("type=TanComponent dim=2", "did you mean 'TanhComponent'"),
        ("type=TanhComponent", "'dim' is missing"),
        ("type=TanhComponent dim=2.5", "'dim': expected a 32-bit integer"),
        ("type=TanhComponent dim=2 dim=3", "'dim' is given twice"),
        ("type=TanhComponent dim=4 blockdim=2", r"unknown option 'blockdim' \(did you mean 'block-dim'"),
        ("type=BatchNormComponent dim=4 block-dim=3", "does not divide"),
        ("type=BatchNormComponent dim=4 epsilon=0", "epsilon must be positive"),
        ("type=BatchNormComponent dim=4 count=3", "unknown option 'count'"),
        ("type=BatchNormComponent dim=4 test-mode=yes", "expected true or false"),
        ("type=NormalizeComponent dim=4 input-dim=4", "either dim or input-dim"),
        ("type=DropoutComponent dim=4 dropout-proportion=1.5", "between 0 and 1"),
        ("type=GeneralDropoutComponent dim=4 continuous=true specaugment-max-proportion=0.5", "cannot be combined"),
        ("type=AffineComponent input_dim=2 output-dim=2", r"'input-dim' is missing \(found 'input_dim'"),
        ("type=AffineComponent input-dim=2 output-dim=2 learning-rate=nan", "finite number"),
        ("type=AffineComponent input-dim=2 output-dim=2 max-change=-1", "zero or more"),
        ("type=AffineComponent input-dim=9999999 output-dim=9999999", "exceed the limit"),
        ("type=LinearComponent input-dim=2 output-dim=2 rank-in=0", "rank-in must be positive"),
        ("type=TdnnComponent input-dim=2 output-dim=2", "'time-offsets' is missing"),
        ("type=TdnnComponent input-dim=2 output-dim=2 time-offsets=1,1", "different offsets"),
        (f"{CONVOLUTION} height-out=3", "either offsets, or"),
        (f"{CONVOLUTION} height-out=3 offsets=0,0 time-offsets=0 height-offsets=0", "either offsets, or"),
        (f"{CONVOLUTION} height-out=3 offsets=0,0;0,0", "different offsets"),
        (f"{CONVOLUTION} height-out=3 time-offsets=1,0 height-offsets=0", "ascending"),
        (f"{CONVOLUTION} height-out=3 offsets=0,0 required-time-offsets=1", "among the time offsets"),
        (f"{CONVOLUTION} height-out=3 offsets=0,0;0,3", "offset 0,3 is outside"),
        (f"{CONVOLUTION} height-out=3 offsets=0,1;1,0 required-time-offsets=0", "output height 2 reads no input"),
        (f"{CONVOLUTION} height-out=3 offsets=1,0 init-unit=true", "init-unit needs"),
        (f"{CONVOLUTION} height-out=3 offsets=0,0 num-minibatches-history=1", "above 1"),
        ("type=PnormComponent input-dim=5 output-dim=2", "output-dim=2 does not divide"),
        ("type=SumGroupComponent sizes=2,0", "positive numbers"),
        ("type=PermuteComponent column-map=0,2,2", "lacks column 1"),
        ("type=BlockAffineComponent input-dim=4 output-dim=3 num-blocks=2", "num-blocks=2 does not divide"),
        ("type=ScaleAndOffsetComponent dim=4 block-dim=3", "block-dim=3 does not divide"),
        ("type=ConstantFunctionComponent input-dim=1 output-dim=1 max-change=1", "unknown option 'max-change'"),
        (f"{OLD_CONVOLUTION} filt-y-dim=4 num-filters=1", "does not fit in input-y-dim=3"),
        (f"{OLD_CONVOLUTION} filt-y-dim=1 num-filters=1 input-vectorization-order=xyz", "expected yzx or zyx"),
        (f"{COMPOSITE} component2='type=TanhComponent dim=3'", "component2 takes 3 columns, but gets 2"),
        (f"{COMPOSITE} component2='type=DropoutComponent dim=2'", "'component2': a DropoutComponent cannot be part"),
        (COMPOSITE, "'component2' is missing"),
    ],
)
def test_a_bad_config_line_is_refused(line, message):
    with pytest.raises(NnetError, match=message):
        single_component(line)


def test_unused_input_heights_only_warn(caplog):
    assert single_component(f"{CONVOLUTION} height-out=2 offsets=0,0").output_dim == 4
    assert "never reads input height 2" in caplog.text


def test_init_unit_is_the_identity_at_offset_zero():
    component = single_component(f"{CONVOLUTION} height-out=3 offsets=1,0;0,0;-1,0 init-unit=true")
    np.testing.assert_array_equal(component.weights, [[0, 0, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0]])


def test_random_parameters_have_the_requested_moments():
    component = single_component("type=TdnnComponent input-dim=50 output-dim=900 time-offsets=0,1 bias-mean=3")
    moments = [component.weights.mean(), component.weights.std(), component.bias.mean(), component.bias.std()]
    np.testing.assert_allclose(moments, [0, 0.1, 3, 1], rtol=0.06, atol=0.002)


@pytest.mark.parametrize("kind", ["Affine", "NaturalGradientAffine", "FixedAffine", "Linear"])
def test_parameters_come_from_a_matrix_file(tmp_path, kind):
    (tmp_path / "m").write_text("[\n 1 2 3\n 4 5 6 ]\n")
    component = single_component(f"type={kind}Component matrix={tmp_path / 'm'}")
    expected = ([[1, 2, 3], [4, 5, 6]], []) if kind == "Linear" else ([[1, 2], [4, 5]], [3, 6])
    assert (component.weights.tolist(), component.bias.tolist()) == expected
    with pytest.raises(NnetError, match="output-dim=3, but the matrix"):
        single_component(f"type={kind}Component matrix={tmp_path / 'm'} output-dim=3")


def test_vectors_and_filters_come_from_files_as_in_kaldi(kaldi, tmp_path):
    (tmp_path / "v").write_text("[ 1 -2 3 ]\n")
    (tmp_path / "m").write_text("[\n 1 2 3\n 4 5 6 ]\n")
    options = {
        "PerElementScale": "dim=3 vector",
        "NaturalGradientPerElementScale": "scales",
        "PerElementOffset": "vector",
        "FixedScale": "scales",
        "FixedBias": "bias",
    }
    lines = [f"type={kind}Component {option}={tmp_path / 'v'}" for kind, option in options.items()]
    lines.append(f"{OLD_CONVOLUTION} filt-y-dim=2 matrix={tmp_path / 'm'}")
    config = GRAPH + "".join(f"component name=c{index} {line}\n" for index, line in enumerate(lines))
    write_network(build_network(config.splitlines()), str(tmp_path / "ours"))
    assert (tmp_path / "ours").read_bytes() == kaldi("nnet3-init", "-", "-", stdin=config).stdout


def test_rates_and_scales_reach_the_members_of_a_composite(kaldi, tmp_path):
    member = "type=AffineComponent input-dim=2 output-dim=2 learning-rate-factor=3"
    network = build_network([*GRAPH.splitlines(), f"component name=c {COMPOSITE} component2='{member}'"])
    write_network(network, str(tmp_path / "start"))
    network.set_learning_rate(0.25)
    network.components["c"].scale(0.5)
    write_network(network, str(tmp_path / "ours"))
    expected = kaldi("nnet3-copy", "--learning-rate=0.25", "--scale=0.5", tmp_path / "start", "-").stdout
    assert (tmp_path / "ours").read_bytes() == expected


@pytest.mark.parametrize("test_mode", [False, True])
def test_a_batch_norm_keeps_its_statistics_only_in_test_mode(test_mode):
    component = single_component(f"type=BatchNormComponent dim=1 test-mode={test_mode}")
    component.count, component.stats_mean = 5.0, np.ones(1)
    component.zero_statistics()
    assert (component.count, component.stats_mean[0]) == ((5, 1) if test_mode else (0, 0))


def test_values_may_hold_spaces_and_quotes():
    line = ConfigLine("word a=Sum(x, y)\tb='c=d e' empty= f=\"it's\" g=1 2 ")
    values = [line.require(name, str) for name in ("a", "b", "empty", "f", "g")]
    assert (line.keyword, values) == ("word", ["Sum(x, y)", "c=d e", "", "it's", "1 2"])
    for text in ("word a='open", "word stray a=1", "word a=1 =2"):
        with pytest.raises(NnetError, match="expected name=value"):
            ConfigLine(text)
