import random

import pytest

from nnet.errors import NnetError
from nnet.model.config import build_network, node_line, read_config
from nnet.model.descriptors import MAX_NESTING, parse_descriptor
from nnet.model.files import write_network
from nnet.model.info import info_lines
from tests.random_networks import LAYER_TYPES, random_network

INPUT = "input-node name=input dim=4"
OUTPUT = "output-node name=output input=input"
TANH = "component name=tanh type=TanhComponent dim=4"


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("Offset(Offset(a, 1, 2), -1, -2)", "a"),
        ("Offset(Append(a, Offset(b, 1)), 2, 1)", "Append(Offset(a, 2, 1), Offset(b, 3, 1))"),
        ("Sum(a, b, c)", "Sum(a, Sum(b, c))"),
        ("Sum(Append(a, b), Append(c, d))", "Append(Sum(a, c), Sum(b, d))"),
        ("Round(IfDefined(Sum(a, Offset(b, 1))), 3)", "IfDefined(Sum(Round(a, 3), Round(Offset(b, 1), 3)))"),
        ("Scale(2,Sum(Offset(a,1),Scale(.25,b)))", "Sum(Offset(Scale(2, a), 1), Scale(0.5, b))"),
        ("Failover(Sum(a, Const(1, 2)), Const(1.0, 2))", "Failover(Sum(a, Const(1, 2)), Const(1, 2))"),
    ],
)
def test_normal_forms(text, normal):
    assert str(parse_descriptor(text)) == normal


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Sum(a, Scale(2, Offset(a, 1)))", "two scales"),
        ("Switch(a, Scale(2, a))", "two scales"),
        ("IfDefined(Sum(a, Const(1, 2)))", "Const inside IfDefined"),
        ("Failover(a, Const(1, 2))", "Const inside Failover"),
        ("Switch(a, Sum(a, b))", "Sum cannot be inside Switch"),
        ("Offset(Const(1, 2), 1)", "Const cannot be inside Offset"),
        ("Scale(2, IfDefined(a))", "move it inside"),
        ("Sum(Append(a, b), c)", "same number of parts"),
        ("Round(a, 0)", "modulus"),
        ("Offset(a, 1000000)", "within"),
        ("ReplaceIndex(a, n, 0)", "t or x"),
        ("Failover(a, b, c)", r"expected '\)'"),
        ("Offset(a, 1", "end of the descriptor"),
        ("a b", "unexpected 'b'"),
        ("Offest(a, 1)", "unknown descriptor 'Offest'"),
        pytest.param("IfDefined(" * 100_000, "nested more than", id="deep"),
        pytest.param("Sum(" + "a, " * 5000 + "a)", "nested more than", id="long"),
    ],
)
def test_bad_descriptors_are_refused(text, message):
    with pytest.raises(NnetError, match=message):
        parse_descriptor(text)


@pytest.mark.parametrize(
    "text", ["IfDefined(" * MAX_NESTING + "input" + ")" * MAX_NESTING, f"Sum({'input, ' * MAX_NESTING}input)"], ids=len
)
def test_the_deepest_descriptor_can_be_printed_and_read_again(text):
    network = build_network([INPUT, f"output-node name=output input={text}"])
    assert parse_descriptor(str(network.nodes["output"].input)) == network.nodes["output"].input
    assert info_lines(network)[0] == "left-context: 0"


def wild_descriptor(generator, depth):
    """Any nesting of the forms, valid or not."""
    if depth == 0:
        return generator.choice(["input"] * 4 + ["other"] * 4 + ["Const(0.5, 4)"])
    a, b, c = (wild_descriptor(generator, generator.randrange(depth)) for _ in range(3))
    t = generator.randint(-2, 2)
    return generator.choice(
        [
            *(f"Append({a}, {b})", f"Sum({a}, {b}, {c})", f"Sum({a})", f"Failover({a}, {b})", f"IfDefined({a})"),
            *(f"Offset({a}, {t})", f"Offset({a}, {t}, 1)", f"Round({a}, 3)", f"ReplaceIndex({a}, x, {t})"),
            *(f"Switch({a}, {b})", f"Switch({a})", f"Scale({t / 3}, {a})", f"Scale(1, {a})"),
        ]
    )


def test_descriptors_are_normalized_as_kaldi_does(kaldi):
    generator = random.Random(0)
    lines = [INPUT, "input-node name=other dim=4"]
    while len(lines) < 500:
        text = wild_descriptor(generator, 5)
        try:
            parse_descriptor(text)
        except NnetError:
            continue
        # A Sum of one term as the first in a Switch is refused by Kaldi, though its normal form is not.
        if "Switch(Sum" not in text:
            lines.append(f"output-node name=output{len(lines)} input={text}")
    model = kaldi("nnet3-init", "--binary=false", "-", "-", stdin="\n".join(lines)).stdout.decode()
    network = build_network(lines)
    assert [node_line(network, name) for name in network.nodes] == model.splitlines()[1 : len(lines) + 1]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([INPUT], "at least one"),
        ([INPUT, "", "outputnode name=output input=input"], "line 3: .*did you mean 'output-node'"),
        (["input name=input dim=4"], "line 1: 'input' starts a line of an xconfig"),
        ([INPUT, "relu-layer name=a dim=4"], "line 2: 'relu-layer' starts a line of an xconfig"),
        ([INPUT, INPUT, OUTPUT], "line 2: 'input' is already defined on line 1"),
        ([INPUT, OUTPUT, TANH, TANH], "already defined"),
        ([INPUT, OUTPUT + " objective=cubic"], "linear or quadratic"),
        ([INPUT, OUTPUT + " dim=4"], "unknown option 'dim'"),
        (["input-node name=1st dim=4"], "not a name"),
        (["input-node name=Sum dim=4"], "reserved"),
        ([INPUT, "output-node name=output input=inptu"], r"line 2: .*no node 'inptu' \(did you mean 'input'"),
        ([INPUT, OUTPUT, "output-node name=b input=output"], "cannot be read"),
        ([INPUT, OUTPUT, "component-node name=a component=tanh input=input"], "no component 'tanh'"),
        ([INPUT, OUTPUT, TANH, "component-node name=a component=tanh input=Append(input, input)"], "8, .* takes 4"),
        ([INPUT, "output-node name=output input=Sum(input, Const(1, 3))"], "different dimensions"),
        ([INPUT, OUTPUT, "dim-range-node name=r input-node=input dim-offset=2 dim=3"], "is 5, .* dimension 4"),
        ([INPUT, OUTPUT, "dim-range-node name=r input-node=r dim-offset=0 dim=3"], "cannot read another"),
        (["input-node name=a_input dim=4", TANH, "component-node name=a component=tanh input=a_input"], "reserves"),
    ],
)
def test_bad_networks_are_refused(lines, message):
    with pytest.raises(NnetError, match=message):
        build_network(lines)


def test_only_the_seed_decides_the_parameters(tmp_path):
    config = random_network(1).config
    (tmp_path / "clean").write_text(config)
    (tmp_path / "messy").write_bytes(("\ufeff" + config.replace("\n", " # é\r\n\r\n\t").replace(" ", " \t")).encode())

    def model(name, seed):
        write_network(read_config(str(tmp_path / name), seed), str(tmp_path / "model"))
        return (tmp_path / "model").read_bytes()

    assert model("clean", -1) == model("messy", -1) != model("clean", 1)


def test_random_networks_cover_every_type_and_form():
    text = "".join(random_network(seed).config for seed in range(60))
    forms = ["Append", "Sum", "Failover", "IfDefined", "Const", "Scale", "Offset", "Round", "ReplaceIndex", "Switch"]
    assert [word for word in [*LAYER_TYPES, *forms, "dim-range-node"] if word not in text] == []


def test_random_networks_leave_out_what_is_switched_off():
    text = "".join(random_network(seed, smooth=True, deterministic=True).config for seed in range(60))
    assert [word for word in ("Rectified", "Dropout", "self-repair-scale", "orthonormal") if word in text] == []


def test_the_repeated_max_change_that_kaldis_script_writes():
    config = """
        input-node name=input dim=2
        component name=a type=LinearComponent input-dim=2 output-dim=2 max-change=0.75 max-change=1.5
        component-node name=a component=a input=input
        output-node name=output input=a"""
    assert build_network(config.splitlines(), 0).components["a"].max_change == 0.75
