"""The model object. What needs the compiler is imported on first use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from threading import RLock
from typing import TYPE_CHECKING, Any

from nnet.api.arguments import Filename, Option, checked_options, filename, lines_of
from nnet.api.parameters import Parameters
from nnet.backends.base import Backend, DeviceArray
from nnet.backends.selection import select_backend
from nnet.components.config_line import suggestion
from nnet.errors import NnetError
from nnet.inference.options import INFERENCE_LIMITS, InferenceOptions
from nnet.io.files import check_output_folder, split_offset
from nnet.model import files
from nnet.model.config import build_network
from nnet.model.network import Network
from nnet.tensor.operations import Array

if TYPE_CHECKING:
    from nnet.api.running import Runner, Stream
    from nnet.data.examples import Example
    from nnet.training.fit.run import Status

    Examples = Filename | Iterable[Example | tuple[Any, ...]]

USE_GPU = ("yes", "no", "optional", "wait")
_STREAM_OPTIONS = (
    "frame_subsampling_factor",
    "extra_left_context_initial",
    "use_priors",
    "acoustic_scale",
    "apply_exp",
)


def load(name: Filename, *, use_gpu: str = "optional", num_threads: int = 0) -> Model:
    """Read a raw model or a .mdl. The options are those of the programs."""
    rxfilename = filename(name)
    if not isinstance(name, str) and split_offset(rxfilename)[1] is not None:
        raise NnetError(f"the path {rxfilename!r} would be taken for an offset into another file")
    return Model(files.read_model(rxfilename), use_gpu, num_threads)


class Model:
    """A network, with the transition model and priors of its .mdl if it came from one.

    What it holds is never changed, only replaced, along with every program compiled from it. So a method that fails
    leaves the model as it was.
    """

    def __init__(self, contents: files.Model, use_gpu: str = "optional", num_threads: int = 0) -> None:
        if not isinstance(contents, files.Model):
            raise NnetError("a model is made by nnet.load, Model.from_config or Model.from_xconfig")
        if use_gpu not in USE_GPU:
            raise NnetError(f"use_gpu must be one of {', '.join(map(repr, USE_GPU))}, not {use_gpu!r}")
        num_threads = _integer("num_threads", num_threads, 0, 1024)
        self._contents, self._settings, self._lock = contents, (use_gpu, num_threads), RLock()
        self._backend: Callable[[], Backend] = cache(lambda: select_backend(use_gpu, num_threads))
        self._runner: Runner | None = None
        self._is_changing = False

    @classmethod
    def from_config(cls, text: str, *, srand: int = 0, use_gpu: str = "optional", num_threads: int = 0) -> Model:
        """What nnet-init makes of a config file with this text."""
        return cls(files.Model(build_network(lines_of(text), _integer("srand", srand))), use_gpu, num_threads)

    @classmethod
    def from_xconfig(cls, text: str, *, srand: int = 0, use_gpu: str = "optional", num_threads: int = 0) -> Model:
        """What nnet-xconfig and nnet-init make of an xconfig file with this text."""
        return cls.from_config(_expanded(text), srand=srand, use_gpu=use_gpu, num_threads=num_threads)

    def __reduce__(self) -> tuple[type[Model], tuple[Any, ...]]:
        return type(self), (self._contents, *self._settings)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}[{self.dim(name)}]" for name in names) for names in (self.input_names, self.output_names)
        )
        return f"<nnet.Model {inputs} -> {outputs}>"

    # Looking

    @property
    def input_names(self) -> list[str]:
        return self._contents.network.input_names

    @property
    def output_names(self) -> list[str]:
        return self._contents.network.output_names

    @property
    def context(self) -> tuple[int, int]:
        """How many frames of input are needed before and after a frame of output."""
        from nnet.model.context import simple_context

        return simple_context(self._contents.network)

    @property
    def parameters(self) -> Parameters:
        return Parameters(lambda: self._contents.network, self._replace, self._one_change)

    def dim(self, name: str) -> int:
        """The number of columns of a node."""
        if name not in (nodes := self._contents.network.nodes):
            raise NnetError(f"there is no node {name!r}{suggestion(str(name), nodes)}")
        return self._contents.network.dim(name)

    def info(self, *, singular_values: bool = False) -> str:
        """What nnet-info prints."""
        from nnet.model.info import info_lines

        return "\n".join(info_lines(self._contents.network, singular_values))

    # Running

    def __call__(self, features: DeviceArray, ivectors: DeviceArray | None = None, **options: Option) -> DeviceArray:
        """What nnet-compute gives for one utterance [frames, dim], with the same options. CuPy in gives CuPy out."""
        return self._running().call(_inference_options(options), features, ivectors)

    def compute(
        self, utterances: Iterable[tuple[Any, ...]], *, read_ahead: bool = True, **options: Option
    ) -> Iterator[tuple[str, Array]]:
        """From each (key, features) or (key, features, ivectors) to (key, output), in order and in batches.

        Without `read_ahead`, each output is given before the next utterance is taken.
        """
        if not isinstance(utterances, Iterable) and not hasattr(utterances, "__getitem__"):
            raise NnetError(f"expected an iterable of utterances, got {type(utterances).__name__}")
        runner = self._running()
        return runner.compute(runner.forward(_inference_options(options)), utterances, read_ahead)

    def stream(self, **options: Option) -> Stream:
        """Begin an utterance whose features come piece by piece. Streams share their compiled programs."""
        from nnet.api.running import Stream

        return Stream(self._running(), _inference_options(options, _STREAM_OPTIONS))

    def _running(self) -> Runner:
        from nnet.api.running import Runner

        with self._lock:
            self._runner = self._runner or Runner(self._contents, self._backend, self._lock)
            return self._runner

    # Changing

    @contextmanager
    def changing(self) -> Iterator[Network]:
        """Gives a copy of the network, which is copied back when the block ends without an error."""
        with self._one_change():
            yield (network := deepcopy(self._contents.network))
            network.check()
            self._replace(network)  # which frees the old one first
            self._replace(deepcopy(network))

    def edit(self, directives: str) -> None:
        """Apply the directives of `nnet-copy --edits`, which are separated by newlines or semicolons."""
        from nnet.model.edits import apply_edits

        with self._one_change():
            network = deepcopy(self._contents.network)
            apply_edits(network, [own for line in lines_of(directives) for own in line.partition("#")[0].split(";")])
            self._replace(network)

    def add_config(self, text: str, *, srand: int = 0) -> None:
        """Add these lines, or let them replace the nodes and components of the same names."""
        with self._one_change():
            self._replace(build_network(lines_of(text), _integer("srand", srand), self._contents.network))

    def add_xconfig(self, text: str, *, srand: int = 0) -> None:
        """Add layers, which may read the model's nodes."""
        self.add_config(_expanded(text, self._contents.network), srand=srand)

    @contextmanager
    def _one_change(self) -> Iterator[None]:
        """A change works on a copy, so it would undo any other that was made meanwhile."""
        with self._lock:
            if self._is_changing:
                raise NnetError("the model cannot be changed from within train, fit or changing, which would undo that")
            self._is_changing = True
            try:
                yield
            finally:
                self._is_changing = False

    def _replace(self, network: Network) -> None:
        with self._lock:
            if self._runner:
                self._runner.is_stale = True
            self._contents, self._runner = self._contents._replace(network=network), None

    # Training

    def example(
        self,
        features: DeviceArray,
        targets: DeviceArray,
        ivectors: DeviceArray | None = None,
        *,
        frame_subsampling_factor: int = 1,
    ) -> Example:
        """From [sequences, frames, dim], and a label or a row of targets for each frame of output.

        One sequence may come without the first axis.
        """
        from nnet.api.training import example_of

        options = _inference_options({"frame_subsampling_factor": frame_subsampling_factor})
        return example_of(self._contents.network, features, targets, ivectors, options.frame_subsampling_factor)

    def train(
        self,
        minibatches: Examples,
        *,
        learning_rate: float | None = None,
        den_fst: Filename = "",
        progress: Callable[[Iterable[Any]], Iterable[Any]] = iter,
        **options: Option,
    ) -> dict[str, float]:
        """A step for each minibatch, as in nnet-train or, with `den_fst`, nnet-chain-train. Gives the objectives.

        The minibatches are a table, or examples, or tuples of the arguments of `example`. `progress`, such as tqdm,
        is wrapped around them.
        """
        from nnet.api.training import train

        with self._one_change():
            network = deepcopy(self._contents.network)
            objectives = train(network, self._backend, minibatches, learning_rate, filename(den_fst), options, progress)
            self._replace(network)
        return objectives

    def fit(
        self,
        egs: Examples | Sequence[Filename],
        folder: Filename,
        *,
        valid_egs: Examples | None = None,
        den_fst: Filename = "",
        on_step: Callable[[Status], None] = lambda _status: None,
        **options: Option,
    ) -> None:
        """A run of nnet-fit on unmerged examples, or what is left of it. The model becomes its result."""
        from nnet.api.fitting import fit_in_memory, fit_options

        given = fit_options(options, bool(den_fst)) | {"den_fst": filename(den_fst)}
        with self._one_change():
            path = fit_in_memory(self._contents, egs, valid_egs, filename(folder), given, self._backend, on_step)
            final = files.read_model(path)
            self._replace(final.network)
            self._contents = final  # which may have new priors

    # Writing

    def save(self, name: Filename, *, binary: bool = True) -> None:
        """Write a raw model, or a .mdl if this came from one and the name ends in .mdl."""
        files.write_as_named(self._contents, filename(name), binary)

    def export(self, name: Filename, *, xvector: bool | None = None, **options: Option) -> None:
        """Write the model as ONNX, with the options of nnet-export."""
        from nnet.api.exporting import onnx_of, write_onnx

        check_output_folder(wxfilename := filename(name))
        write_onnx(onnx_of(self._contents, xvector, options), wxfilename)


def _integer(name: str, value: int, least: int | None = None, most: int | None = None) -> int:
    return int(checked_options({name: value}, {name: 0}, {name: (least, most)})[name])


def _inference_options(given: dict[str, Option], names: Iterable[str] = InferenceOptions._fields) -> InferenceOptions:
    defaults = {name: InferenceOptions._field_defaults[name] for name in names}
    return InferenceOptions(**checked_options(given, defaults, INFERENCE_LIMITS))


def _expanded(text: str, existing: Network | None = None) -> str:
    from nnet.model.xconfig.expansion import expand_xconfig, write_config

    config = expand_xconfig(lines_of(text), existing=existing)
    if config.files:  # an idct-layer's matrix
        write_config(config, os.devnull)
    return "\n".join(config.lines)
