"""Runs stages from a table of tasks, in compiled code, on any number of threads.

A thread claims the next task only once that task may start. So a thread that the system has put to sleep holds up
no other unless it is in the middle of a task, and many jobs can share a machine.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Thread
from weakref import finalize

import numpy as np

from nnet.backends.cpu.ir import WORD, Function
from nnet.backends.cpu.stages import SCRATCH_BYTES, Repeated, Stage
from nnet.tensor.operations import Array

# A row of the table: the code, its arguments, how many tasks must have finished first, the task's four words.
_ROW_WORDS = 7
# The state of a run: the number of tasks, and on cache lines of their own, how many are claimed and finished.
_CLAIMED, _FINISHED, _STATE_WORDS = 8, 24, 32
_SPINS_BEFORE_YIELDING = 256
_FLUSH_DENORMALS = 0x8040


def runner_code(is_x86: bool) -> Function:
    """Called with the table, the state and this thread's scratch memory. Returns when every task has finished."""
    function = Function(3)
    table, state, scratch = function.parameters
    emit, statement, start_block = function.emit, function.statement, function.start_block
    count, claimed, finished = state.word(0), state + _CLAIMED * WORD, state + _FINISHED * WORD
    spins, control, saved = (emit("ptr", "alloca i64") for _ in range(3))
    spins.store(count.like(0))
    if is_x86:
        # Denormal numbers slow some processors a hundredfold, and tiny probabilities are full of them.
        function.call("void", "llvm.x86.sse.stmxcsr", saved)
        control.store(saved.load("i32").binary("or", _FLUSH_DENORMALS))
        function.call("void", "llvm.x86.sse.ldmxcsr", control)
    statement("br label %poll")

    start_block("poll")
    done = emit("i64", f"load atomic i64, {finished} acquire, align 8")
    following = emit("i64", f"load atomic i64, {claimed} monotonic, align 8")
    statement(f"br {done.equals(count)}, label %leave, label %look")

    start_block("look")
    row = table + following * (_ROW_WORDS * WORD)
    statement(f"br {row.word(2) > done}, label %wait, label %claim")

    start_block("claim")
    exchange = emit("{i64, i1}", f"cmpxchg {claimed}, {following}, {following + 1} monotonic monotonic")
    with function.when(emit("i1", f"extractvalue {exchange}, 1")):
        function.call("void", row.word(0, "ptr"), row.word(1, "ptr"), row + 3 * WORD, scratch)
        emit("i64", f"atomicrmw add {finished}, i64 1 release")
        spins.store(count.like(0))
    statement("br label %poll")

    start_block("wait")
    waited = spins.load("i64") + 1
    spins.store(waited)
    if is_x86:
        function.call("void", "llvm.x86.sse2.pause")
    with function.when(waited > _SPINS_BEFORE_YIELDING):
        function.call("i32", "sched_yield")
    statement("br label %poll")

    start_block("leave")
    if is_x86:
        function.call("void", "llvm.x86.sse.ldmxcsr", saved)
    return function


def task_table(stages: Sequence[Stage | Repeated]) -> Array:
    """Ends with a row that never becomes ready, for threads that find all tasks claimed."""
    runs = [stage if isinstance(stage, Repeated) else Repeated(1, [stage]) for stage in stages]
    widths = [sum(len(stage.tasks) for stage in run.stages) for run in runs]
    table = np.zeros(
        (sum(run.steps * width for run, width in zip(runs, widths, strict=True)) + 1, _ROW_WORDS), np.int64
    )
    start = 0
    for (steps, own), width in zip(runs, widths, strict=True):
        rows = table[start : start + steps * width].reshape(steps, width, _ROW_WORDS).T  # [word, task, step]
        step_starts, first = np.arange(start, start + steps * width, width), 0
        for code, arguments, tasks in own:
            words = rows[:, first : first + len(tasks)]
            words[0], words[1], words[2], words[3:].T[...] = code, arguments, step_starts + first, tasks
            first += len(tasks)
        start += steps * width
    table[-1, 2] = len(table)
    return table


class ThreadPool:
    """The calling thread is one of the `threads`."""

    def __init__(self, runner: int, threads: int, allocate: Callable[[int], Array]) -> None:
        self._runner = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(runner)
        self._scratch = [allocate(SCRATCH_BYTES) for _ in range(threads)]
        self._start_threads()

    def _start_threads(self) -> None:
        self._process = os.getpid()
        self._queues: list[SimpleQueue[tuple[Array, Array] | None]] = [SimpleQueue() for _ in self._scratch[1:]]
        for queue, scratch in zip(self._queues, self._scratch[1:], strict=True):
            Thread(target=_serve, args=(self._runner, queue, scratch), daemon=True).start()
            finalize(self, queue.put, None)

    def run(self, table: Array) -> None:
        if self._process != os.getpid():  # a fork leaves the threads behind
            self._start_threads()
        # Each run has its own state, so a thread that wakes late finds its run finished and touches nothing.
        state = np.zeros(_STATE_WORDS, np.int64)
        state[0] = count = len(table) - 1
        for queue in self._queues[: count - 1]:
            queue.put((table, state))
        self._runner(table.ctypes.data, state.ctypes.data, self._scratch[0].ctypes.data)


def _serve(
    runner: Callable[[int, int, int], None], queue: "SimpleQueue[tuple[Array, Array] | None]", scratch: Array
) -> None:
    for table, state in iter(queue.get, None):
        runner(table.ctypes.data, state.ctypes.data, scratch.ctypes.data)
