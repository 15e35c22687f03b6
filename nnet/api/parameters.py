"""A model's parameters, by name."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy

import numpy as np

from nnet.api.arguments import floats
from nnet.backends.base import DeviceArray
from nnet.components.config_line import suggestion
from nnet.errors import NnetError
from nnet.model.chains import find_part, parts_of, synchronize, ties
from nnet.model.network import Network
from nnet.tensor.operations import Array


class UnknownParameterError(NnetError, KeyError):
    """Also a KeyError, so that `in` and `get` work."""

    __str__ = NnetError.__str__


class Parameters(Mapping[str, Array]):
    """Maps `component.attribute` to a read-only array. Assigning to a name copies the values into the model."""

    def __init__(
        self,
        network: Callable[[], Network],
        replace: Callable[[Network], None],
        one_change: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._network, self._replace, self._one_change = network, replace, one_change

    def __getitem__(self, name: str) -> Array:
        arrays = self._arrays()
        if name not in arrays:
            raise UnknownParameterError(f"there is no parameter {name!r}{suggestion(str(name), arrays)}")
        array = arrays[name].copy()
        array.flags.writeable = False  # a change to it would not reach the model
        return array

    def __setitem__(self, name: str, values: DeviceArray) -> None:
        self.update({name: values})

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays())

    def __len__(self) -> int:
        return len(self._arrays())

    def update(self, values: Mapping[str, DeviceArray]) -> None:
        """Set all of these, or none if any does not fit."""
        if not hasattr(values, "items"):
            raise NnetError(f"expected a mapping from names to arrays, got {type(values).__name__}")
        with self._one_change():
            self._replace(self._with(values))

    def _with(self, values: Mapping[str, DeviceArray]) -> Network:
        network = deepcopy(self._network(), {id(array): array for array in self._arrays().values()})
        tied = ties(network)
        for name, given in values.items():
            shape = self[name].shape
            array = floats(given, f"'{name}'", len(shape)).copy()
            if array.shape != shape:
                raise NnetError(f"'{name}' has the shape {shape}, not {array.shape}")
            if not np.isfinite(array).all():
                raise NnetError(f"the values for '{name}' hold a NaN or an infinity")
            owner, _, attribute = name.rpartition(".")
            setattr(tied[owner].component if owner in tied else find_part(network, owner), attribute, array)
        synchronize(network)
        return network

    def _arrays(self) -> dict[str, Array]:
        return {
            f"{name}.{attribute}": array
            for name, component, _ in parts_of(self._network().components)
            for attribute, array in component.parameters().items()
        }
