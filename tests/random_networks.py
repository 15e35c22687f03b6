"""Seeded random feed-forward networks that Kaldi accepts, and example config lines for every component type.

Every network can compute `output` at any t (with x = 0) from `input` at x = 0, given enough context.
"""

import random
from typing import NamedTuple

from nnet.components.registry import COMPONENT_TYPES

KALDI_FACTORY = """
Affine BackpropTruncation BatchNorm BlockAffine ClipGradient Composite Constant ConstantFunction Convolution Distribute
Dropout DropoutMask ElementwiseProduct FixedAffine FixedBias FixedScale GeneralDropout GruNonlinearity Linear LogSoftmax
LstmNonlinearity Maxpooling NaturalGradientAffine NaturalGradientPerElementScale NaturalGradientRepeatedAffine NoOp
Normalize OutputGruNonlinearity PerElementOffset PerElementScale Permute Pnorm RectifiedLinear RepeatedAffine
RestrictedAttention ScaleAndOffset Sigmoid Softmax SpecAugmentTimeMask StatisticsExtraction StatisticsPooling SumBlock
SumGroup Tanh Tdnn TimeHeightConvolution
"""
KALDI_TYPES = {f"{name}Component" for name in KALDI_FACTORY.split()}

# Tests pin seeds, so this order is fixed.
LAYER_TYPES = (
    "AffineComponent",
    "NaturalGradientAffineComponent",
    "LinearComponent",
    "FixedAffineComponent",
    "TdnnComponent",
    "TimeHeightConvolutionComponent",
    "RectifiedLinearComponent",
    "SigmoidComponent",
    "TanhComponent",
    "SoftmaxComponent",
    "LogSoftmaxComponent",
    "NoOpComponent",
    "BatchNormComponent",
    "NormalizeComponent",
    "DropoutComponent",
    "GeneralDropoutComponent",
)


def example_lines(*types):
    """The examples of these component types, or of all of Kaldi's, as `type=... options`."""
    names = types or sorted(KALDI_TYPES)
    return [f"type={name} {options}" for name in names for options in COMPONENT_TYPES[name].examples]


class RandomNetwork(NamedTuple):
    config: str
    input_dims: dict
    output_dims: dict


def random_network(
    seed,
    *,
    layers=None,
    smooth=False,
    deterministic=False,
    max_convolution_rank=None,
    objective="linear",
    second_output=False,
    ivector=False,
    chunk_dependent=True,
):
    """A random config, with the dimensions of its inputs and outputs by name.

    layers: how many random layers come before the output's affine (default: 3 to 7).
    smooth: no rectified linear units.
    deterministic: nothing that draws random numbers in training (dropout, self-repair, orthonormal constraints).
    max_convolution_rank: a bound on the convolutions' natural-gradient ranks. They are always below the number of
        rows that each estimator sees (filters for the input side, patch size + 1 for the output side).
    objective: of every output. "linear" outputs end in a log-softmax, "quadratic" ones in an affine.
    second_output: add `output-2`, which branches off a random layer.
    ivector: add an `ivector` input, read at t = 0.
    chunk_dependent: allow IfDefined, Failover, optional convolution offsets and ReplaceIndex on t.
        ReplaceIndex on t appears only under IfDefined, since frame 0 need not be in every chunk.
    """
    builder = _Builder(random.Random(seed), smooth, deterministic, max_convolution_rank, chunk_dependent)
    return builder.build(layers, objective, second_output, ivector)


class _Builder:
    def __init__(self, generator, smooth, deterministic, max_convolution_rank, chunk_dependent):
        self.random = generator
        self.deterministic = deterministic
        self.max_convolution_rank = max_convolution_rank or 80
        self.chunk_dependent = chunk_dependent
        self.lines = []
        self.dims = {}  # of the nodes that descriptors may read
        self.shareable = []  # (component, input dim, output dim)
        excluded = {"RectifiedLinearComponent"} if smooth else set()
        excluded |= {"DropoutComponent", "GeneralDropoutComponent"} if deterministic else set()
        self.types = [name for name in LAYER_TYPES if name not in excluded]

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, **choices):
        """About a third of these options, each with one of its values."""
        chosen = [(name, self.random.choice(values)) for name, values in choices.items() if self.chance(0.35)]
        return "".join(f" {name.replace('_', '-')}={value}" for name, value in chosen)

    def divisor(self, dim, least=1):
        return self.random.choice([size for size in range(least, dim + 1) if dim % size == 0] or [dim])

    def build(self, layers, objective, second_output, ivector):
        inputs = {"input": self.random.choice([4, 6, 8, 9, 12])}
        self.dims.update(inputs)
        if ivector:
            inputs["ivector"] = self.random.randint(2, 4)
        self.lines += [f"input-node name={name} dim={dim}" for name, dim in inputs.items()]
        last = "input"
        if ivector:
            descriptor = "Append(input, ReplaceIndex(ivector, t, 0))"
            last = self.add("adapt", "NaturalGradientAffineComponent", descriptor, sum(inputs.values()))
        for index in range(layers or self.random.randint(3, 7)):
            last = self.layer(f"layer{index}", last)
        heads = {"output": last} | ({"output-2": self.random.choice(list(self.dims))} if second_output else {})
        outputs = {}
        for name, source in heads.items():
            top = self.add(f"{name}.affine", "NaturalGradientAffineComponent", source, self.dims[source])
            if objective == "linear":
                top = self.add(f"{name}.log-softmax", "LogSoftmaxComponent", top, self.dims[top])
            elif self.chance(0.3):
                self.dims[descriptor := f"Sum(Offset({top}, 1), {top})"] = self.dims[top]
                top = descriptor
            self.lines.append(f"output-node name={name} input={top} objective={objective}")
            outputs[name] = self.dims[top]
        return RandomNetwork("\n".join(self.lines) + "\n", inputs, outputs)

    def layer(self, name, previous):
        """Every layer reads the one before it, so that no node is an orphan."""
        if self.dims[previous] > 16 or (self.dims[previous] > 4 and self.chance(0.15)):
            dim = self.random.randint(3, min(12, self.dims[previous] - 1))
            offset = self.random.randint(0, self.dims[previous] - dim)
            self.lines.append(f"dim-range-node name={name}.range input-node={previous} dim-offset={offset} dim={dim}")
            previous = f"{name}.range"
            self.dims[previous] = dim
        descriptor, dim = self.descriptor(previous)
        fitting = [(component, output_dim) for component, input_dim, output_dim in self.shareable if input_dim == dim]
        if fitting and self.chance(0.3):
            component, self.dims[name] = self.random.choice(fitting)
            self.lines.append(f"component-node name={name} component={component} input={descriptor}")
            return name
        return self.add(name, self.random.choice(self.types), descriptor, dim)

    def add(self, name, type_name, descriptor, input_dim):
        options, output_dim = self.options(type_name.removesuffix("Component"), input_dim)
        self.lines.append(f"component name={name} type={type_name} {options}")
        self.lines.append(f"component-node name={name} component={name} input={descriptor}")
        self.dims[name] = output_dim
        self.shareable.append((name, input_dim, output_dim))
        return name

    def descriptor(self, previous):
        """Text and dimension."""
        if self.chance(0.35):
            return previous, self.dims[previous]
        extra = self.random.choice([0, 0, 1, 1, 2])
        nodes = [previous] + [self.random.choice(list(self.dims)) for _ in range(extra)]
        parts, dim = [self.part(node) for node in nodes], sum(self.dims[node] for node in nodes)
        if self.chance(0.1):
            return f"Append({', '.join(parts)}, Const(0.5, 2))", dim + 2
        text = f"Append({', '.join(parts)})" if extra else parts[0]
        if "Const" not in text and self.chance(0.15):
            text = f"Offset({text}, {self.random.choice([-1, 1])})"  # left for the parser to move inside
        return text, dim

    def part(self, node):
        """A term of an Append that depends on `node`."""
        scales = {}  # a node may have only one scale in a part
        peer = self.random.choice([name for name, dim in self.dims.items() if dim == self.dims[node]])
        first, second = self.forwarding(node, scales), self.forwarding(peer, scales)
        forms = [first] * 4 + [
            f"Sum({first}, {second})",
            f"Sum({first}, {second}, {self.forwarding(node, scales)})",
            f"Sum({first}, Const(-0.25, {self.dims[node]}))",
            f"Scale(0.5, Sum({node}, Offset({peer}, 1)))",
        ]
        if self.chunk_dependent:
            far = self.random.choice([-6, -4, 4, 6])
            forms += [
                f"Sum({first}, IfDefined(Offset({second}, {far})))",
                f"Sum({second}, IfDefined(Offset(Sum({first}, {second}), {far})))",
                f"Failover(Offset({first}, {far}), {second})",
                f"Sum({first}, IfDefined(ReplaceIndex({second}, t, {self.random.randint(0, 3)})))",
            ]
        return self.random.choice(forms)

    def forwarding(self, node, scales, depth=2):
        scale = scales.setdefault(node, self.random.choice([1, 1, 1, 1, 0.66, -1.5]))
        if depth == 0 or self.chance(0.4):
            return node if scale == 1 else f"Scale({scale}, {node})"
        inner = self.forwarding(node, scales, depth - 1)
        offset = f"Offset({inner}, {self.random.randint(-3, 3)})"
        forms = [offset] * 5 + [f"Switch({inner}, {offset})", f"Offset(ReplaceIndex({inner}, x, 0), 1, 2)"]
        # Kaldi's modulus overlooks a period inside Round or ReplaceIndex, which makes the result depend on chunking.
        if "Round" in inner or "Switch" in inner:
            return self.random.choice(forms[:-1])
        return self.random.choice([*forms, f"Round({inner}, {self.random.choice([2, 3])})"])

    def options(self, kind, dim):
        """Text and output dimension."""
        if kind == "TimeHeightConvolution":
            return self.convolution(dim)
        if kind in ("Affine", "NaturalGradientAffine", "Linear", "FixedAffine", "Tdnn"):
            output_dim = self.random.choice([4, 6, 8, 9, 12])
            return f"input-dim={dim} output-dim={output_dim}{self.matrix_options(kind)}", output_dim
        # Normalizing one or two columns leaves next to nothing but rounding error in the derivative.
        block_dim = self.divisor(dim, least=3) if self.chance(0.4) else dim
        blocks = f"dim={dim}" + (f" block-dim={block_dim}" if block_dim != dim else "")
        repair = "" if self.deterministic else self.some(self_repair_scale=[1e-5, 1e-3])
        if kind == "Normalize":
            log_stddev = self.chance(0.3)
            text = f"{blocks} add-log-stddev={str(log_stddev).lower()}{self.some(target_rms=[0.5, 2])}"
            return text, dim + log_stddev * (dim // block_dim)
        text = {
            "RectifiedLinear": blocks + repair + self.some(self_repair_lower_threshold=[0.1]),
            "Sigmoid": f"dim={dim}{repair}",
            "Tanh": f"dim={dim}{repair}",
            "Softmax": f"dim={dim}",
            "LogSoftmax": f"dim={dim}",
            "NoOp": f"dim={dim}" + self.some(backprop_scale=[0.5, 2]),
            "BatchNorm": blocks + self.some(epsilon=[0.01, 0.1], target_rms=[0.5, 2]),
            "Dropout": f"dim={dim} dropout-proportion=0.25" + self.some(dropout_per_frame=["true"]),
            "GeneralDropout": blocks + self.some(dropout_proportion=[0, 0.2], continuous=["true"], time_period=[2, 5]),
        }[kind]
        return text, dim

    def training_options(self):
        return self.some(
            learning_rate=[0.0005, 0.002], learning_rate_factor=[0.5, 2], max_change=[0.02, 0.75], l2_regularize=[0.01]
        )

    def matrix_options(self, kind):
        if kind == "FixedAffine":
            return ""
        text = self.training_options() + self.some(param_stddev=[0.2, 0.4])
        if not self.deterministic:
            text += self.some(orthonormal_constraint=[-1, 1])
        if kind != "Linear":
            text += self.some(bias_stddev=[0, 0.3])
        if kind != "Affine":
            text += self.some(rank_in=[1, 2], rank_out=[1, 3], num_samples_history=[200, 5000])
        if kind in ("Linear", "Tdnn"):
            text += self.some(use_natural_gradient=["true", "false"])
        if kind in ("NaturalGradientAffine", "Linear"):
            text += self.some(alpha=[2, 6], update_period=[1, 3])
        if kind == "Tdnn":
            offsets = self.random.choice(["0", "-1,0", "0,1", "-1,0,1", "-3,0,3", "-2,1", "2,-1,0"])
            text += f" time-offsets={offsets}" + self.some(use_bias=["false"], alpha_in=[2], alpha_out=[6])
        return text

    def convolution(self, dim):
        height_in = self.divisor(dim, least=2)
        filters_in, filters_out = dim // height_in, self.random.randint(3, 5)
        step = self.random.choice([1, 1, 2, 3])
        height_out = (height_in - 1) // step + 1
        # Height offset 0 reaches every output height, and the others must be in range at one of them.
        usable = [height for height in (-2, -1, 1, 2) if -(height_out - 1) * step <= height < height_in]
        heights = sorted([0, *self.random.sample(usable, self.random.randint(0, min(2, len(usable))))])
        times = self.random.choice([[0], [-1, 0], [-1, 0, 1], [-3, 0, 3], [0, 2]])
        pairs = [(time, height) for time in times for height in heights]
        text = f"num-filters-in={filters_in} num-filters-out={filters_out} height-in={height_in}"
        text += f" height-out={height_out} height-subsample-out={step}"
        if self.chance(0.3):
            pairs = [pair for pair in pairs if pair == (0, 0) or self.chance(0.7)]
            text += " offsets=" + ";".join(f"{time},{height}" for time, height in reversed(pairs))
        else:
            text += f" time-offsets={','.join(map(str, times))} height-offsets={','.join(map(str, heights))}"
        if self.chunk_dependent and self.chance(0.3):
            text += " required-time-offsets=0"
        for side in ("in", "out"):
            limit = min(filters_out - 1, len(pairs) * filters_in, self.max_convolution_rank)
            text += f" rank-{side}={self.random.randint(1, limit)}"
        text += self.training_options() + self.some(
            bias_stddev=[0.3], use_natural_gradient=["false"], alpha_in=[2], alpha_out=[6], num_minibatches_history=[8]
        )
        return text, height_out * filters_out
