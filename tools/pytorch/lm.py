"""The n-gram model of egs/lm, on the King James Bible."""

import runpy
import subprocess
from contextlib import redirect_stdout
from io import StringIO
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from nnet.data.ngrams import NgramMaker, ngram_examples
from nnet.data.symbols import SymbolTable, read_sentences
from nnet.model.config import build_network
from nnet.model.edits import apply_edits
from nnet.training.trainer import TrainingOptions

RECIPE = Path(__file__).resolve().parents[2] / "egs" / "lm"
LEARNING_RATE = 0.001
OPTIONS = TrainingOptions()
MINIBATCHES = 300
MINIBATCH_SIZE = 512


def prepare(folder, count):
    verses = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, text=True, check=True).stdout
    (folder / "text").write_text("".join(verse.partition(" ")[2] + "\n" for verse in verses.splitlines()))
    with redirect_stdout(StringIO()):
        runpy.run_path(str(RECIPE / "local" / "prepare_text.py"))["prepare"](str(folder / "text"), folder)
    table, config = SymbolTable.read(str(folder / "words.txt")), (RECIPE / "conf" / "network.config").read_text()
    network = build_network(config.replace("NUM_SYMBOLS", str(table.size)).splitlines())
    apply_edits(network, ["set-weight-decay weight-decay=0"])  # PyTorch's side has none
    ngrams = NgramMaker(table, network.dim("input") + 1).make(read_sentences(str(folder / "train.txt")))
    return network, list(islice(ngram_examples(ngrams, table.size, MINIBATCH_SIZE, 0), count))


def linear(component):
    layer = nn.Linear(component.input_dim, component.output_dim, bias=component.bias.size > 0)
    layer.weight.data = torch.tensor(component.weights)
    if component.bias.size:
        layer.bias.data = torch.tensor(component.bias)
    return layer


class Model(nn.Module):
    def __init__(self, network):
        super().__init__()
        components = network.components
        table, batchnorm = torch.tensor(components["words"].table), components["batchnorm"]
        self.kept = 1 - components["dropout"].dropout_proportion
        # Row 0 stands for -1.
        self.words = nn.Embedding.from_pretrained(
            functional.pad(table, (0, 0, 1, 0)), freeze=False, padding_idx=0, sparse=True
        )
        self.hidden = nn.Sequential(
            nn.Flatten(),
            linear(components["hidden"]),
            nn.ReLU(inplace=True),
            nn.BatchNorm1d(batchnorm.dim, batchnorm.epsilon, affine=False),
        )
        self.output = nn.Sequential(linear(components["bottleneck"]), linear(components["logits"]))

    def tensors(self, example):
        histories, labels = (io.features for io in example.io)
        return torch.tensor(histories + 1, dtype=torch.long), torch.tensor(labels.indices, dtype=torch.long)

    def forward(self, histories, labels):
        hidden = self.hidden(self.words(histories))
        hidden = hidden * torch.empty_like(hidden).bernoulli_(self.kept)  # Kaldi's dropout does not rescale
        return -functional.cross_entropy(self.output(hidden), labels, reduction="sum")
