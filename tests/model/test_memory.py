"""A node's memory, and components that are recurrent in themselves: configs, plans and sharing."""

import numpy as np
import pytest

from nnet.errors import NnetError
from nnet.model.context import depends_on_chunking, ignores_extra_right_context, simple_context
from nnet.model.files import read_model, write_network
from nnet.model.frame_keys import pack, times
from nnet.model.frames import plan_frames
from nnet.model.network import with_sources_renamed
from tests.cli.outcomes import the_error
from tests.random_data import network_of, read_matrices, succeed, write_table
from tests.sequence_networks import DECODERS, layer, sequence_config

ATTENTION = "input-dim=16 memory-dim=16"
PLAIN = sequence_config(*DECODERS["plain"])


def lone_lstm(options="", wiring="input=input"):
    lstm = layer("lstm", "AttentionLstm", f"input-dim=2 cell-dim=2 {options}", wiring)
    return network_of(f"input-node name=input dim=2\n{lstm}\noutput-node name=output input=lstm")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (layer("top", "AdditiveAttention", ATTENTION, "input=phones"), "needs memory="),
        (layer("top", "AdditiveAttention", ATTENTION, "input=phones memory=source"), "dimension 1, but .* takes 16"),
        (layer("top", "AdditiveAttention", ATTENTION, "input=phones memory=encode"), "did you mean 'encoder'"),
        (layer("top", "Tanh", "dim=16", "input=phones memory=encoder"), "takes none"),
        (
            layer(
                "top",
                "Composite",
                "num-components=1 component1='type=AttentionLstmComponent input-dim=16 cell-dim=16'",
                "input=phones",
            ),
            "cannot be part of a",
        ),
    ],
)
def test_bad_configs(line, message):
    with pytest.raises(NnetError, match=message):
        network_of(sequence_config(line))


@pytest.mark.parametrize(
    ("options", "wiring", "message"),
    [
        ("", "input=Sum(input, IfDefined(Offset(lstm, -1)))", "cannot lie on a cycle"),
        ("memory-dim=2", "input=input memory=lstm", "cannot lie on a cycle"),
    ],
)
def test_an_lstm_on_a_cycle_is_refused(options, wiring, message):
    with pytest.raises(NnetError, match=message):
        plan_frames(lone_lstm(options, wiring), {"input": pack([0])}, {"output": pack([0])})


def test_a_memory_on_its_own_cycle_is_refused():
    network = network_of(sequence_config(layer("top", "AdditiveAttention", ATTENTION, "input=phones memory=top")))
    with pytest.raises(NnetError, match="the memory of 'top' depends on 'top' itself"):
        plan_frames(network, {"input": pack([0])}, {"output": pack([0])})


def test_a_memory_survives_files_and_renaming(tmp_path):
    network = network_of(PLAIN)
    write_network(network, str(tmp_path / "model"))
    assert read_model(str(tmp_path / "model")).network.nodes == network.nodes
    assert with_sources_renamed(network.nodes["top"], {"encoder": "other"}).memory.name == "other"
    assert network.orphan_nodes() == []


def test_the_memory_is_what_can_be_computed_in_the_wanted_sequences():
    wiring = "input=phones memory=Sum(Offset(letters, -1), Offset(letters, 1))"
    network = network_of(sequence_config(layer("top", "AdditiveAttention", ATTENTION, wiring)))
    source = np.r_[pack(range(5)), pack(range(3), n=1), pack(range(9), n=2), pack(range(2), n=3)]
    plans = plan_frames(network, {"source": source, "input": pack(0, n=range(4))}, {"output": pack(0, n=[0, 1])})
    assert plans["top"].memory.frames.tolist() == sorted([*pack([1, 2, 3]), *pack([1], n=1)])
    with pytest.raises(NnetError, match=r"t=0 \(n=3\), since its memory"):
        plan_frames(network, {"source": source, "input": pack(0, n=range(4))}, {"output": pack(0, n=[0, 3])})


@pytest.mark.parametrize(("options", "expected"), [("", range(-2, 7)), ("reverse=true", range(3, 10))])
def test_an_lstm_runs_from_the_edge_of_its_input_to_the_last_frame_wanted(options, expected):
    network = lone_lstm(options, "input=Sum(input, Offset(input, -1))")
    plans = plan_frames(network, {"input": pack(range(-3, 10))}, {"output": pack([3, 6])})
    assert times(plans["lstm"].frames).tolist() == list(expected)
    assert simple_context(network) == (1, 0)
    assert depends_on_chunking(network, "output")
    assert ignores_extra_right_context(network) == (not options)


def test_nnet_compute_starts_each_chunk_afresh(tmp_path):
    write_network(lone_lstm(), str(tmp_path / "model"))
    features = write_table(
        tmp_path / "features", [np.tile(np.random.default_rng(0).random((5, 2), np.float32), (2, 1))]
    )
    succeed("compute", "--use-gpu=no", "--frames-per-chunk=5", tmp_path / "model", features, f"ark:{tmp_path}/out")
    (output,) = read_matrices(tmp_path / "out").values()
    np.testing.assert_allclose(output[5:], output[:5], rtol=1e-5)


def test_parameters_are_shared_by_name_and_shape(caplog):
    donor = network_of(sequence_config(layer("top", "AttentionLstm", "input-dim=16 cell-dim=16", "input=phones")), 1)
    donor.components["letters"].table = np.zeros((9, 16), np.float32)
    network = network_of(PLAIN)
    shared = network.share_parameters(donor)
    assert [name for name in shared if name.startswith("top")] == [
        "top.input_weights",
        "top.recurrent_weights",
        "top.bias",
    ]
    assert network.components["top"].bias is donor.components["top"].bias
    assert network.components["top"].memory_dim == 16
    assert "Not sharing letters.table, which is 4 x 16 here and 9 x 16 there" in caplog.text


def test_nnet_init_takes_parameters_from_another_model(tmp_path, capfd):
    donor, config, model = (tmp_path / name for name in ("donor", "config", "model"))
    config.write_text(PLAIN)
    write_network(network_of(PLAIN, seed=5), str(donor))
    succeed("init", f"--share-parameters={donor}", config, model)
    assert model.read_bytes() == donor.read_bytes()
    write_network(lone_lstm(), str(donor))
    assert "has no parameter with the name" in the_error(capfd, "init", f"--share-parameters={donor}", config, model)
