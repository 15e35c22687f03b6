import os
import resource
import stat
import threading
from pathlib import Path

import pytest

from nnet.errors import NnetError
from nnet.io.files import open_input, open_output, read_lines


def read(rxfilename):
    with open_input(str(rxfilename)) as stream:
        return stream.read()


def write(wxfilename, data):
    with open_output(str(wxfilename)) as stream:
        stream.write(data)


def test_offsets_and_commands(tmp_path):
    write(f"| tr a-z A-Z > {tmp_path}/upper", b"abcdef")
    assert read(f"{tmp_path}/upper:2") == b"CDEF"
    assert read(f"cat {tmp_path}/upper | tr A-C x-z | ") == b"xyzDEF"


def test_standard_output(capfdbinary):
    write("-", b"\0\xff")
    assert capfdbinary.readouterr().out == b"\0\xff"


@pytest.mark.parametrize("command", ["exit 3 |", "(echo part; exit 3) | cat |"])
def test_a_failure_anywhere_in_an_input_command_is_an_error(command):
    with pytest.raises(NnetError, match="exit status 3"):
        read(command)


@pytest.mark.parametrize("size", [1, 1 << 22])
def test_a_failing_output_command_is_an_error(size):
    with pytest.raises(NnetError, match="exit status 4"):
        write("| (exit 4) | cat", bytes(size))


def test_a_broken_pipe_is_no_failure(tmp_path):
    assert read("yes | head -n 1 |") == b"y\n"
    with open_input("yes |") as stream:
        assert stream.read(2) == b"y\n"
    write(f"| head -c 2 > {tmp_path}/head", bytes(1 << 22))
    assert read(tmp_path / "head") == bytes(2)


def test_an_output_command_does_not_take_a_part_for_the_whole(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_output(f"| cat > /dev/null; touch {tmp_path}/done") as stream:
        stream.write(bytes(1 << 21))
        raise KeyboardInterrupt
    assert not (tmp_path / "done").exists()


def test_an_error_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "model").write_bytes(b"old")
    with pytest.raises(NnetError), open_output(f"{tmp_path}/model") as stream:
        stream.write(bytes(1 << 20))
        raise NnetError("bad input")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model": b"old"}


def test_links_and_permissions_survive(tmp_path):
    target, link = tmp_path / "9.mdl", tmp_path / "final.mdl"
    link.symlink_to(target.name)
    write(link, b"old")
    target.chmod(0o640)
    write(link, b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o640)


def test_a_fifo_is_written_in_place(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    writer = threading.Thread(target=write, args=(fifo, b"through"), daemon=True)
    writer.start()
    assert read(fifo) == b"through"
    writer.join()
    assert fifo.is_fifo()


def test_a_descriptor_path_is_written_in_place(tmp_path):
    with open(tmp_path / "log", "ab", buffering=0) as log:
        log.write(b"before ")
        write(f"/dev/fd/{log.fileno()}", b"ours")
        log.write(b" after")
    assert read(tmp_path / "log") == b"before ours after"


def test_running_out_of_room_is_named(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        with pytest.raises(NnetError, match=r"cannot write .*out: File too large"):
            write(tmp_path / "out", bytes(1 << 22))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"old"}


@pytest.mark.parametrize(
    ("action", "name", "message"),
    [
        (read, "missing", "cannot read missing: No such file"),
        (read, ".", "Is a directory"),
        (read, "| cat", "ends with '|'"),
        (read, "ark,t:file", "table specifier"),
        (lambda name: write(name, b""), "cat |", "starts with '|'"),
        (lambda name: write(name, b""), "file:12", "offset"),
        (lambda name: write(name, b""), "missing/file", "cannot write missing/file: No such file"),
        (lambda name: write(name, b""), ".", "Is a directory"),
    ],
)
def test_unusable_names(action, name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NnetError) as error:
        action(name)
    assert message in str(error.value)
    assert not list(Path().iterdir())


def test_lines(tmp_path):
    path = tmp_path / "list"
    path.write_bytes("\ufeffa\u2028é\r\n\r\nlast".encode())
    assert read_lines(str(path)) == ["a\u2028é", "", "last"]
    path.write_bytes(b"fine\n\xff\n")
    with pytest.raises(NnetError, match="list: line 2 is not UTF-8"):
        read_lines(str(path))
