"""Layers without parameters: fixed transforms, deltas, masks, permutations and pooled statistics."""

import re
from typing import NamedTuple

import numpy as np

from nnet.components.config_line import parse_integer, quoted
from nnet.components.fields import NON_NEGATIVE, POSITIVE, Allowed
from nnet.errors import NnetError
from nnet.model.xconfig.layer import VARIANTS, WHOLE_NETWORK, Layer
from nnet.model.xconfig.options import REQUIRED, Option, boolean, integer, optional_size, path, real, size
from nnet.model.xconfig.signals import Signal, append, total

_FRACTION = Allowed("above 0 and below 1", lambda value: 0 < value < 1)
_POOLING = re.compile(r"mean(\+stddev)?(\+count)?\((-?[0-9]+):(-?[0-9]+):(-?[0-9]+):(-?[0-9]+)\)")


class FixedAffineLayer(Layer, kinds="fixed-affine-layer"):
    """A transform that is estimated from the output of the init variant. The ref variant has a random one."""

    dim = optional_size()
    affine_transform_file = path()
    delay = integer(0)
    write_init_config = boolean(True)

    def build(self, x: Signal) -> Signal:
        if self.write_init_config:
            self.variants = ("init",)
            self.output("output", self.apply("delayed", "NoOpComponent", x).offset(self.delay) if self.delay else x)
            self.dims.clear()  # the later layers are not in this variant
        dim = self.dim or x.dim
        self.variants = ("ref",)
        self.project("", "FixedAffineComponent", x, dim)
        self.variants = ("final",)
        return self.add("", "FixedAffineComponent", x, dim, matrix=self.affine_transform_file)


class IdctLayer(Layer, kinds="idct-layer"):
    """From cepstra back to log energies."""

    dim = optional_size()
    cepstral_lifter = real(22.0)
    affine_transform_file = path()
    include_in_init = boolean(False)

    def build(self, x: Signal) -> Signal:
        self.variants = VARIANTS if self.include_in_init else WHOLE_NETWORK
        dim, lifter = self.dim or x.dim, self.cepstral_lifter
        order = np.arange(x.dim)
        basis = np.sqrt(np.where(order, 2, 1) / dim) * np.cos(np.pi / dim * (np.arange(dim)[:, None] + 0.5) * order)
        if lifter:
            weights = 1 + 0.5 * lifter * np.sin(np.pi * order / lifter)
            if not weights.all():
                raise NnetError(f"cepstral-lifter={lifter:g} cannot be undone: it makes a coefficient zero")
            basis /= weights
        # The last column is the bias. All digits are written, so that the reader rounds only once.
        rows = "\n".join(f"  {' '.join(map(repr, row))} 0" for row in basis.tolist())
        self.files[self.affine_transform_file] = f"[\n{rows} ]\n".encode()
        return self.add("", "FixedAffineComponent", x, dim, matrix=self.affine_transform_file)


class DeltaLayer(Layer, kinds="delta-layer"):
    """The input and its first and second differences, normalized. Kaldi names the inner nodes after the input."""

    def build(self, x: Signal) -> Signal:
        # A sum can hold a node at one scale only, so each other scale reads a copy.
        first, second = (self.columns(f"/{x.text}_copy{number}", x, 0, x.dim) for number in (1, 2))
        slope = total(first.scaled(-1.0).offset(-1), x.offset(1))
        curvature = total(x.offset(-2), x.offset(2), second.scaled(-2.0))
        return self.apply(
            "", "BatchNormComponent", self.apply(f"/{x.text}_2", "NoOpComponent", append(x, slope, curvature))
        )


class SpecAugmentLayer(Layer, kinds="spec-augment-layer"):
    freq_max_proportion = real(0.5, _FRACTION)
    time_zeroed_proportion = real(0.2, _FRACTION)
    time_mask_max_frames = integer(20, POSITIVE)
    include_in_init = boolean(False)

    def build(self, x: Signal) -> Signal:
        self.variants = VARIANTS if self.include_in_init else WHOLE_NETWORK
        x = self.apply("freq-mask", "GeneralDropoutComponent", x, specaugment_max_proportion=self.freq_max_proportion)
        masks = {"zeroed-proportion": self.time_zeroed_proportion}, self.pick("time-mask-max-frames")
        return self.apply("time-mask", "SpecAugmentTimeMaskComponent", x, *masks)


class CombineFeatureMapsLayer(Layer, kinds="combine-feature-maps-layer"):
    """Interleaves two or three appended maps [height, filters] into one."""

    height = size()
    num_filters1 = size()
    num_filters2 = size()
    num_filters3 = integer(0, NON_NEGATIVE)

    def build(self, x: Signal) -> Signal:
        filters = [self.num_filters1, self.num_filters2, self.num_filters3]
        if (dim := self.height * sum(filters)) != x.dim:
            raise NnetError(
                f"height={self.height} times {sum(filters)} filters is {dim}, but the input has dimension {x.dim}"
            )
        maps = np.split(np.arange(dim), self.height * np.cumsum(filters[:2]))
        columns = np.hstack([part.reshape(self.height, count) for part, count in zip(maps, filters, strict=True)])
        return self.add("", "PermuteComponent", x, dim, column_map=tuple(columns.ravel().tolist()))


class Pooling(NamedTuple):
    stddev: bool
    log_count: bool
    left: int
    input_period: int
    period: int
    right: int


def _parse_pooling(text: str) -> Pooling:
    if not (match := _POOLING.fullmatch(text)):
        raise NnetError(f"expected mean[+stddev][+count](first:input-period:period:last), found {quoted(text)}")
    first, input_period, period, last = map(parse_integer, match.groups()[2:])
    if not first <= 0 <= last:
        raise NnetError(f"the frames {first} to {last} must include 0")
    if min(input_period, period) < 1 or period % input_period:
        raise NnetError(f"the period {period} must be a positive multiple of the input period {input_period}")
    if first % period or last % period:
        raise NnetError(f"the frames {first} and {last} must be multiples of the period {period}")
    return Pooling(bool(match[1]), bool(match[2]), -first, input_period, period, last)


class StatsLayer(Layer, kinds="stats-layer"):
    dim = optional_size()
    config = Option[Pooling](_parse_pooling, REQUIRED)

    def build(self, x: Signal) -> Signal:
        stddev, log_count, left, input_period, period, right = self.config
        moments = x.dim * (1 + stddev)
        if self.dim not in (None, moments + log_count):
            raise NnetError(f"dim={self.dim}, but these statistics have dimension {moments + log_count}")
        extraction = {
            "input-dim": x.dim,
            "input-period": input_period,
            "output-period": period,
            "include-variance": stddev,
        }
        x = self.add(
            f"/{self.name}-extraction-{left}-{right}", "StatisticsExtractionComponent", x, 1 + moments, extraction
        )
        pooling = {"input-dim": x.dim, "input-period": period, "left-context": left, "right-context": right}
        outputs = {"num-log-count-features": int(log_count), "output-stddevs": stddev}
        name = f"/{self.name}-pooling-{left}-{right}"
        x = self.add(name, "StatisticsPoolingComponent", x, moments + log_count, pooling, outputs)
        return Signal(f"Round({x.text}, {period})", x.dim)
