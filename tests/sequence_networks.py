"""Small sequence-to-sequence networks from the letters a, b, c to the phones X, Y, and their whole forward pass."""

import numpy as np

from nnet.backends.reference import ReferenceBackend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.scope import TEST_MODE
from nnet.data.symbols import SymbolTable
from nnet.model.frame_keys import pack
from nnet.tensor.graph import Graph

LETTERS = SymbolTable({"<eps>": 0, "a": 1, "b": 2, "c": 3})
PHONES = SymbolTable({"<eps>": 0, "<s>": 1, "</s>": 2, "X": 3, "Y": 4})


def layer(name, kind, options, wiring):
    return f"component name={name} type={kind}Component {options}\ncomponent-node name={name} component={name} {wiring}"


def sequence_config(*decoder, dim=16):
    """The lines may read `encoder` and `phones`, and must define `top`. All three have `dim` columns."""
    return "\n".join(
        [
            "input-node name=source dim=1",
            "input-node name=input dim=1",
            layer("letters", "Embedding", f"num-symbols=4 embedding-dim={dim} param-stddev=1", "input=source"),
            layer("encoder", "AttentionLstm", f"input-dim={dim} cell-dim={dim} reverse=true", "input=letters"),
            layer("phones", "Embedding", f"num-symbols=5 embedding-dim={dim} param-stddev=1", "input=input"),
            *decoder,
            layer("logits", "Affine", f"input-dim={dim} output-dim=5 param-stddev=2 bias-stddev=0", "input=top"),
            layer("log-softmax", "LogSoftmax", "dim=5", "input=logits"),
            "output-node name=output input=log-softmax\n",
        ]
    )


DECODERS = {
    "plain": [layer("top", "AttentionLstm", "input-dim=16 cell-dim=16 memory-dim=16", "input=phones memory=encoder")],
    "stacked, with resets and a mask": [
        layer(
            "lower",
            "AttentionLstm",
            "input-dim=16 cell-dim=6 memory-dim=16 use-resets=true use-mask=true",
            "input=Append(phones, Const(0.5, 1)) memory=Append(encoder, Sum(source, Const(-1, 1)))",
        ),
        layer(
            "top",
            "AttentionLstm",
            "input-dim=6 cell-dim=5 memory-dim=32 projection-dim=16",
            "input=lower memory=Append(letters, IfDefined(Offset(encoder, 1)))",
        ),
    ],
    "a cycle of nodes": [
        layer(
            "gates",
            "Affine",
            "input-dim=48 output-dim=16",
            "input=Append(phones, IfDefined(Offset(found, -1)), IfDefined(Offset(Scale(0.5, top), -2)))",
        ),
        layer("top", "Tanh", "dim=16", "input=gates"),
        layer("found", "AdditiveAttention", "input-dim=16 memory-dim=16 attention-dim=4", "input=top memory=encoder"),
    ],
    "Kaldi's cell": [
        layer("gates", "Affine", "input-dim=32 output-dim=64", "input=Append(phones, IfDefined(Offset(top, -1)))"),
        layer(
            "cell",
            "LstmNonlinearity",
            "cell-dim=16 self-repair-scale=0",
            "input=Append(gates, IfDefined(Offset(c, -1)))",
        ),
        layer("truncated", "BackpropTruncation", "dim=32 scale=0.9", "input=cell"),
        "dim-range-node name=c input-node=truncated dim-offset=0 dim=16",
        layer("later", "Tanh", "dim=16 self-repair-scale=0", "input=Sum(letters, IfDefined(Offset(later, 1)))"),
        layer("top", "AdditiveAttention", "input-dim=32 memory-dim=16 attention-dim=4", "input=cell memory=later"),
    ],
    "no attention": [
        layer("top", "AttentionLstm", "input-dim=32 cell-dim=16", "input=Append(phones, ReplaceIndex(encoder, t, 0))")
    ],
}


def teacher_forced(network, source, previous):
    """[frames, sequences, symbols] of log-probabilities for `previous` [frames, sequences], and what was exposed."""
    backend, graph, previous = ReferenceBackend(np.float64), Graph(np.float64), np.array(previous)
    frames = pack(np.arange(len(previous)))
    request = Request({"source": pack(np.arange(len(source))), "input": frames}, {"output": frames}, previous.shape[1])
    trace = Trace(graph, NetworkState(network), request, TEST_MODE)
    backend.write(trace.inputs["source"], np.repeat(source, previous.shape[1]))
    backend.write(trace.inputs["input"], previous)
    names, output = list(network.nodes), trace.outputs["output"].export("output")
    weights = {names[node]: own.export(name) for (node, name), own in trace.exposed.items() if name == "weights"}
    backend.run(lower(graph))
    return backend.read(output), {name: backend.read(own)[..., 0] for name, own in weights.items()}
