"""The encoder and attending decoder of egs/g2p, on the full minibatches of CMUdict."""

import runpy
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from nnet.data.merging import merge
from nnet.data.parallel_text import parallel_examples
from nnet.data.records import pack
from nnet.data.shuffling import shuffled
from nnet.data.symbols import SymbolTable
from nnet.model.config import read_config
from nnet.training.trainer import TrainingOptions

RECIPE = Path(__file__).resolve().parents[2] / "egs" / "g2p"
DICTIONARY = Path("/usr/share/pocketsphinx/model/en-us/cmudict-en-us.dict")
LEARNING_RATE = 0.002
OPTIONS = TrainingOptions(momentum=0.9)
MINIBATCHES = 1850  # an epoch
MINIBATCH_SIZE = 64
PAD_TO_MULTIPLE = 4


def prepare(folder, count):
    runpy.run_path(str(RECIPE / "local" / "prepare_data.py"))["prepare"](DICTIONARY, folder)
    texts = [str(folder / f"train.{side}") for side in ("letters", "phones")]
    tables = [SymbolTable.read(str(folder / f"{side}.txt")) for side in ("letters", "phones")]
    by_shape = defaultdict(list)
    for _, example in shuffled(parallel_examples(*texts, *tables, PAD_TO_MULTIPLE), 0):
        by_shape[tuple(len(io.indexes) for io in example.io)].append(example)
    groups = [
        own[end - MINIBATCH_SIZE : end]
        for own in by_shape.values()
        for end in range(MINIBATCH_SIZE, len(own) + 1, MINIBATCH_SIZE)
    ]
    examples = [merge(list(map(pack, group))) for group in shuffled(groups, 0)[:count]]
    return read_config(str(folder / "network.config")), examples


def linear(weights, bias=None):
    layer = nn.Linear(*weights.shape[::-1], bias=bias is not None)
    layer.weight.data = torch.tensor(weights)
    if bias is not None:
        layer.bias.data = torch.tensor(bias)
    return layer


def bidirectional(forward, backward):
    """PyTorch's own fused LSTM. Its gates are in the order i, f, g, o, and its second bias stays at zero."""
    layer = nn.LSTM(forward.input_dim, forward.cell_dim, bidirectional=True)
    order = np.arange(4 * forward.cell_dim).reshape(4, -1)[[0, 1, 3, 2]].ravel()
    for suffix, component in (("l0", forward), ("l0_reverse", backward)):
        for name, array in zip(("weight_ih", "weight_hh", "bias_ih"), component.parameters().values(), strict=True):
            getattr(layer, f"{name}_{suffix}").data = torch.tensor(array[order])
        getattr(layer, f"bias_hh_{suffix}").requires_grad_(False).zero_()
    return layer


class Attention(nn.Module):
    def __init__(self, component):
        super().__init__()
        self.keys = linear(component.key_weights, component.key_bias)
        self.query = linear(component.query_weights, component.query_bias)
        self.score = nn.Parameter(torch.tensor(component.score_weights))

    def forward(self, queries, keys, memory):
        """All are [sequences, frames, columns]."""
        scores = torch.tanh(keys[:, None] + self.query(queries)[:, :, None]) @ self.score
        return torch.bmm(scores.softmax(-1), memory)


class Decoder(nn.Module):
    """The keys and the product with the input are computed once, outside the loop."""

    def __init__(self, component):
        super().__init__()
        self.attention, self.cell_dim = Attention(component), component.cell_dim
        self.input = linear(component.input_weights, component.bias)
        self.fed_back = nn.Parameter(torch.tensor(np.hstack([component.recurrent_weights, component.context_weights])))

    def forward(self, x, memory):
        keys, size, outputs = self.attention.keys(memory), self.cell_dim, []
        cell = hidden = x.new_zeros(x.shape[1], size)
        for driven in self.input(x).unbind():
            context = self.attention(cell[:, None], keys, memory).squeeze(1)
            gates, g = torch.addmm(driven, torch.cat([hidden, context], 1), self.fed_back.T).split(3 * size, 1)
            i, f, o = gates.sigmoid().chunk(3, 1)
            cell = torch.addcmul(f * cell, i, g.tanh())
            hidden = o * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 1)


class Model(nn.Module):
    def __init__(self, network):
        super().__init__()
        components = network.components
        self.letters, self.phones = (
            nn.Embedding.from_pretrained(torch.tensor(components[name].table), freeze=False)
            for name in ("letters", "phones")
        )
        self.encoder = nn.ModuleList(
            bidirectional(components[f"forward{layer}"], components[f"backward{layer}"]) for layer in (1, 2)
        )
        self.decoder, self.glance = Decoder(components["decoder"]), Attention(components["glance"])
        hidden, final = (linear(components[name].weights, components[name].bias) for name in ("hidden", "final"))
        self.output = nn.Sequential(hidden, nn.Tanh(), final)

    def tensors(self, example):
        features = {io.name: io.features for io in example.io}
        source, previous = (
            torch.tensor(features[name].reshape(MINIBATCH_SIZE, -1).T.copy(), dtype=torch.long)
            for name in ("source", "input")
        )
        targets = features["output"]
        return source, previous, torch.tensor(np.where(targets.values > 0, targets.indices, -1), dtype=torch.long)

    def forward(self, source, previous, labels):
        memory = self.letters(source)
        for layer in self.encoder:
            memory, _ = layer(memory)
        memory = memory.transpose(0, 1).contiguous()
        decoded = self.decoder(self.phones(previous), memory)
        logits = self.output(torch.cat([decoded, self.glance(decoded, self.glance.keys(memory), memory)], 2))
        return -functional.cross_entropy(logits.flatten(0, 1), labels, ignore_index=-1, reduction="sum")
