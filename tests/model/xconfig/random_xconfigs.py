"""Seeded xconfigs that between them use every layer type and option, in the ways that Kaldi's script supports."""

import random

from nnet.model.xconfig.expansion import LAYER_TYPES

WIDTH = 12  # of the inputs, and of the linear component after each random layer
KINDS = sorted(set(LAYER_TYPES) - {"input"})
SEEDS = range(4 * len(KINDS))

BOOLEANS = """include-log-softmax dropout-per-dim dropout-per-dim-continuous dropout-per-frame output-context
    allow-zero-padding use-natural-gradient"""
FRACTIONS = """max-change l2-regularize learning-rate-factor param-stddev bias-stddev bias-mean param-mean target-rms
    dropout-proportion orthonormal-constraint key-scale self-scale alpha-in alpha-out freq-max-proportion
    time-zeroed-proportion self-repair-lower-threshold self-repair-lower-threshold1 self-repair-lower-threshold2
    self-repair-lower-threshold3"""
# The options that any value here suits, whatever the others are.
FREE = {
    **dict.fromkeys(BOOLEANS.split(), ("true", "false")),
    **dict.fromkeys(FRACTIONS.split(), ("0.125", ".3", "0.45", "6e-1", "0.9")),
    **dict.fromkeys(["self-repair-scale", "self-repair-scale-nonlinearity"], ("0", "3e-05", "0.001")),
    **dict.fromkeys(["rank-in", "rank-out", "time-mask-max-frames", "zeroing-interval"], (2, 3)),
    **dict.fromkeys(["clipping-threshold", "zeroing-threshold", "num-minibatches-history"], (5, 12.5)),
    **dict.fromkeys(
        ["ng-affine-options", "ng-linear-options"], ('"rank-in=2"', '"max-change=2 l2-regularize=0.1"', '""')
    ),
    **dict.fromkeys(
        ["lstm-nonlinearity-options", "gru-nonlinearity-options"], ('"param-stddev=0.2"', '"max-change=2"')
    ),
    **dict.fromkeys(["num-heads", "time-stride", "height-period"], (1, 2)),
    **dict.fromkeys(["num-left-inputs-required", "num-right-inputs-required"], (-1, 0, 1)),
    "ng-per-element-scale-options": ('"param-mean=0.5"', '"param-stddev=0.2 rank=2"', '"max-change=2"'),
    "objective-type": ("linear", "quadratic"),
    "output-delay": (-2, 0, 5),
    "delay": (-3, -1, 2),
    "decay-time": (-1, 20, 7.5),
    "cepstral-lifter": (0, 30.5),
    "context": ("default", "left-only", "shift-left", "none"),
    "bypass-source": ("noop", "input", "relu", "batchnorm"),
    "time-period": (2, 3),
}
# With {0} and {1} for earlier layers, and the multiple of WIDTH that each gives.
INPUTS = {
    "{0}": 1,
    "{0}@-2": 1,
    "1": 1,
    "Append(-1,0,2)": 3,
    "Append({0}@0, {1} @ 1, ReplaceIndex(ivector, t, 0))": 3,
    "Offset(Append({0}, -3), 1)": 2,
    "Sum({0}, Scale(0.5, ReplaceIndex(ivector, t, 0)), 1)": 1,
    "Append(Round({0}, 2), IfDefined(Offset({1}, -4, 0)))": 2,
    "Failover({0}@-5, {1})": 1,
    "Switch({0}, {1}@1)": 1,
    "Append(0, Const(0.5, 12))": 2,
}


def coupled_options(kind, dim, number, pick):
    """Those that must fit the input's dimension or each other. None leaves one out."""
    declared = LAYER_TYPES[kind].options
    if "time-offsets" in declared:
        step = 1 if "noconv" in kind else pick(1, 2)
        return {
            "height-in": 6,
            "height-out": 6 // step,
            "height-subsample-out": step if step > 1 else None,
            "num-filters-out": dim // 6 if "noconv" in kind else 3,
            "height-offsets": pick("-1,0,1", "0,1"),
            "time-offsets": pick("-1,0,1", "-3,0", "0"),
            "required-time-offsets": pick(None, "0"),
        }
    if "recurrent-projection-dim" in declared:
        return {
            "cell-dim": 16,
            "recurrent-projection-dim": pick(None, 3),
            "non-recurrent-projection-dim": pick(None, 5),
        }
    if "cell-dim" in declared:
        return {"cell-dim": pick(None, 7), "bottleneck-dim": 4 if kind == "lstmb-layer" else None}
    if "attention" in kind:
        return {
            "key-dim": 3,
            "value-dim": 4,
            "num-left-inputs": 2,
            "num-right-inputs": pick(1, 3),
            "dim": pick(None, 9),
        }
    if "add-log-stddev" in declared:
        log = pick(None, "true") if kind.endswith("renorm-layer") else pick(None, "false")
        return {"dim": pick(None, -1, 9), "bottleneck-dim": pick(None, 4), "add-log-stddev": log}
    moments = pick("mean", "mean+stddev", "mean+count", "mean+stddev+count")
    bypass = pick(None, 0, 0.75, -0.5)
    transform = {"dim": pick(None, 14), "affine-transform-file": f"transform{number}.mat"}
    narrow = {"num-bottleneck-filters": pick(None, 2)}
    heights = pick({"height": 6}, {"height-in": 6, "height-out": pick(6, 3), "time-period": pick(2, 4)})
    return {
        "output": {"dim": pick(None, dim)},
        "output-layer": {"dim": pick(None, 9), "bottleneck-dim": pick(None, 4)},
        "tdnnf-layer": {
            "dim": 9 if bypass == 0 else dim,
            "bottleneck-dim": 4,
            "bypass-scale": bypass,
            "time-stride": pick(None, 0, 3),
        },
        "prefinal-layer": {"big-dim": 9, "small-dim": 4},
        "dim-range-component": pick({}, {"dim": 5, "dim-offset": 2}),
        "channel-average-layer": {"dim": 4},
        "linear-component": {"dim": pick(None, 9)},
        "affine-component": {"dim": pick(None, 9)},
        # Kaldi's script joins ng-affine-options to the option before it, with no space.
        "affine-layer": {"dim": pick(None, 9), "ng-affine-options": pick(None, '""')},
        "fixed-affine-layer": {**transform, "write-init-config": "false" if number else pick(None, "true")},
        "idct-layer": transform,
        "combine-feature-maps-layer": {"height": 3, "num-filters1": 1}
        | pick({"num-filters2": dim // 3 - 1}, {"num-filters2": 2, "num-filters3": dim // 3 - 3}),
        "stats-layer": {
            "config": moments + pick("(-6:1:3:9)", "(0:2:2:20)"),
            "dim": pick(None, dim * (1 + ("stddev" in moments)) + ("count" in moments)),
        },
        "res-block": {"height": 6, "num-filters": pick(None, dim // 6), **narrow},
        "res2-block": {**heights, "num-filters": pick(dim // 6, 5), **narrow},
    }.get(kind, {})


def random_xconfig(seed):
    """Its lines. Consecutive seeds take each layer type in turn for the first of three layers.

    In the first turn that layer has all the options it can, and in the second as few.
    """
    generator = random.Random(seed)

    def pick(*choices):
        return choices[int(generator.random() * len(choices))]  # only random() is the same in every Python

    def extreme(*choices):
        return choices[-1 if seed < len(KINDS) else 0]

    lines, earlier = [f"input name=ivector dim={WIDTH}", f"input name=input dim={WIDTH}"], ["input"]
    for number, kind in enumerate([KINDS[seed % len(KINDS)], pick(*KINDS), pick(*KINDS)]):
        declared = sorted(LAYER_TYPES[kind].options)
        needs_node = kind in ("delta-layer", "dim-range-component")
        form = None if needs_node else pick(*[None] * 4, *[key for key in INPUTS if suits(kind, INPUTS[key], key)])
        choose = extreme if number == 0 and seed < 2 * len(KINDS) else pick
        options = {label: pick(*FREE[label]) for label in declared if label in FREE and choose(False, True)}
        options |= coupled_options(kind, WIDTH * INPUTS.get(form, 1), number, choose)
        if "include-in-init" in declared:
            options["include-in-init"] = choose(None, "false", None if number else "true")
        options["input"] = form and form.format(pick(*earlier), pick(*earlier))
        given = " ".join(f"{label}={value}" for label, value in options.items() if value is not None)
        lines.append(f"{kind} name=layer{number} {given}")
        source = {"output": f"input={earlier[-1]}", "output-layer": f"input=layer{number}.affine"}.get(kind, "")
        lines.append(f"linear-component name=narrow{number} dim={WIDTH} {source}")
        earlier.append(f"narrow{number}")
    return [*lines, "output-layer name=output dim=5"]


def suits(kind, parts, form):
    """Not every descriptor can be added to a node and scaled, as in a bypass, or be delayed."""
    if kind in ("tdnnf-layer", "res-block", "res2-block"):
        return parts == 1 and "(" not in form
    return kind != "output" or "Const" not in form
