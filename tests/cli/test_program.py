import errno
import logging
import re

import pytest

from nnet.cli import main
from nnet.cli.program import argument, no_effect, option, program, progress, refused


@pytest.fixture
def parse(monkeypatch):
    """`parse(*words)` runs a small program, and gives its status and what its function received."""
    received = {}

    @program("nnet-copy in out")
    @option("binary", True, "A boolean.")
    @option("srand", 0, "An integer.")
    @option("scale", 1.0, "A real.", minimum=0)
    @option("use-gpu", "no", "A choice.", choices=["yes", "no"])
    @option("decodable.name", "x", "A string.", aliases=["name"])
    @no_effect("read-cache", "optimization.optimize")
    @refused("edits", "", "edit the config instead")
    @argument("source")
    @argument("target", optional=True)
    def command(**values):
        """Copy a thing."""
        logging.getLogger("nnet.test").debug("detail")
        logging.getLogger("nnet.test").info("100%% of %s", values["source"])
        if error := {"full": OSError(errno.ENOSPC, "No space", "f"), "huge": MemoryError()}.get(values["source"]):
            raise error
        received.update(values)

    monkeypatch.setattr(main, "load", lambda name: command)
    return lambda *words: (main.run(["copy", *words]), received)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        *[([f"--binary={word}", "a"], "binary", False) for word in ("false", "False", "f", "0")],
        *[(["--binary=f", word, "a"], "binary", True) for word in ("--binary", "--binary=T", "--binary=1")],
        (["--srand=-7", "a"], "srand", -7),
        (["--Use_GPU=yes", "a"], "use_gpu", "yes"),
        (["--decodable.name=", "a"], "decodable_name", ""),
        (["--name=a=b --c", "a"], "decodable_name", "a=b --c"),
        (["--read-cache=c", "--optimization.optimize", "--edits=", "a"], "target", None),
        (["-", "ark:cmd --x=1 |"], "target", "ark:cmd --x=1 |"),
        (["-1"], "source", "-1"),
        (["--", "--help"], "source", "--help"),
    ],
)
def test_kaldis_conventions(parse, words, name, value):
    status, received = parse(*words)
    assert (status, received[name]) == (0, value)
    assert set(received) == {"binary", "srand", "scale", "use_gpu", "decodable_name", "source", "target"}


def test_the_command_line_overrides_a_config(parse, tmp_path, capsys):
    (tmp_path / "conf").write_bytes(b"\xef\xbb\xbf--srand=1 # why\r\n\r\n  --scale=2\r\n--print-args=false\r\n")
    _, received = parse("--srand=5", f"--config={tmp_path}/conf", "a")
    assert (received["srand"], received["scale"]) == (5, 2)
    assert capsys.readouterr().err.startswith("LOG")
    (tmp_path / "conf").write_text("\n--sranb=1\n")
    assert parse(f"--config={tmp_path}/conf", "a")[0] == 1
    assert "conf: line 2: there is no option --sranb" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--binry=true a", "did you mean --binary?"),
        ("--optimization.optimise=true a", "did you mean --optimization.optimize?"),
        ("--binary=maybe a", "not true or false"),
        ("--srand 3 a", "--srand=VALUE"),
        ("--srand=1.5 a", "not a valid integer"),
        ("--scale=-1 a", "not in the range"),
        ("--scale=nan a", "not a number"),
        ("--use-gpu=perhaps a", "--use-gpu"),
        ("--edits=x a", "not supported: edit the config instead"),
        ("--binary", "too few arguments"),
        ("a b c", "too many arguments"),
        ("full", "f: No space"),
        ("huge", "out of memory"),
    ],
)
def test_one_error_line(parse, words, message, capsys):
    assert parse("--print-args=false", "--verbose=-1", *words.split()) == (1, {})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("ERROR (nnet-copy:") and message in line


def test_log_lines(parse, capsys):
    parse("--verbose=1", "a b")
    place = r"\(nnet-copy:command\(\):test_program\.py:\d+\)"
    expected = rf"nnet-copy --verbose=1 'a b' \nVLOG\[1\] {place} detail\nLOG {place} 100% of a b\n"
    assert re.fullmatch(expected, capsys.readouterr().err)


def test_usage(parse, capsys):
    assert parse() == (1, {})
    usage = capsys.readouterr().err
    assert parse("--help") == (0, {})
    assert capsys.readouterr().out == usage
    for piece in ("<source> [<target>]", "Copy a thing.", "--binary=true", "no effect:\n  --read-cache", "in out"):
        assert piece in usage


def test_progress_bars_are_for_terminals(monkeypatch, capsys):
    items = [1, 2]
    assert progress(items) is items
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    bar = progress(items)
    assert (bar.total, list(bar)) == (2, items)
