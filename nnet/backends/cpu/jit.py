"""Turns LLVM IR into code in this process."""

from collections.abc import Callable, Hashable
from functools import cache
from threading import Lock
from typing import Any

import llvmlite
from llvmlite import binding

from nnet.backends.cpu.ir import Function
from nnet.backends.cpu.target import Target
from nnet.backends.kernel_cache import cached, digest


@cache
def host_target() -> Target:
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


def _new_machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=2, jit=True)


_machine = cache(_new_machine)


def compile_object(source: str, target: Target) -> bytes:
    """The IR is written in its final form, so it goes straight to the code generator."""
    module = binding.parse_assembly(source)
    module.triple = target.triple
    module.verify()
    return bytes(_machine(target).emit_object(module))


class Library:
    """The functions loaded for one target, which the host must be able to run. They stay until the process ends."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(target))
        self._addresses: dict[Hashable, int] = {}
        self._lock = Lock()

    def code(self, generator: Callable[..., Function], *key: Hashable) -> int:
        """The address of the function that `generator(*key)` writes."""
        with self._lock:
            if (generator, key) not in self._addresses:
                self._addresses[generator, key] = self._load(str(generator(*key)))
            return self._addresses[generator, key]

    def _load(self, source: str) -> int:
        name = "kernel_" + digest(source, *self._target, llvmlite.__version__)
        if name not in self._addresses:
            code = cached(name, lambda: compile_object(source.replace(Function.ENTRY, f"@{name}"), self._target))
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self._addresses[name] = self._engine.get_function_address(name)
        return self._addresses[name]


library = cache(Library)
