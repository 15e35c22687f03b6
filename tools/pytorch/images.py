"""The residual network of egs/images, on the first of Fashion-MNIST's training images."""

import runpy
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from nnet.data.images import ImageOptions, ImageSource
from nnet.model.config import build_network
from nnet.model.xconfig.expansion import read_xconfig
from nnet.training.trainer import TrainingOptions

RECIPE = Path(__file__).resolve().parents[2] / "egs" / "images"
CORPUS = Path("/usr/share/datasets/fashion-mnist")
LEARNING_RATE = 0.001
OPTIONS = TrainingOptions()
MINIBATCHES = 400
MINIBATCH_SIZE = 64


def prepare(folder, count):
    script = runpy.run_path(str(RECIPE / "local" / "prepare_data.py"))
    arrays = [array[: count * MINIBATCH_SIZE] for array in script["read_part"](CORPUS, "train")]
    (folder / "train.list").write_text("".join(script["write_part"](folder, "train", *arrays)))
    options = ImageOptions(str(folder / "images"), color=False, mirror=True, mean=(73,), scale=0.011)
    examples = list(ImageSource(str(folder / "train.list"), options, 10).minibatches(0, 0, MINIBATCH_SIZE))
    return build_network(read_xconfig(str(RECIPE / "conf" / "network.xconfig")).lines), examples


def holding(layer, weights, bias):
    with torch.no_grad():
        layer.weight.copy_(weights)
        layer.bias.copy_(torch.tensor(bias))
    return layer


def convolution(component):
    inputs, outputs = component.num_filters_in, component.num_filters_out
    weights = torch.tensor(component.weights).reshape(outputs, 3, 3, inputs).permute(0, 3, 1, 2)
    return holding(nn.Conv2d(inputs, outputs, 3, component.height_subsample_out, padding=1), weights, component.bias)


def activation(batchnorm, inplace=True):
    return nn.Sequential(nn.ReLU(inplace), nn.BatchNorm2d(batchnorm.block_dim, batchnorm.epsilon, affine=False))


class Residual(nn.Module):
    def __init__(self, components, name):
        super().__init__()
        self.branch = nn.Sequential(
            activation(components[f"{name}.batchnorm1"], inplace=False),
            convolution(components[f"{name}.conv1"]),
            activation(components[f"{name}.batchnorm2"]),
            convolution(components[f"{name}.conv2"]),
        )

    def forward(self, x):
        return self.branch(x).add_(x)


class Model(nn.Module):
    def __init__(self, network):
        super().__init__()
        components = network.components
        affine = components["output.affine"]
        self.layers = nn.Sequential(
            convolution(components["cnn1.conv"]),
            activation(components["cnn2.batchnorm"]),
            convolution(components["cnn2.conv"]),
            Residual(components, "res3"),
            activation(components["cnn4.batchnorm"]),
            convolution(components["cnn4.conv"]),
            Residual(components, "res5"),
            activation(components["last.batchnorm"]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            holding(nn.Linear(affine.input_dim, affine.output_dim), torch.tensor(affine.weights), affine.bias),
        ).to(memory_format=torch.channels_last)

    def tensors(self, example):
        images, labels = (io.features for io in example.io)
        pixels = torch.tensor(images).reshape(len(labels), 28, 28, 1).permute(0, 3, 1, 2)
        return pixels, torch.tensor(labels.indices, dtype=torch.long)

    def forward(self, pixels, labels):
        return -functional.cross_entropy(self.layers(pixels), labels, reduction="sum")
