"""What is compiled when, and the cache of compiled code on disk."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnet.backends import kernel_cache
from nnet.backends.cpu import jit
from nnet.backends.cpu.backend import CpuBackend
from nnet.tensor.windows import Block, Spliced
from tests.backends.evaluation import evaluate

COUNT_COMPILATIONS = """
import numpy as np, nnet
from nnet.backends.cpu import jit
sources, compile_object = [], jit.compile_object
jit.compile_object = lambda *arguments: sources.append(arguments) or compile_object(*arguments)
print(nnet.copy(np.ones((300, 200)), np.empty(200)).sum(), len(sources))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "nnet"


def test_a_new_number_of_rows_compiles_nothing(monkeypatch):
    backend, weights = CpuBackend(2), np.ones((130, 80))

    def network(x):
        frames = np.arange(x.shape[0] - 2)[:, None] + [0, 2]
        y = Spliced([Block.of_rows(x, frames)]).times(x.constant(weights)).maximum(0)
        return [(y - y.max(2)).exp().sum(2).log()]

    evaluate(backend, network, np.ones((20, 1, 40)))
    monkeypatch.setattr(jit.Library, "_load", lambda *_: pytest.fail("new code was generated"))
    for rows in (4, 5, 9, 131, 2000):
        np.testing.assert_allclose(evaluate(backend, network, np.ones((rows, 1, 40)))[0], np.log(130), rtol=1e-6)


def test_later_processes_compile_only_what_is_damaged(folder, checkout_environment):
    def compilations(_=None):
        command = [sys.executable, "-c", COUNT_COMPILATIONS]
        total, count = subprocess.check_output(command, env=checkout_environment(), text=True).split()
        assert total == "60000.0"
        return int(count)

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(compilations, range(3))) > 0
    assert compilations() == 0
    entry = min(folder.iterdir())
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [compilations(), compilations()] == [1, 0]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:32], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(folder, damage):
    kernel_cache.store("key", b"old")
    (folder / "key").write_bytes(damage((folder / "key").read_bytes()))
    assert kernel_cache.cached("key", lambda: b"new") == kernel_cache.look_up("key") == b"new"


def test_readers_never_see_a_half_written_entry(folder):
    versions = [bytes([number]) * 200_000 for number in range(4)]

    def write_then_read(number):
        kernel_cache.store("key", versions[number % 4])
        return kernel_cache.look_up("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, range(60))) <= set(versions)
    assert [entry.name for entry in folder.iterdir()] == ["key"]


@pytest.mark.parametrize("home", ["missing", "read-only", "a file", "unknown"])
def test_any_home_will_do_and_nothing_is_written_elsewhere(home, tmp_path, monkeypatch):
    (tmp_path / "read-only").mkdir(0o500)
    (tmp_path / "a file").touch()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")  # which the specification says to ignore
    monkeypatch.setenv("HOME", str(tmp_path / home))
    if home == "unknown":  # as in a container run under a user number that has no account
        monkeypatch.delenv("HOME")
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert kernel_cache.cached("key", lambda: b"code") == b"code"
    assert not any((tmp_path / "work").iterdir())
    if home == "missing":
        assert (tmp_path / home / ".cache" / "nnet" / "key").exists()
