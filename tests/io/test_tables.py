import pickle
from contextlib import suppress

import numpy as np
import pytest

from nnet.errors import NnetError
from nnet.io.codecs import DOUBLE_MATRIX, INTEGER_VECTOR, MATRIX, POSTERIOR, REAL, TOKEN, VECTOR
from nnet.io.tables import RandomAccessTable, TableWriter, read_table
from tests.io.tables import FIXTURES, damaged_copies, write_table

CODECS = {"matrices": MATRIX, "vectors": VECTOR, "posteriors": POSTERIOR, "integers": INTEGER_VECTOR}
MATRICES = dict(read_table(f"ark:{FIXTURES}/matrices.ark", MATRIX))

pytestmark = pytest.mark.usefixtures("in_scratch")


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_matrices(entries, expected=MATRICES):
    entries = list(entries)
    assert [key for key, _ in entries] == list(expected)
    assert all(np.array_equal(matrix, expected[key]) for key, matrix in entries)


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize(("source", "target"), [("ark", "ark"), ("ark", "txt"), ("txt", "txt")])
def test_kaldis_bytes(name, source, target, tmp_path):
    entries = read_table(f"ark:{FIXTURES}/{name}.{source}", CODECS[name])
    write_table("ark,t:ours" if target == "txt" else "ark:ours", CODECS[name], entries)
    assert (tmp_path / "ours").read_bytes() == (FIXTURES / f"{name}.{target}").read_bytes()


@pytest.mark.parametrize("name", CODECS)
def test_text_with_a_bom_crlf_and_blank_lines(name, tmp_path):
    clean = (FIXTURES / f"{name}.txt").read_bytes()
    (tmp_path / "messy").write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n"))
    write_table("ark,t:ours", CODECS[name], read_table("ark:messy", CODECS[name]))
    assert (tmp_path / "ours").read_bytes() == clean


def test_random_floats_print_and_parse_as_in_kaldi(kaldi, tmp_path):
    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(700, 100)) * 10 ** generator.uniform(-30, 30, (700, 100))
    write_table("ark:doubles", DOUBLE_MATRIX, [("m", matrix)])
    write_table("ark,t:text", MATRIX, read_table("ark:doubles", MATRIX))
    assert (tmp_path / "text").read_bytes() == kaldi("copy-feats", "ark:doubles", "ark,t:-").stdout
    write_table("ark:binary", MATRIX, read_table("ark:text", MATRIX))
    assert (tmp_path / "binary").read_bytes() == kaldi("copy-feats", "ark:text", "ark:-").stdout


@pytest.mark.parametrize("options", ["", ",t,f"])
def test_scripts_are_kaldis(options, kaldi, tmp_path):
    kaldi("copy-feats", f"ark:{FIXTURES}/matrices.ark", f"ark,scp{options}:out.ark,kaldi.scp")
    write_table(f"ark,scp{options}:out.ark,ours.scp", MATRIX, MATRICES.items())
    assert (tmp_path / "ours.scp").read_bytes() == (tmp_path / "kaldi.scp").read_bytes()


@pytest.mark.parametrize("rspecifier", ["scp:out.scp", "scp,bg:cat out.scp |", "ark,b,ns,ncs,no,np,bg:cat out.ark |"])
def test_reading_back(rspecifier):
    write_table("ark,scp:out.ark,out.scp", MATRIX, MATRICES.items())
    assert_matrices(read_table(rspecifier, MATRIX))
    with RandomAccessTable(rspecifier, MATRIX) as table:
        assert "absent" not in table
        assert_matrices(reversed([(key, table[key]) for key in reversed(MATRICES)]))
        with pytest.raises(NnetError, match="no entry for the key 'absent'"):
            table["absent"]


def test_a_file_for_each_key(tmp_path):
    (tmp_path / "where").write_text("a a.mat\nb | cat > b.mat\n")
    write_table("scp,p:where", MATRIX, MATRICES.items())
    (tmp_path / "back").write_text("a cat a.mat |\n\nb\tb.mat\n")
    assert_matrices(read_table("scp:back", MATRIX), {key: MATRICES[key] for key in "ab"})
    with pytest.raises(NnetError, match="no filename for the key 'grüß'"):
        write_table("scp:where", MATRIX, MATRICES.items())


def read_range(ranges, tmp_path):
    (tmp_path / "ranged").write_text(f"part {FIXTURES}/matrices.ark:2[{ranges}]\n")
    return dict(read_table("scp:ranged", MATRIX))["part"]


@pytest.mark.parametrize(
    ("ranges", "index"), [("2:4", np.s_[2:5]), (":,1:1", np.s_[:, 1:2]), ("10:13,0:1", np.s_[10:, :2])]
)
def test_ranges(ranges, index, tmp_path):
    assert np.array_equal(read_range(ranges, tmp_path), MATRICES["a"][index])


@pytest.mark.parametrize("ranges", ["", "4:2", "0:14", "12:12", ":,0:3", "-1:2", "3", ":,:,:"])
def test_invalid_ranges(ranges, tmp_path):
    with pytest.raises(NnetError, match=r"key 'part'.*not valid for size 12 x 3"):
        read_range(ranges, tmp_path)


def test_words_and_reals(tmp_path):
    write_table("ark:utt2spk", TOKEN, [("你\u3000好", "é"), ("\udce9", "x")])
    assert (tmp_path / "utt2spk").read_bytes() == "你\u3000好 é\n".encode() + b"\xe9 x\n"
    assert list(read_table("ark:utt2spk", TOKEN)) == [("你\u3000好", "é"), ("\udce9", "x")]
    for wspecifier in ("ark:weights", "ark,t:weights"):
        write_table(wspecifier, REAL, [("a", 0.5), ("b", 2)])
        assert dict(read_table("ark:weights", REAL)) == {"a": 0.5, "b": 2}
    with pytest.raises(NnetError, match="expected one word"):
        list(read_table("ark:printf 'a\\nb x\\n' |", TOKEN))


@pytest.mark.parametrize("options", ["", ",bg"])
def test_truncation_is_an_error_unless_permitted(options, tmp_path, caplog):
    (tmp_path / "cut").write_bytes((FIXTURES / "matrices.ark").read_bytes()[:-1])
    with pytest.raises(NnetError, match=r"cut: key 'grüß': at byte \d+: the input is truncated"):
        list(read_table(f"ark{options}:cut", MATRIX))
    assert list(dict(read_table(f"ark,p{options}:cut", MATRIX))) == ["a", "b"]
    assert "truncated" in caplog.text


def test_a_permissive_script_skips_bad_entries(tmp_path):
    (tmp_path / "some").write_text(f"gone missing.ark:2\na {FIXTURES}/matrices.ark:2\n")
    assert list(dict(read_table("scp,p:some", MATRIX))) == ["a"]
    with RandomAccessTable("scp,p:some", MATRIX) as table:
        assert ("gone" in table, "a" in table) == (False, True)
    with pytest.raises(NnetError, match=r"some: key 'gone': cannot read missing\.ark"):
        list(read_table("scp:some", MATRIX))


def test_a_command_that_fails_after_its_last_entry():
    rspecifier = "ark:echo a x; exit 5 |"
    with pytest.raises(NnetError, match="exit status 5"):
        list(read_table(rspecifier, TOKEN))
    with pytest.raises(NnetError, match="exit status 5"), RandomAccessTable(rspecifier, TOKEN) as table:
        assert table["a"] == "x"


def test_sorted_access_reads_no_further_than_it_must():
    with RandomAccessTable("ark,s,cs:seq -f 'k%08.0f x' 2 2 99999999 |", TOKEN) as table:
        assert [table.get(f"k{number:08}") for number in (1, 2, 2, 7, 8)] == [None, "x", "x", None, "x"]
        with pytest.raises(NnetError, match="option cs is wrong"):
            table.get("k00000002")


@pytest.mark.parametrize(("options", "keys", "message"), [(",s", "b a", "option s is wrong"), ("", "a b a", "twice")])
def test_broken_promises(options, keys, message):
    with (
        pytest.raises(NnetError, match=message),
        RandomAccessTable(f"ark{options}:printf '%s x\\n' {keys} |", TOKEN) as table,
    ):
        table.get("z")


def test_once_forgets_a_value_after_use():
    with RandomAccessTable(f"ark,o:{FIXTURES}/matrices.ark", MATRIX) as table:
        assert "b" in table
        assert np.array_equal(table["b"], MATRICES["b"])
        assert "b" not in table


def test_an_error_leaves_both_files_untouched(tmp_path):
    write_table("ark,scp:out.ark,out.scp", MATRIX, MATRICES.items())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(NnetError, match="white space"):
        write_table("ark,scp,f:out.ark,out.scp", MATRIX, [("fine", MATRICES["b"]), ("not fine", MATRICES["b"])])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("specifier", ["feats.ark", "ark,x:f", "t:f", "scp,ark:a,b", "ark,scp:a", "ark,scp:-,b"])
def test_bad_specifiers(specifier):
    with pytest.raises(NnetError, match=specifier):
        read_table(specifier, MATRIX)
    with pytest.raises(NnetError, match=specifier):
        TableWriter(specifier, MATRIX)


def test_a_pickle_is_just_bad_data(tmp_path):
    (tmp_path / "pickled").write_bytes(b"a PKL" + pickle.dumps(np.eye(2)))
    with pytest.raises(NnetError, match="expected a matrix"):
        list(read_table("ark:pickled", MATRIX))


@pytest.mark.parametrize("form", ["ark", "txt"])
def test_alignments_are_not_taken_for_posteriors(form):
    with pytest.raises(NnetError, match=r"key 'a'.*posteriors"):
        list(read_table(f"ark:{FIXTURES}/integers.{form}", POSTERIOR))


@pytest.mark.parametrize("name", [f"{name}.{form}" for name in CODECS for form in ("ark", "txt")] + ["CM.ark"])
def test_damage_gives_a_result_or_a_clean_error(name, tmp_path):
    accepted = 0
    for data in damaged_copies((FIXTURES / name).read_bytes(), np.random.default_rng(0), 100):
        (tmp_path / "damaged").write_bytes(data)
        with suppress(NnetError):
            list(read_table("ark:damaged", CODECS.get(name[:-4], MATRIX)))
            accepted += 1
    assert accepted < 100
