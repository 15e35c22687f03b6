"""Chains of components: editing, switching, cloning, weight decay and the tree."""

from copy import deepcopy

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.components.composite import CompositeComponent, Link
from nnet.errors import NnetError
from nnet.inference.forward import ChunkShape, ForwardPass, InferenceOptions
from nnet.model.chains import count_parameters, find_part
from nnet.model.config import build_network
from nnet.model.edits import apply_edits
from nnet.model.files import read_model, write_network
from nnet.model.info import info_lines
from nnet.training.trainer import Trainer, TrainingOptions
from tests.cli.outcomes import the_error
from tests.components.test_formats import read, written
from tests.model.kaldi_models import single_component
from tests.random_data import network_of, random_example, read_matrices, succeed, write_examples, write_table

AFFINE = "type=NaturalGradientAffineComponent input-dim={} output-dim={} learning-rate=0.125"
PLAIN = "type=AffineComponent input-dim=4 output-dim=4 learning-rate=0.125"
TANH = "type=TanhComponent dim=4"
FEATURES = np.random.default_rng(0).standard_normal((5, 1, 4), np.float32)


def chain_options(*members):
    numbered = (f"component{number}='{member}'" for number, member in enumerate(members, 1))
    return f"type=CompositeComponent num-components={len(members)} {' '.join(numbered)}"


def chain_network(*members):
    return network_of(f"""
        input-node name=input dim=4
        component name=c {chain_options(*members or (AFFINE.format(4, 4), TANH, AFFINE.format(4, 3)))}
        component-node name=c component=c input=input
        output-node name=output input=c objective=quadratic
    """)


def edited(network, edits):
    apply_edits(network, edits.split(";"))
    return network


def output_of(network):
    return ForwardPass(network, InferenceOptions()).run(ReferenceBackend(), ChunkShape(5, 0, 0), FEATURES).copy()


def affine(component, values):
    return values @ component.weights.T + component.bias


def trained(network, **options):
    network = deepcopy(network)
    trainer = Trainer(network, ReferenceBackend(), TrainingOptions(max_param_change=0, **options))
    trainer.train(random_example(network, np.random.default_rng(0), sequences=2, frames=range(3)))
    trainer.save()
    return network


def moved(network):
    """The positions of the members of `c` that a step changes."""
    pairs = enumerate(zip(*(own.components["c"].chain for own in (network, trained(network))), strict=True), 1)
    return [at for at, (old, new) in pairs if old.parameters() and not np.array_equal(old.weights, new.weights)]


def test_edits_from_python():
    first, middle, last = map(single_component, (AFFINE.format(2, 4), TANH, AFFINE.format(4, 3)))
    chain = CompositeComponent.of(first)
    chain.append(last)
    chain.insert(2, middle)
    assert (chain.chain, chain.input_dim, chain.output_dim) == ((first, middle, last), 2, 3)
    assert written(read(written(chain, True), True), True) == written(chain, True)
    assert [chain.delete_last() for _ in range(3)] == [last, middle, first]
    assert (chain.input_dim, chain.output_dim) == (0, 0)
    with pytest.raises(NnetError, match="the chain is empty"):
        chain.delete_last()
    with pytest.raises(NnetError, match="at least one member"):
        written(chain, True)


def test_a_refused_edit_names_both_sides_and_changes_nothing():
    first, last = map(single_component, (AFFINE.format(2, 4), AFFINE.format(4, 3)))
    chain = CompositeComponent.of(first, last)
    for position, dims, message in [
        (2, (5, 4), "component1 is a NaturalGradientAffineComponent from 2 to 4, and component2 is a .* from 5 to 4"),
        (2, (4, 5), "component2 is a .* from 4 to 5, and component3 is a .* from 4 to 3"),
        (0, (2, 2), "position must be between 1 and 3, not 0"),
        (4, (3, 3), "position must be between 1 and 3, not 4"),
    ]:
        with pytest.raises(NnetError, match=message):
            chain.insert(position, single_component(AFFINE.format(*dims)))
    for again in (chain, first):
        with pytest.raises(NnetError, match="only once"):
            chain.append(again)
    with pytest.raises(NnetError, match="from 2 to 4, so its forward pass cannot be left out"):
        chain.activate(1, forward=False)
    assert (chain.chain, chain.links) == ((first, last), (Link(), Link()))


def test_an_empty_chain_cannot_run():
    network = chain_network(TANH)
    network.components["c"].delete_last()
    with pytest.raises(NnetError, match="at least one member"):
        output_of(network)


def test_edited_and_nested_chains_compute_in_order_and_kaldi_agrees(kaldi, tmp_path):
    write_network(chain_network(), str(tmp_path / "0.raw"))
    edits = f"""delete-last-member name=c; append-member name=c component=c; append-member name=c/3 {PLAIN}
        insert-member name=c position=1 type=SigmoidComponent dim=4"""
    succeed("copy", f"--edits={edits}", tmp_path / "0.raw", tmp_path / "1.raw")
    network = read_model(str(tmp_path / "1.raw")).network
    first, last = find_part(network, "c/2"), find_part(network, "c/4/3")
    expected = affine(last, np.tanh(affine(first, np.tanh(affine(first, 1 / (1 + np.exp(-FEATURES)))))))
    np.testing.assert_allclose(output_of(network), expected, atol=1e-5)
    features = write_table(tmp_path / "features", [FEATURES[:, 0]])
    kaldi("nnet3-compute", "--use-gpu=no", tmp_path / "1.raw", features, f"ark:{tmp_path}/theirs")
    np.testing.assert_allclose(read_matrices(tmp_path / "theirs")["key000"], expected[:, 0], atol=1e-5)


def test_a_chain_may_be_empty_between_edits():
    network = edited(chain_network(TANH), f"delete-last-member name=c; append-member name=c {AFFINE.format(4, 7)}")
    assert output_of(network).shape == (5, 1, 7)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ("append-member name=c type=TanhComponent dim=5", "line 1: component 'c': component4 takes 5 columns"),
        (f"insert-member name=c position=1 {AFFINE.format(5, 4)}", "dimension 4, but component 'c' takes 5"),
        ("append-member name=c type=DropoutComponent dim=3", "cannot be part of"),
        ("append-member name=c/2 component=c", "'c/2' is a TanhComponent from 4 to 4, not a CompositeComponent"),
        ("delete-last-member name=d", "there is no component 'd'"),
        (";".join(["delete-last-member name=c"] * 3), "line 3: component 'c': a CompositeComponent needs at least"),
        ("activate-member name=c position=4", "position must be between 1 and 3"),
        ("activate-member name=c position=2 foward=false", "did you mean 'forward'"),
        ("clone-component name=c new-name=c", "already a component 'c'"),
        ("append-member name=c type=TanhComponent dim=3 share-id=1", "no parameters of its own"),
        (
            f"clone-component name=c new-name=d share-parameters=true; append-member name=d {AFFINE.format(3, 3)}"
            " share-id=1",
            "share-id=1 ties 'c/1', a NaturalGradientAffineComponent from 4 to 4 [4 x 4, 4], to 'd/4'",
        ),
        (
            "insert-member name=c position=1 component=c/2; clone-component name=c new-name=d;"
            "delete-last-member name=d; insert-member name=c position=1 component=d;"
            f"append-member name=c/1 {AFFINE.format(4, 6)}",
            "component1 is a CompositeComponent from 4 to 6, and component2 is a TanhComponent from 4 to 4",
        ),
    ],
)
def test_bad_edits(capfd, tmp_path, edits, message):
    write_network(chain_network(), str(tmp_path / "0.raw"))
    assert message in the_error(capfd, "copy", f"--edits={edits}", tmp_path / "0.raw", tmp_path / "1.raw")
    assert not (tmp_path / "1.raw").exists()


@pytest.mark.parametrize("depth", [40, 2000])
def test_nesting_has_a_limit(depth):
    innermost = "<PnormComponent> <InputDim> 4 <OutputDim> 2 </PnormComponent> "
    opening, closing = "<CompositeComponent> <MaxRowsProcess> 1 <NumComponents> 1 ", "</CompositeComponent> "
    with pytest.raises(NnetError, match="nested more than 32 deep"):
        read((opening * depth + innermost + closing * depth).encode())


def test_a_member_without_its_forward_pass_is_the_identity():
    network = edited(chain_network(), "activate-member name=c position=1 forward=false")
    np.testing.assert_allclose(output_of(network), affine(find_part(network, "c/3"), np.tanh(FEATURES)), atol=1e-5)
    assert moved(network) == [3]
    assert "forward=false }" in info_lines(network)[-1]
    edited(network, "activate-member name=c position=1")
    assert written(network.components["c"], True) == written(chain_network().components["c"], True)


@pytest.mark.parametrize(("position", "expected"), [(1, [2, 3]), (2, [3]), (3, [])])
def test_a_member_without_its_backward_pass_stops_the_gradient(position, expected):
    network = chain_network(*[AFFINE.format(4, 4) + " weight-decay=0.5"] * 3)
    before = output_of(network)
    edited(network, f"activate-member name=c position={position} backward=false")
    np.testing.assert_array_equal(output_of(network), before)
    assert moved(network) == expected


def test_a_frozen_member_passes_the_gradient():
    network = chain_network(*[AFFINE.format(4, 4)] * 3)
    edited(network, "set-learning-rate-factor name=c/2 learning-rate-factor=0").set_learning_rate(0.1)
    assert moved(network) == [1, 3]


@pytest.mark.parametrize("binary", [False, True])
def test_switches_are_cloned_and_saved(binary):
    network = chain_network(f"{PLAIN} backward=false share-id=7", f"{TANH} forward=false")
    edited(network, "clone-component name=c new-name=d")
    assert network.components["d"].links == (Link(backward=False), Link(forward=False))
    assert read(written(network.components["c"], binary), binary).links == (Link(True, False, 7), Link(False))


@pytest.mark.parametrize("shared", ["true", "false"])
def test_a_shared_clone_trains_as_one_component_in_two_nodes(tmp_path, shared):
    def with_second_node(network, component):
        lines = [f"component-node name=d component={component} input=c", "output-node name=output input=d"]
        return build_network([lines[0], f"{lines[1]} objective=quadratic"], existing=network)

    members = AFFINE.format(4, 4), TANH
    expected = find_part(trained(with_second_node(chain_network(*members), "c")), "c/1").weights
    network = edited(chain_network(*members), f"clone-component name=c new-name=d share-parameters={shared}")
    write_network(with_second_node(network, "d"), str(tmp_path / "model"))
    network = trained(read_model(str(tmp_path / "model")).network)
    alike = [np.allclose(find_part(network, name).weights, expected, atol=1e-5) for name in ("c/1", "d/1")]
    assert (alike, count_parameters(network)) == (([True, True], 20) if shared == "true" else ([False, False], 40))


def test_members_with_one_share_id_are_one_layer():
    network = chain_network(f"{PLAIN} share-id=1", TANH, f"{PLAIN} share-id=1")
    layer = deepcopy(find_part(network, "c/1"))
    np.testing.assert_allclose(output_of(network), affine(layer, np.tanh(affine(layer, FEATURES))), atol=1e-5)
    edited(network, f"insert-member name=c position=1 {PLAIN} share-id=1; clone-component name=c new-name=d")
    assert all(np.array_equal(find_part(network, name).weights, layer.weights) for name in ("c/1", "c/4", "d/2"))
    assert [link.share_id for link in network.components["d"].links] == [2, 2, 0, 2]


def test_a_whole_run_writes_tied_members_alike(tmp_path):
    network = chain_network(f"{PLAIN} share-id=1", TANH, f"{PLAIN} share-id=1")
    write_network(network, str(tmp_path / "model"))
    egs = write_examples(tmp_path / "egs", [random_example(network, np.random.default_rng(0))])
    succeed("fit", "--use-gpu=no", "--num-epochs=1", tmp_path / "model", egs, tmp_path / "run")
    first, _, last = read_model(str(tmp_path / "run" / "final.raw")).network.components["c"].chain
    np.testing.assert_array_equal(first.weights, last.weights)
    assert not np.array_equal(first.weights, find_part(network, "c/1").weights)


@pytest.mark.parametrize("options", [{}, {"backstitch_training_scale": 1e-6}])
def test_the_update_uses_the_old_weights_and_decay_spares_the_bias(options):
    network = edited(chain_network(PLAIN, PLAIN), "set-weight-decay weight-decay=0.5")
    example = random_example(network, np.random.default_rng(0), sequences=2, frames=range(3))
    inputs, targets = example.io[0].features[np.isin(example.io[0].indexes[:, 1], range(3))], example.io[1].features
    first, second = network.components["c"].chain
    hidden = affine(first, inputs)
    error = targets - affine(second, hidden)
    sides = [(first, inputs, error @ second.weights), (second, hidden, error)]
    for new, (old, rows, gradient) in zip(trained(network, **options).components["c"].chain, sides, strict=True):
        np.testing.assert_allclose(new.weights, (1 - 0.125 * 0.5) * old.weights + 0.125 * gradient.T @ rows, atol=1e-3)
        np.testing.assert_allclose(new.bias, old.bias + 0.125 * gradient.sum(0), atol=1e-3)


def test_decay_spares_tables():
    with pytest.raises(NnetError, match="unknown option 'weight-decay'"):
        single_component("type=EmbeddingComponent num-symbols=3 embedding-dim=2 weight-decay=0.1")


def test_the_tree_counts_shared_parameters_once(capfd, tmp_path):
    network = chain_network(AFFINE.format(4, 500), "type=TanhComponent dim=500", AFFINE.format(500, 4))
    edits = "append-member name=c component=c share-parameters=true; activate-member name=c position=4 backward=false"
    write_network(edited(network, edits), str(tmp_path / "model"))
    succeed("info", "--tree", tmp_path / "model")
    assert capfd.readouterr().out.splitlines() == [
        "Component  Type                            Input  Output  Parameters     MB",
        "c          CompositeComponent                  4       4        4504  0.018  4 members",
        "  c/1      NaturalGradientAffineComponent      4     500        2500  0.010  share-id=1",
        "  c/2      TanhComponent                     500     500           0  0.000",
        "  c/3      NaturalGradientAffineComponent    500       4        2004  0.008  share-id=2",
        "  c/4      CompositeComponent                  4       4        4504  0.018  3 members, backward=false",
        "    c/4/1  NaturalGradientAffineComponent      4     500        2500  0.010  share-id=1, counted as c/1",
        "    c/4/2  TanhComponent                     500     500           0  0.000",
        "    c/4/3  NaturalGradientAffineComponent    500       4        2004  0.008  share-id=2, counted as c/3",
        "Total                                                           4504  0.018",
    ]
    assert "num-parameters: 4504" in info_lines(network)
