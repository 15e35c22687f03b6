"""Compiles kernels, and keeps them loaded."""

from collections.abc import Callable, Iterable

from nnet.backends.cuda.device.base import Device, Function
from nnet.backends.cuda.source import ENTRY, PRELUDE
from nnet.backends.kernel_cache import cached, digest, look_up, store


class Library:
    """Most of NVRTC's time for a small kernel is start-up, so kernels that are new together share one module.

    The disk cache holds each module, and for each kernel the key of its module. A later process therefore finds a
    kernel whatever others it needs it with.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._version = device, digest(PRELUDE, device.target)
        self._functions: dict[str, Function] = {}
        self._modules: dict[str, Callable[[str], Function]] = {}

    def functions(self, sources: Iterable[str]) -> dict[str, Function]:
        """The result holds at least these sources."""
        names = {source: "kernel_" + digest(source, self._version) for source in set(sources) - self._functions.keys()}
        new = {}
        for source, name in sorted(names.items()):
            key = (look_up(name) or b"").decode()
            if key and key not in self._modules and (module := look_up(key)):
                self._modules[key] = self._device.load(module)
            if key in self._modules:
                self._functions[source] = self._modules[key](name)
            else:
                new[source] = name
        if new:
            key = "module_" + digest(*new.values())
            text = "\n".join([PRELUDE, *(source.replace(ENTRY, name) for source, name in new.items())])
            self._modules[key] = self._device.load(cached(key, lambda: self._device.compile(text)))
            for source, name in new.items():
                store(name, key.encode())
                self._functions[source] = self._modules[key](name)
        return self._functions
