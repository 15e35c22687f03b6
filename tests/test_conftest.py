import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

SKIPPING_TESTS = {
    "test_calls.py": """
import pytest
def test_passes(): pass
def test_skips(): pytest.skip("no tool")
def test_needs_kaldi(kaldi): pass
@pytest.mark.gpu
def test_needs_a_gpu(): pytest.skip("no GPU")
@pytest.mark.shared
@pytest.mark.skipif(True, reason="no data")
def test_needs_data(): pass
""",
    "test_module.py": "import pytest\npytest.importorskip('no_such_library')\n",
}


@pytest.mark.parametrize(
    ("required", "status", "summary"),
    [("", 0, "1 passed, 5 skipped"), ("1", 1, "1 failed, 1 passed, 2 skipped, 2 errors")],
)
def test_skips_can_be_forbidden(tmp_path, required, status, summary):
    folder = tmp_path / "tests"
    folder.mkdir()
    shutil.copy(ROOT / "tests" / "conftest.py", folder)
    for name, source in SKIPPING_TESTS.items():
        (folder / name).write_text(source)
    environment = {**os.environ, "NNET_REQUIRE_ALL_TESTS": required, "KALDI_BIN": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert summary in result.stdout.splitlines()[-1]
    assert result.returncode == status
