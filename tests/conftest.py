"""What every test shares: running our programs and Kaldi's, a private kernel cache, and the rule on skips."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# Tests with these marks need what no installer can supply, so they may skip even with NNET_REQUIRE_ALL_TESTS=1.
OPTIONAL_MARKS = {
    "gpu": "needs a real CUDA device",
    "shared": "needs large reference data kept outside the project",
}


def pytest_configure(config):
    for name, meaning in OPTIONAL_MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Set before collection, so that imports and child processes see it too.
    os.environ["XDG_CACHE_HOME"] = str(ROOT / ".pytest_cache" / "xdg")


def forbid_skip(report, node):
    """With NNET_REQUIRE_ALL_TESTS=1, turn a skip into a failure, so that a missing tool cannot pass unnoticed."""
    if os.environ.get("NNET_REQUIRE_ALL_TESTS") != "1" or not report.skipped or hasattr(report, "wasxfail"):
        return
    if not any(node.get_closest_marker(name) for name in OPTIONAL_MARKS):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"NNET_REQUIRE_ALL_TESTS=1 forbids this skip. {reason}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    forbid_skip(report, item)
    # A name that is not UTF-8 can end up in a captured log, which pytest-xdist could not send.
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    forbid_skip(report, collector)
    return report


def run(command, stdin, check, environment):
    """Run a command to its end. Output is bytes; `stdin` is bytes, text or None."""
    command = [str(word) for word in command]
    data = stdin.encode() if isinstance(stdin, str) else stdin or b""
    result = subprocess.run(command, input=data, capture_output=True, env=environment, check=False)
    if check and result.returncode != 0:
        pytest.fail(f"{command} ended with status {result.returncode}:\n{result.stderr.decode(errors='replace')}")
    return result


@pytest.fixture(scope="session")
def kaldi_bin():
    """The folder of Kaldi's programs: $KALDI_BIN, or where `make kaldi` puts them. Skips the test without one."""
    named = os.environ.get("KALDI_BIN")
    folder = Path(named).resolve() if named else ROOT / ".kaldi" / "bin"
    if not (folder / "nnet3-init").exists():
        if named:
            pytest.fail(f"KALDI_BIN={named} does not hold nnet3-init")
        pytest.skip("Kaldi is not installed: run `make kaldi`, or set KALDI_BIN")
    return folder


@pytest.fixture(scope="session")
def kaldi(kaldi_bin):
    """`kaldi("nnet3-copy", ...)` runs that program of Kaldi's; its pipes find Kaldi's programs too."""

    def run_kaldi(program, *arguments, stdin=None, check=True):
        # Kaldi comes last on PATH, because its older tools share four of our names.
        environment = {**os.environ, "PATH": os.pathsep.join([os.environ["PATH"], str(kaldi_bin)])}
        return run([kaldi_bin / program, *arguments], stdin, check, environment)

    return run_kaldi


@pytest.fixture(scope="session")
def checkout_environment():
    """`checkout_environment()` is the current environment, with this checkout's programs and this Python first."""

    def environment():
        path = [str(ROOT / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        python_path = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        return {**os.environ, "PATH": os.pathsep.join(path), "PYTHONPATH": os.pathsep.join(python_path)}

    return environment


@pytest.fixture(scope="session")
def nnet(checkout_environment):
    """`nnet("copy", ...)` runs `python -m nnet copy ...`; its pipes find our programs too."""

    def run_nnet(program, *arguments, stdin=None, check=True):
        return run([sys.executable, "-m", "nnet", program, *arguments], stdin, check, checkout_environment())

    return run_nnet
