"""The buffers that hold a network's parameters and statistics while programs run."""

import numpy as np

from nnet.backends.base import Backend
from nnet.errors import NnetError
from nnet.model.chains import member_name, parts_of, synchronize, ties
from nnet.model.network import Network
from nnet.tensor.pattern import Shape
from nnet.tensor.program import Buffer


class NetworkState:
    """Shared by all the programs of one network. Unless it is `trainable`, parameters are constants."""

    def __init__(self, network: Network, trainable: bool = False) -> None:
        self.network, self._trainable = network, trainable
        self.components = {part.name: part.component for part in parts_of(network.components)}
        self.ties = ties(network)
        self.seed = Buffer("seed", ())  # an integer below 2^24, from which all of a run's random numbers follow
        self.warnings: set[str] = set()
        self._buffers: dict[tuple[str, str], Buffer] = {}

    def member(self, component: str, index: int) -> str:
        """The name in `components` of a chain's member, or of the one that stands for it if it is tied."""
        return self._first_tied(member_name(component, index + 1))

    def _first_tied(self, name: str) -> str:
        return self.ties[name].name if name in self.ties else name

    def parameter(self, component: str, name: str) -> Buffer:
        component = self._first_tied(component)
        if (component, name) not in self._buffers:
            owner = self.components[component]
            kind = "variable" if self._trainable and name in owner.parameters() else "constant"
            self._buffers[component, name] = Buffer.holding(f"{component}.{name}", getattr(owner, name), kind)
        return self._buffers[component, name]

    def statistic(self, component: str, name: str, shape: Shape) -> Buffer:
        if (component, name) not in self._buffers:
            stored = np.asarray(getattr(self.components[component], name))
            initial = stored if stored.size else None
            self._buffers[component, name] = Buffer(f"{component}.{name}", shape, initial=initial)
        return self._buffers[component, name]

    def variables(self) -> dict[tuple[str, str], Buffer]:
        """By component and attribute: those that have been asked for so far."""
        return {key: buffer for key, buffer in self._buffers.items() if buffer.kind == "variable"}

    def save(self, backend: Backend) -> None:
        """Copy the variables back into the network's components. If any is not finite, the network stays as it was."""
        values = {key: backend.read(buffer) for key, buffer in self.variables().items()}
        for (component, name), value in values.items():
            if not np.isfinite(value).all():
                raise NnetError(f"training diverged: '{name}' of component '{component}' is no longer finite")
        for (component, name), value in values.items():
            owner = self.components[component]
            saved = value.astype(np.float32)
            setattr(owner, name, saved if name in owner.parameters() else saved.ravel() if saved.ndim else float(saved))
        synchronize(self.network)
