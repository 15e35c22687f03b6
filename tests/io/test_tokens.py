import io
import struct
import tracemalloc

import numpy as np
import pytest

from nnet.errors import NnetError
from nnet.io.tokens import Reader, Writer, read_object, write_object

MATRIX = np.array([[0.5, -1e-5, np.inf], [3, 4e10, 0]], np.float32)
VALUES = [
    ("token", "<Größe>", "<Größe> ".encode(), "<Größe> ".encode()),
    ("integer", -3, b"-3 ", b"\4\xfd\xff\xff\xff"),
    ("real", 0.25, b"0.25 ", b"\4\0\0\x80\x3e"),
    ("boolean", True, b"T ", b"T"),
    ("integers", [1, -1], b"[ 1 -1 ]\n", b"\4\2\0\0\0\1\0\0\0\xff\xff\xff\xff"),
    ("integers", [], b"[ ]\n", b"\4\0\0\0\0"),
    ("integer_pairs", [(1, 2)], b"[ 1,2 ]\n", b"\4\1\0\0\0\1\0\0\0\2\0\0\0"),
    ("vector", MATRIX[1], b" [ 3 4e+10 0 ]\n", b"FV \4\3\0\0\0" + MATRIX[1].tobytes()),
    ("matrix", MATRIX, b" [\n  0.5 -1e-05 inf \n  3 4e+10 0 ]\n", b"FM \4\2\0\0\0\4\3\0\0\0" + MATRIX.tobytes()),
    ("matrix", np.empty((0, 0)), b" [ ]\n", b"FM \4\0\0\0\0\4\0\0\0\0"),
]


class Trickle(io.BytesIO):
    """Like a slow pipe: every value straddles a read."""

    def read1(self, size=-1):
        return super().read1(1)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("stream_type", [io.BytesIO, Trickle])
def test_values(binary, stream_type):
    stream = io.BytesIO()
    writer = Writer(stream, binary)
    for kind, value, *_ in VALUES:
        getattr(writer, kind)(value)
    assert stream.getvalue() == b"".join(forms[binary] for _, _, *forms in VALUES)
    reader = Reader(stream_type(stream.getvalue()), binary)
    assert reader.peek_token() == "<Größe>"
    for kind, value, *_ in VALUES:
        np.testing.assert_array_equal(getattr(reader, kind)(), value)
    assert (reader.peek_token(), reader.offset) == ("", writer.offset)


def test_doubles_are_read_as_either_precision():
    stream = io.BytesIO()
    writer = Writer(stream, True)
    writer.double(0.1)
    writer.matrix([[0.1]], np.float64)
    writer.matrix([[0.1]], np.float64)
    reader = Reader(io.BytesIO(stream.getvalue()), True)
    assert (reader.real(), reader.matrix(np.float64).item()) == (0.1, 0.1)
    assert reader.matrix().dtype == np.float32


def test_text_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "object").write_bytes(b"\xef\xbb\xbf<A>\r\nline \r\n[\r\n 1 2\r\n\r\n 3\t4; 5 6]\r\n[ 0 0.5 ]\r\n[]")
    with read_object(f"{tmp_path}/object") as reader:
        reader.expect("<A>")
        assert reader.line() == "line "
        assert reader.matrix().tolist() == [[1, 2], [3, 4], [5, 6]]
        assert reader.vector().tolist() == [0, 0.5]
        assert reader.matrix().shape == (0, 0)


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [
        (b"", "token", "nothing to read"),
        (b"  1.5", "integer", "byte 5: expected a 32-bit integer, found '1.5'"),
        (b"4000000000 ", "integer", "32-bit integer"),
        (b"[ 1 2\n 3 ]", "matrix", "row 1 of a matrix has 1 columns"),
        (b"[ 1 two 3 ]", "matrix", "found 'two'"),
        (b"[ 1 2", "matrix", "ends before the closing"),
        (b"[ 1\n 2 ]", "vector", "a matrix?"),
        (b"\0BFV \4\3\0\0\0abcd", "vector", "at byte 10: the input is truncated"),
        (b"\0BFV \4\3\0\0\0", "matrix", "expected a binary matrix"),
        (b"\0BFM \4\xff\xff\xff\xff\4\xff\xff\xff\xffabcd", "matrix", "damaged"),
        (b"\0B\10abcdefgh", "integer", "expected an integer"),
    ],
)
def test_errors_name_the_file_place_and_cause(content, kind, message, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(NnetError, match="bad: ") as error, read_object(f"{tmp_path}/bad") as reader:
        getattr(reader, kind)()
    assert message in str(error.value)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["{}", "cat {} |"])
@pytest.mark.parametrize(
    "header", [b"FM " + struct.pack("<bibi", 4, 50000, 4, 50000), b"CM " + struct.pack("<ffii", 0, 1, 50000, 50000)]
)
def test_a_giant_header_allocates_little(name, header, tmp_path):
    (tmp_path / "giant").write_bytes(b"\0B" + header + bytes(100))

    def attempt():
        with pytest.raises(NnetError, match="truncated"), read_object(name.format(tmp_path / "giant")) as reader:
            reader.matrix()

    assert peak_bytes(attempt) < 32 << 20


def test_a_large_matrix_is_written_without_a_copy_and_survives_a_pipe(tmp_path):
    matrix = np.arange(5_000_000, dtype=np.float32).reshape(-1, 100)

    def write():
        with write_object(f"{tmp_path}/large", binary=True) as writer:
            writer.matrix(matrix)
            writer.token("<End>")

    assert peak_bytes(write) < matrix.nbytes / 4
    with read_object(f"cat {tmp_path}/large |") as reader:
        assert np.array_equal(reader.matrix(), matrix)
        reader.expect("<End>")
