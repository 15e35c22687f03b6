import pytest

from nnet.data.symbols import SymbolTable, arriving_sentences, read_sentences
from nnet.errors import NnetError


def test_a_table_from_text_is_in_order_of_count(tmp_path):
    sentences = [["b", "é", "a"], ["é", "<s>", "c"]]
    SymbolTable.from_text(sentences, ["<eps>", "<s>"]).write(str(tmp_path / "words"))
    assert (tmp_path / "words").read_text("utf-8") == "<eps> 0\n<s> 1\né 2\na 3\nb 4\nc 5\n"
    assert SymbolTable.from_text(sentences, ["<eps>"], limit=2).numbers == {"<eps>": 0, "é": 1}


def test_a_table_may_have_gaps_a_bom_and_blank_lines(tmp_path):
    (tmp_path / "words").write_bytes("\ufeffa 4\r\n\r\nb\u00a0c\t1\r\n".encode())
    table = SymbolTable.read(str(tmp_path / "words"))
    assert (table.numbers, table.symbols, table.size) == ({"a": 4, "b\u00a0c": 1}, {4: "a", 1: "b\u00a0c"}, 5)
    assert table.encode(["a", "z"], "text: line 2", unknown=1) == [4, 1]
    with pytest.raises(NnetError, match=f"text: line 2: the symbol 'z' is not in {tmp_path}/words"):
        table.encode(["a", "z"], "text: line 2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 0\n\nb", "words: line 3: expected a symbol and a number"),
        ("a -1", "line 1: expected a symbol and a number"),
        ("a 16777216", "below 16777216"),
        ("a 0\na 1", "line 2: 'a' already has the number 0"),
        ("a 0\nb 0", "line 2: 0 is already the number of 'a'"),
        ("\n", "words holds no symbols"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    (tmp_path / "words").write_text(text)
    with pytest.raises(NnetError, match=message):
        SymbolTable.read(str(tmp_path / "words"))


def test_sentences_are_the_same_when_read_in_pieces(tmp_path):
    (tmp_path / "text").write_bytes(("\ufeff" + "é é  word\r\n\n" * 9000 + "last").encode())
    batches = list(arriving_sentences(str(tmp_path / "text")))
    assert len(batches) > 2
    expected = [(f"{tmp_path}/text: line {line}", ["é", "é", "word"]) for line in range(1, 18000, 2)]
    assert read_sentences(str(tmp_path / "text")) == [*expected, (f"{tmp_path}/text: line 18001", ["last"])]


def test_every_kind_of_line_ending_ends_a_sentence(tmp_path):
    (tmp_path / "text").write_bytes(b"a b\rc\r\n\rd\ne\r")
    found = [(place[-1], words) for batch in arriving_sentences(str(tmp_path / "text")) for place, words in batch]
    assert found == [("1", ["a", "b"]), ("2", ["c"]), ("4", ["d"]), ("5", ["e"])]
