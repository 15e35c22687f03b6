"""Seeded random networks that Kaldi accepts, with recurrences, pooling, attention and the x index.

Every network can compute `output` at any t (with x = 0) from `input` at x = 0, given its simple context. Each layer's
frames exist only near the input's, in t and in x, which is what ends the recurrences above it. All units are smooth,
and all feedback is damped, so that rounding errors do not grow.
"""

import random
from typing import NamedTuple

# Each is a method of _Builder.
CELLS = ("rnn", "simple_lstm", "lstm", "gru", "output_gru", "bidirectional")
ODD_CYCLES = (
    "failover_cycle",
    "switch_cycle",
    "round_cycle",
    "two_delay_cycle",
    "zigzag_cycle",
    "tdnn_cycle",
    "pooling_cycle",
    "x_cycle",
)
FEED_FORWARD = ("splice", "pooling", "attention", "distribute")
KINDS = CELLS + ODD_CYCLES + FEED_FORWARD


class RecurrentNetwork(NamedTuple):
    config: str
    input_dims: dict
    output_dims: dict
    kinds: tuple  # of its layers, from the input up


def random_recurrent_network(
    seed,
    *,
    layers=None,
    kinds=KINDS,
    natural_gradient=True,
    deterministic=False,
    objective="linear",
    second_output=False,
    ivector=False,
):
    """A random config, with the dimensions of its inputs and outputs by name.

    layers: how many layers come before the output's affine (default: 2 to 4).
    kinds: what the layers are drawn from. At least one is recurrent, if any of these is.
    natural_gradient: if false, no trained component uses it. The LSTM and GRU nonlinearities cannot turn it off, so
        they get a learning rate factor of 0.
    deterministic: nothing that draws random numbers in training (dropout masks of all ones, no self-repair).
    objective: of every output. "linear" outputs end in a log-softmax, "quadratic" ones in an affine.
    second_output: add `output-2`, which branches off a random layer.
    ivector: add an `ivector` input, read at t = 0.
    """
    generator = random.Random(seed)
    chosen = generator.choices(kinds, k=layers or generator.randint(2, 4))
    recurrent = [kind for kind in kinds if kind not in FEED_FORWARD]
    if recurrent and not set(chosen) & set(recurrent):
        chosen[generator.randrange(len(chosen))] = generator.choice(recurrent)
    return _Builder(generator, natural_gradient, deterministic).build(chosen, objective, second_output, ivector)


class _Value(NamedTuple):
    """A descriptor, which is often just a node's name."""

    text: str
    dim: int

    def within(self, template):
        return _Value(template.format(self.text), self.dim)

    def at(self, offset):
        return self.within(f"Offset({{}}, {offset})")

    def if_defined(self, offset):
        return self.at(offset).within("IfDefined({})")


def _append(*values):
    text = ", ".join(value.text for value in values)
    return _Value(f"Append({text})" if len(values) > 1 else text, sum(value.dim for value in values))


def _combine(form, *values):
    return _Value(f"{form}({', '.join(value.text for value in values)})", values[0].dim)


class _Builder:
    """A layer's method takes its name and the node below it, and returns its own top node."""

    def __init__(self, generator, natural_gradient, deterministic):
        self.random, self.natural_gradient, self.deterministic = generator, natural_gradient, deterministic
        self.lines = []

    def build(self, kinds, objective, second_output, ivector):
        inputs = {"input": self.random.randint(3, 6)} | ({"ivector": self.random.randint(2, 4)} if ivector else {})
        self.lines += [f"input-node name={name} dim={dim}" for name, dim in inputs.items()]
        tops = [_Value("input", inputs["input"])]
        if ivector:
            tops = [self.dense("adapt", _append(tops[0], _Value("ReplaceIndex(ivector, t, 0)", inputs["ivector"])))]
        for index, kind in enumerate(kinds):
            tops.append(getattr(self, kind)(f"{kind}{index}", tops[-1]))
        heads = {"output": tops[-1]} | ({"output-2": self.random.choice(tops)} if second_output else {})
        outputs = {}
        for name, source in heads.items():
            top = self.affine(f"{name}.affine", source, self.random.randint(3, 6))
            if objective == "linear":
                top = self.unit(f"{name}.log-softmax", "LogSoftmax", top)
            delayed = top.at(self.random.choice([0, 0, 2])) if name == "output" else top
            self.lines.append(f"output-node name={name} input={delayed.text} objective={objective}")
            outputs[name] = top.dim
        return RecurrentNetwork("\n".join(self.lines) + "\n", inputs, outputs, tuple(kinds))

    def chance(self, probability):
        return self.random.random() < probability

    def size(self):
        return self.random.randint(2, 5)

    def delay(self):
        return self.random.choice([-1, -1, -1, -2, -3, -3, -5, 1, 1, 2, 3])

    def node(self, name, kind, options, value, dim):
        self.lines.append(f"component name={name} type={kind}Component {options}")
        self.lines.append(f"component-node name={name} component={name} input={value.text}")
        return _Value(name, dim)

    def columns(self, name, node, offset, dim):
        self.lines.append(f"dim-range-node name={name} input-node={node.text} dim-offset={offset} dim={dim}")
        return _Value(name, dim)

    def halves(self, name, node, first_dim):
        first = self.columns(f"{name}.first", node, 0, first_dim)
        return first, self.columns(f"{name}.second", node, first_dim, node.dim - first_dim)

    def affine(self, name, value, dim):
        options = f"input-dim={value.dim} output-dim={dim} param-stddev={0.7 / value.dim**0.5:.3f} bias-stddev=0.3"
        return self.node(name, "NaturalGradientAffine" if self.natural_gradient else "Affine", options, value, dim)

    def unit(self, name, kind, value):
        return self.node(name, kind, f"dim={value.dim}", value, value.dim)

    def dense(self, name, value, dim=None, kind="Tanh"):
        return self.unit(name, kind, self.affine(f"{name}.affine", value, dim or self.size()))

    def product(self, name, first, second):
        options = f"input-dim={2 * first.dim} output-dim={first.dim}"
        return self.node(name, "ElementwiseProduct", options, _append(first, second), first.dim)

    def nonlinearity(self, name, kind, options, value, cell_dim):
        options += f" cell-dim={cell_dim} param-stddev=0.3" + " self-repair-scale=0" * self.deterministic
        return self.node(
            name, kind, options + " learning-rate-factor=0" * (not self.natural_gradient), value, 2 * cell_dim
        )

    def state(self, name, value, delay):
        """The node through which a cell reads its own past."""
        kind = self.random.choice(["BackpropTruncation", "BackpropTruncation", "ClipGradient", "NoOp"])
        options = f"dim={value.dim}"
        if kind == "BackpropTruncation":
            clipping, zeroing = self.random.choice([(30, 15), (0.5, 0.25), (0.2, 0)])
            options += f" clipping-threshold={clipping} zeroing-threshold={zeroing} recurrence-interval={abs(delay)}"
            options += f" zeroing-interval={self.random.choice([6, 20])} scale={self.random.choice([1, 0.85])}"
        elif kind == "ClipGradient":
            options += f" clipping-threshold={self.random.choice([15, 0.2])}"
            options += f" norm-based-clipping={self.random.choice(['true', 'false'])}"
            options += " self-repair-scale=0" * self.deterministic
        return self.node(name, kind, options, value, value.dim)

    def spliced(self, below):
        """A descriptor of any form, which is undefined far from the frames of `below`."""
        offset, other = self.random.sample(range(-3, 4), 2)
        first, second = below.at(offset), below.at(other)
        period = self.random.choice([2, 3])
        extras = [
            first,
            _combine("Sum", first, second),
            _combine("Sum", first.within("Scale(-0.5, {})"), _Value(f"Const(0.25, {below.dim})", below.dim)),
            _combine("Sum", first, second).within("IfDefined({})"),
            _combine("Failover", first, below),
            _combine("Switch", first, below.at(offset + 1)),  # a wider gap leaves holes, which Kaldi's context misses
            first.within(f"Round({{}}, {period})"),
            below.within(f"Offset(Round({{}}, {period}), 1)"),
            first.within("ReplaceIndex({}, x, 0)"),
            below.within("IfDefined(ReplaceIndex({}, t, 0))"),
        ]
        return _append(below, *self.random.sample(extras, self.random.choice([0, 0, 1, 2])))

    def rnn(self, name, below, delay=None):
        state, delay = _Value(f"{name}.state", self.size()), delay or self.delay()
        top = self.dense(name, _append(self.spliced(below), state.if_defined(delay)), state.dim)
        self.state(state.text, top, delay)
        return top

    def simple_lstm(self, name, below, delay=None):
        cell, delay = _Value(f"{name}.c", self.size()), delay or self.delay()
        recurrent = _Value(f"{name}.r", self.size())
        inputs, past = _append(self.spliced(below), recurrent.if_defined(delay)), cell.if_defined(delay)

        def gate(letter, peeped):
            options = f"dim={cell.dim} param-mean=0 param-stddev=0.3"
            peephole = self.node(f"{name}.{letter}.peephole", "PerElementScale", options, peeped, cell.dim)
            total = _combine("Sum", self.affine(f"{name}.{letter}.affine", inputs, cell.dim), peephole)
            return self.unit(f"{name}.{letter}", "Sigmoid", total)

        kept = self.product(f"{name}.kept", gate("f", past), past)
        added = self.product(f"{name}.added", gate("i", past), self.dense(f"{name}.g", inputs, cell.dim))
        self.state(cell.text, _combine("Sum", kept, added), delay)
        output = self.product(f"{name}.m", gate("o", cell), self.unit(f"{name}.h", "Tanh", cell))
        return self.project(name, output, recurrent, delay)

    def project(self, name, value, recurrent, delay):
        """An affine whose first columns are fed back as `recurrent`."""
        top = self.affine(name, value, recurrent.dim + self.random.randint(0, 2))
        self.state(recurrent.text, self.columns(f"{name}.fed-back", top, 0, recurrent.dim), delay)
        return top

    def lstm(self, name, below, delay=None):
        dim, delay, projected, dropout = self.size(), delay or self.delay(), self.chance(0.5), self.chance(0.4)
        state = _Value(f"{name}.state", dim + (self.size() if projected else dim))
        cell, recurrent = self.halves(state.text, state, dim)
        gates = self.affine(f"{name}.gates", _append(self.spliced(below), recurrent.if_defined(delay)), 4 * dim)
        inputs = [gates, cell.if_defined(delay)]
        if dropout:
            mask = _Value(f"{name}.mask", 3)
            options = f"output-dim=3 dropout-proportion={0 if self.deterministic else 0.25}"
            inputs.append(self.node(mask.text, "DropoutMask", options, mask, 3))
        options = f"use-dropout={str(dropout).lower()}"
        both = self.nonlinearity(f"{name}.cell", "LstmNonlinearity", options, _append(*inputs), dim)
        if not projected:
            self.state(state.text, both, delay)
            return self.columns(name, both, dim, dim)
        new_cell, output = self.halves(both.text, both, dim)
        top = self.affine(name, output, recurrent.dim + self.random.randint(0, 2))
        self.state(state.text, _append(new_cell, self.columns(f"{name}.fed-back", top, 0, recurrent.dim)), delay)
        return top

    def gru(self, name, below, delay=None):
        cell, delay, projected = _Value(f"{name}.c", self.size()), delay or self.delay(), self.chance(0.5)
        recurrent = _Value(f"{name}.s", self.random.randint(1, cell.dim - 1) if projected else cell.dim)
        given = self.spliced(below)
        inputs = _append(given, recurrent.if_defined(delay))
        parts = [
            self.dense(f"{name}.z", inputs, cell.dim, "Sigmoid"),
            self.dense(f"{name}.r", inputs, recurrent.dim, "Sigmoid"),
            self.affine(f"{name}.hpart", given, cell.dim),
            *([cell.if_defined(delay)] if projected else []),
            recurrent.if_defined(delay),
        ]
        options = f"recurrent-dim={recurrent.dim}"
        both = self.nonlinearity(f"{name}.cell", "GruNonlinearity", options, _append(*parts), cell.dim)
        self.columns(cell.text, both, cell.dim, cell.dim)
        if projected:
            return self.project(name, cell, recurrent, delay)
        self.state(recurrent.text, cell, delay)
        return cell

    def output_gru(self, name, below, delay=None):
        cell, recurrent = _Value(f"{name}.c", self.size()), _Value(f"{name}.s", self.size())
        given, delay = self.spliced(below), delay or self.delay()
        inputs = _append(given, recurrent.if_defined(delay))
        update = self.dense(f"{name}.z", inputs, cell.dim, "Sigmoid")
        parts = _append(update, self.affine(f"{name}.hpart", given, cell.dim), cell.if_defined(delay))
        both = self.nonlinearity(f"{name}.cell", "OutputGruNonlinearity", "", parts, cell.dim)
        self.columns(cell.text, both, cell.dim, cell.dim)
        output = self.product(f"{name}.gated", cell, self.dense(f"{name}.o", inputs, cell.dim, "Sigmoid"))
        return self.project(name, output, recurrent, delay)

    def bidirectional(self, name, below):
        cell, delay = getattr(self, self.random.choice(CELLS[:-1])), abs(self.delay())
        return self.dense(name, _append(cell(f"{name}.forward", below, -delay), cell(f"{name}.backward", below, delay)))

    def loop(self, name, below, feedback):
        """A dense layer that also reads `feedback(itself)`."""
        top = _Value(name, self.size())
        return self.dense(name, _append(self.spliced(below), feedback(top)), top.dim)

    def failover_cycle(self, name, below):
        """The first frames start from a constant, or from the layer below, which may put off where they exist."""
        delay = self.delay()

        def feedback(top):
            if self.chance(0.5):
                start = self.affine(f"{name}.start", below, top.dim).at(self.random.choice([0, delay, 2 * delay]))
            else:
                start = _Value(f"{name}.start", top.dim)
                options = f"output-dim={top.dim} output-stddev=0.5 use-natural-gradient=false"
                self.node(start.text, "Constant", options, start, top.dim)
            return _combine("Failover", top.at(delay), start)

        return self.loop(name, below, feedback)

    def switch_cycle(self, name, below):
        """Either the delay alternates, or the recurrence starts afresh in each period, with no optional read."""
        sign = self.random.choice([-1, 1])

        def feedback(top):
            if self.chance(0.5):
                return _combine("Switch", top.at(sign), top.at(sign * self.random.randint(2, 3))).within(
                    "IfDefined({})"
                )
            start = self.affine(f"{name}.start", below, top.dim)
            return _combine("Switch", start, *[top.at(sign)] * self.random.randint(1, 2))

        return self.loop(name, below, feedback)

    def round_cycle(self, name, below):
        period = self.random.choice([2, 3])
        forms = [f"Round(Offset({{}}, {offset}), {period})" for offset in (-1, period)]
        forms.append(f"Offset(Round({{}}, {period}), -1)")
        return self.loop(name, below, lambda top: top.within(f"IfDefined({self.random.choice(forms)})"))

    def two_delay_cycle(self, name, below):
        sign = self.random.choice([-1, 1])
        first, second = (sign * delay for delay in self.random.sample(range(1, 6), 2))
        forms = [
            lambda top: _append(top.if_defined(first), top.if_defined(second)),
            lambda top: _combine("Sum", top.if_defined(first), top.if_defined(second)),
            lambda top: _combine("Sum", top.at(first), top.at(second)).within("Scale(0.5, {})").within("IfDefined({})"),
            lambda top: _combine("Failover", top.at(first), top.if_defined(second)),
        ]
        return self.loop(name, below, self.random.choice(forms))

    def zigzag_cycle(self, name, below):
        """Offsets of both signs, which add up to a delay."""
        delay = self.delay()
        against = self.random.randint(1, 2) * (1 if delay < 0 else -1)
        return self.loop(
            name, below, lambda top: self.dense(f"{name}.inner", top.at(against)).if_defined(delay - against)
        )

    def tdnn_cycle(self, name, below):
        offsets, delay = self.random.choice([("-2,-1", 0), ("-1,0,1", -2), ("0,3", 1), ("-3,0", -3)])

        def feedback(top):
            options = f"input-dim={top.dim} output-dim=3 time-offsets={offsets} param-stddev=0.25 bias-stddev=0.3"
            options += f" use-natural-gradient={str(self.natural_gradient).lower()}"
            return self.node(f"{name}.tdnn", "Tdnn", options, top, 3).if_defined(delay)

        return self.loop(name, below, feedback)

    def statistics(self, name, value, period, left, right, deviations):
        """Pooled over `left` periods before and `right` after. The variance floor keeps its square root smooth."""
        dim, flag, counts = value.dim * (1 + deviations), str(deviations).lower(), self.random.randint(0, 1)
        options = f"input-dim={value.dim} input-period=1 output-period={period} include-variance={flag}"
        sums = self.node(f"{name}.extraction", "StatisticsExtraction", options, value, 1 + dim)
        options = (
            f"input-dim={1 + dim} input-period={period} left-context={left * period} right-context={right * period}"
        )
        options += f" num-log-count-features={counts} output-stddevs={flag} variance-floor=0.01"
        pooled = self.node(f"{name}.pooling", "StatisticsPooling", options, sums, dim + counts)
        return pooled.within(f"Round({{}}, {period})")

    def pooling_cycle(self, name, below):
        period, left = self.random.choice([1, 1, 2]), self.random.randint(1, 3)
        return self.loop(
            name, below, lambda top: self.statistics(name, top, period, left, 0, False).if_defined(-period)
        )

    def blocks(self, name, below, count):
        """A node that exists at x = 0 to count - 1."""
        dim = self.size()
        wide = self.affine(f"{name}.wide", self.spliced(below), count * dim)
        return self.node(f"{name}.blocks", "Distribute", f"input-dim={wide.dim} output-dim={dim}", wide, dim)

    def x_cycle(self, name, below):
        """A recurrence along x, or along both axes."""
        count, top = self.random.randint(2, 3), _Value(f"{name}.grid", self.size())
        steps = self.random.choice([[(0, -1)], [(0, -1), (self.delay(), 0)], [(self.delay(), -1)]])
        feedback = [top.within(f"IfDefined(Offset({{}}, {t}, {x}))") for t, x in steps]
        self.dense(top.text, _append(self.blocks(name, below, count), *feedback), top.dim)
        return self.dense(name, _append(top, top.within(f"Offset({{}}, 0, {count - 1})")))

    def splice(self, name, below):
        return self.dense(name, _append(self.spliced(below), below.at(self.random.choice([-2, -1, 1]))))

    def pooling(self, name, below):
        period, (left, right) = self.random.choice([1, 2, 3]), self.random.choice([(2, 2), (4, 0), (0, 3), (20, 20)])
        return self.dense(name, _append(below, self.statistics(name, below, period, left, right, self.chance(0.6))))

    def attention(self, name, below):
        heads, key_dim, value_dim = self.random.randint(1, 2), self.size(), self.size()
        left, right = self.random.choice([(2, 0), (2, 1), (1, 2), (0, 1)])
        taps, with_context = left + 1 + right, self.chance(0.5)
        options = f"num-heads={heads} key-dim={key_dim} value-dim={value_dim} time-stride={self.random.randint(1, 3)}"
        options += f" num-left-inputs={left} num-right-inputs={right} output-context={str(with_context).lower()}"
        if self.chance(0.6):
            options += f" num-left-inputs-required={self.random.randint(0, left)}"
            options += f" num-right-inputs-required={self.random.randint(0, right)}"
        inputs = self.affine(f"{name}.affine", self.spliced(below), heads * (2 * key_dim + value_dim + taps))
        return self.node(name, "RestrictedAttention", options, inputs, heads * (value_dim + taps * with_context))

    def distribute(self, name, below):
        count = self.random.randint(2, 3)
        shared = self.dense(f"{name}.shared", self.blocks(name, below, count))
        form = self.random.choice(["ReplaceIndex({{}}, x, {})", "Offset({{}}, 0, {})"])
        return self.dense(name, _append(shared, *[shared.within(form.format(x)) for x in range(1, count)]))
