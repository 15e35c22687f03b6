import os
import signal
import subprocess

import pytest

from nnet.cli.main import PROGRAMS, run
from tests.conftest import ROOT
from tests.io.tables import FIXTURES

EGS = FIXTURES / "egs.ark"


def test_bin_holds_every_program():
    assert {path.name for path in (ROOT / "bin").iterdir()} == {"nnet", *(f"nnet-{name}" for name in PROGRAMS)}


@pytest.mark.parametrize("name", PROGRAMS)
def test_help_has_an_example(name, capsys):
    assert run([name, "--help"]) == 0
    assert f"Examples:\n  nnet-{name} " in capsys.readouterr().out


def test_an_unknown_program(capsys):
    assert run(["trian"]) == 1
    assert "did you mean train?" in capsys.readouterr().err
    assert run([]) == 1
    assert "merge-egs" in capsys.readouterr().err


def test_a_pipeline_of_every_way_to_call_a_program(nnet):
    pipeline = "ark,bg:nnet-copy-egs ark:- ark:- | nnet copy-egs ark:- ark:- |"
    result = nnet("merge-egs", "--minibatch-size=1:4", pipeline, "ark:-", stdin=EGS.read_bytes())
    assert result.stdout == (FIXTURES / "merged.ark").read_bytes()


def test_commands_do_not_inherit_our_blas_setting(nnet, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    result = nnet(
        "copy-egs", "ark:-", "ark:| cat > /dev/null; echo ${OPENBLAS_NUM_THREADS-unset}", stdin=EGS.read_bytes()
    )
    assert result.stdout == b"unset\n"


def test_having_no_stdout_is_an_error(checkout_environment):
    command = ["sh", "-c", 'nnet-shuffle-egs --print-args=false "ark:$0" ark:- >&-', EGS]
    result = subprocess.run(command, stderr=subprocess.PIPE, env=checkout_environment(), check=False)
    assert result.returncode == 1
    assert result.stderr.endswith(b") cannot write standard output: Bad file descriptor\n")


def test_a_closed_stdout_ends_the_program_quietly(checkout_environment):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = ["nnet-shuffle-egs", "--print-args=false", f"ark:{EGS}", "ark:-"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, env=checkout_environment(), check=False)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


@pytest.mark.parametrize(("number", "options"), [(signal.SIGINT, ""), (signal.SIGTERM, ",bg")])
def test_an_interruption_leaves_nothing_behind(number, options, checkout_environment, tmp_path):
    # The command writes more than a pipe holds, so it says "ready" only once the program is reading.
    source = f"ark{options}:(head -c 3000000 /dev/zero | tr '\\0' ' '; echo ready >&2; exec sleep 600) | cat |"
    command = ["nnet-copy-egs", "--print-args=false", source, f"ark:{tmp_path}/out"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        env=checkout_environment(),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline() == b"ready\n"
        process.send_signal(number)
        # The commands share this stderr, so it ends only when they all have.
        assert process.communicate(timeout=60)[1] == b""
    assert process.returncode == -number
    assert not list(tmp_path.iterdir())
