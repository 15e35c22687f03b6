import shutil
import subprocess

import pytest

from tests.conftest import ROOT


@pytest.fixture
def install(tmp_path):
    """Runs the script in tmp_path, with nothing on PATH but what it needs and the named mock installer."""

    def run(installer=None):
        path = tmp_path / "path"
        path.mkdir()
        for name in ("bash", "ls"):
            (path / name).symlink_to(shutil.which(name))
        if installer:
            (path / installer).write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
            (path / installer).chmod(0o755)
        command = [ROOT / "tools" / "install-kaldi", "my kaldi"]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": str(path)}, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("installer", ["micromamba", "mamba", "conda"])
def test_uses_any_installer(install, installer, tmp_path):
    result = install(installer)
    assert result.returncode == 0
    assert {"create", str(tmp_path / "my kaldi"), "kaldi=5.5.1172=cpu*"} <= set(result.stdout.splitlines())


def test_says_when_there_is_no_installer(install):
    result = install()
    assert result.returncode == 1
    assert "none of micromamba, mamba and conda" in result.stderr


def test_leaves_a_folder_of_other_files_alone(install, tmp_path):
    (tmp_path / "my kaldi" / "notes").mkdir(parents=True)
    result = install("conda")
    assert (result.returncode, result.stdout) == (1, "")
    assert "is not empty" in result.stderr
