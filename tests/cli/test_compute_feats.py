import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nnet.cli.main import run
from nnet.io.codecs import MATRIX, REAL
from nnet.io.tables import read_table

LENGTHS = {"long": 16000, "odd": 5003, "one_frame": 400, "no_frame": 150}


def speech_like(length, channels=1, seed=0):
    """Noise and a tone whose loudness varies, as 16-bit samples of shape (time, channel)."""
    time = np.arange(length)[:, None]
    noise = np.random.default_rng(seed).standard_normal((length, channels))
    return (50 + (1000 * noise + 3000 * np.sin(time / 5)) * (1.1 + np.sin(time / 700))).astype(np.int16)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, length in LENGTHS.items():
        soundfile.write(f"{name}.wav", speech_like(length), 16000)
    soundfile.write("stereo.wav", speech_like(16000, channels=2), 16000)
    Path("wav.scp").write_text("".join(f"{name} {name}.wav\n" for name in LENGTHS))


def compute(*options, table="scp:wav.scp"):
    assert run(["compute-feats", *options, table, "ark:ours.ark"]) == 0
    return dict(read_table("ark:ours.ark", MATRIX))


def compute_one(location, *options):
    Path("one.scp").write_text(f"utterance {location}\n")
    return compute(*options, table="scp:one.scp")["utterance"]


def assert_same_as_kaldi(ours):
    theirs = dict(read_table("ark:kaldi.ark", MATRIX))
    assert list(ours) == list(theirs)
    for key, expected in theirs.items():
        assert ours[key].shape == expected.shape
        assert np.linalg.norm(ours[key] - expected) <= 1e-4 * np.linalg.norm(expected), key


@pytest.fixture
def error_of(capfd):
    """The one error that the arguments give, having checked that the old output is still there."""

    def fail(*options, table="scp:wav.scp"):
        Path("old.ark").write_text("old")
        assert run(["compute-feats", "--print-args=false", *options, table, "ark:old.ark"]) == 1
        assert Path("old.ark").read_text() == "old"
        (error,) = [line for line in capfd.readouterr().err.splitlines() if not line.startswith("WARNING")]
        assert error.startswith("ERROR")
        return error

    return fail


COMMON_OPTIONS = [
    "",
    "--num-mel-bins=40 --low-freq=40 --high-freq=-200",
    "--snip-edges=false --subtract-mean",
    "--frame-length=20 --frame-shift=30 --round-to-power-of-two=false",
    "--frame-length=10 --frame-shift=27 --snip-edges=false",
    "--use-energy=true --raw-energy=false --energy-floor=1e8 --htk-compat=true",
    "--use-energy=false --htk-compat=true --high-freq=4000",
    "--preemphasis-coefficient=0 --remove-dc-offset=false --window-type=hamming",
    "--window-type=blackman --blackman-coeff=0.4 --min-duration=0.1",
    "--window-type=hanning --vtln-warp=0.9 --vtln-low=200 --vtln-high=-700",
    "--window-type=sine --htk-compat=true",
    "--window-type=rectangular --frame-length=25.1 --frame-shift=10.1 --snip-edges=false",
]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, options) for kind in ("fbank", "mfcc") for options in COMMON_OPTIONS],
        ("fbank", "--use-log-fbank=false --use-power=false"),
        ("mfcc", "--num-ceps=20 --cepstral-lifter=0"),
    ],
)
def test_agrees_with_kaldi(kaldi, kind, options):
    options = ["--dither=0", *options.split()]
    kaldi(f"compute-{kind}-feats", *options, "scp:wav.scp", "ark:kaldi.ark")
    assert_same_as_kaldi(compute(f"--feature-type={kind}", *options))


def test_segments_agree_with_kaldi(kaldi):
    Path("wav.scp").write_text("long long.wav\nstereo stereo.wav\n")
    Path("segments").write_text(
        "a long 0 0.5\nb long 0.33333 -1\nshort long 0.5 0.55\nc stereo 0.1 1.3 1\nd long 0.2 0.61237\n"
    )
    cut = "ark:extract-segments scp:wav.scp segments ark:- |"
    kaldi("compute-fbank-feats", "--dither=0", "--write-utt2dur=ark,t:kaldi.dur", cut, "ark:kaldi.ark")
    assert_same_as_kaldi(compute("--dither=0", "--segments=segments", "--write-utt2dur=ark,t:ours.dur"))
    assert dict(read_table("ark:ours.dur", REAL)) == pytest.approx(dict(read_table("ark:kaldi.dur", REAL)))


def test_reads_kaldis_archives_of_audio(kaldi):
    kaldi("wav-copy", "scp:wav.scp", "ark,scp:wav.ark,copy.scp")
    kaldi("compute-fbank-feats", "--dither=0", "scp:wav.scp", "ark:kaldi.ark")
    assert_same_as_kaldi(compute("--dither=0", table="ark:wav.ark"))
    assert_same_as_kaldi(compute("--dither=0", table="scp:copy.scp"))


def test_compresses_as_kaldi_does(kaldi):
    compute()
    kaldi("copy-feats", "--compress", "ark:ours.ark", "ark:kaldi.ark")
    assert_same_as_kaldi(compute("--compress"))
    assert b"long \0BCM " in Path("ours.ark").read_bytes()


def test_dither_is_as_strong_as_kaldis(kaldi):
    soundfile.write("silence.wav", np.zeros(160000, np.int16), 16000)
    ours = compute_one("silence.wav", "--dither=2")
    kaldi("compute-fbank-feats", "--dither=2", "scp:one.scp", "ark:kaldi.ark")
    ((_, theirs),) = read_table("ark:kaldi.ark", MATRIX)
    np.testing.assert_allclose(ours.mean(axis=0), theirs.mean(axis=0), atol=0.15)


def test_a_tone_is_loudest_in_its_own_mel_bin():
    soundfile.write("tone.wav", 0.5 * np.sin(2 * np.pi * 1000 * np.arange(16000) / 16000), 16000)
    features = compute_one("tone.wav")
    low, tone, high = np.log1p(np.array([20, 1000, 8000]) / 700)
    assert features.shape == (98, 23)
    assert set(features.argmax(axis=1)) == {round(24 * (tone - low) / (high - low)) - 1}


def test_dither_depends_on_neither_the_run_nor_the_other_utterances(nnet):
    together = compute()
    nnet("compute-feats", "scp:-", "ark:alone.ark", stdin="odd odd.wav\n")
    ((_, alone),) = read_table("ark:alone.ark", MATRIX)
    np.testing.assert_array_equal(alone, together["odd"])
    assert not np.array_equal(alone, compute("--dither=0")["odd"])


@pytest.mark.parametrize(("name", "subtype"), [("a b.wav", "PCM_24"), ("a.wav", "FLOAT"), ("a.flac", "PCM_16")])
@pytest.mark.parametrize("piped", [False, True])
def test_every_lossless_form_gives_the_same_features(name, subtype, piped):
    soundfile.write(name, speech_like(16000) / 32768, 16000, subtype)
    location = f"cat {shlex.quote(name)} |" if piped else name
    np.testing.assert_array_equal(compute_one(location), compute_one("long.wav"))


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_reads_a_wav_written_before_its_length_was_known(size):
    content = bytearray(Path("long.wav").read_bytes())
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    Path("streamed.wav").write_bytes(content)
    np.testing.assert_array_equal(compute_one("cat streamed.wav |"), compute_one("long.wav"))


@pytest.mark.parametrize(("option", "channel"), [(-1, 0), (0, 0), (1, 1)])
def test_chooses_a_channel(option, channel, capfd):
    soundfile.write("mono.wav", speech_like(16000, channels=2)[:, channel], 16000)
    np.testing.assert_array_equal(compute_one("stereo.wav", f"--channel={option}"), compute_one("mono.wav"))
    assert ("has 2 channels" in capfd.readouterr().err) == (option == -1)


def test_segments_cut_at_the_right_samples():
    Path("segments").write_text("a long 0.5 -1\n")
    soundfile.write("half.wav", speech_like(16000)[8000:], 16000)
    expected = compute_one("half.wav", "--dither=0")
    np.testing.assert_array_equal(compute("--dither=0", "--segments=segments")["a"], expected)


def test_segments_with_a_bom_crlf_and_blank_lines():
    Path("clean").write_text("a long 0 0.5\nb long 0.5 -1\n")
    Path("untidy").write_bytes(b"\xef\xbb\xbfa long 0 0.5\r\n\r\nb\tlong 0.5 -1\r\n")
    np.testing.assert_equal(compute("--segments=untidy"), compute("--segments=clean"))


def test_permissive_tables_skip_unreadable_audio():
    Path("odd.wav").write_text("not audio")
    Path("segments").write_text("a odd 0 0.2\nb long 0 0.2\n")
    assert list(compute(table="scp,p:wav.scp")) == ["long", "one_frame", "no_frame"]
    assert list(compute("--segments=segments", table="scp,p:wav.scp")) == ["b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sample-frequency=8000", "utterance 'long': the audio is sampled at 16000 Hz"),
        ("--channel=1", "there is no channel 1"),
        ("--num-ceps=13", "--num-ceps does not apply to --feature-type=fbank"),
        ("--feature-type=mfcc --use-power=true", "--use-power does not apply"),
        ("--feature-type=mfcc --num-ceps=24", "--num-ceps=24 is more than"),
        ("--num-mel-bins=300", "too large"),
        ("--num-mel-bins=2000000000", "too many"),
        ("--high-freq=9000", "high-freq 9000"),
        ("--frame-shift=0.01", "400 and 0 samples"),
        ("--frame-length=1e6", "from 2 to"),
        ("--frame-length=25.07 --round-to-power-of-two=false", "even number"),
        ("--min-duration=5", "no utterance"),
        ("--vtln-warp=1.1 --vtln-low=10", "vtln-low 10"),
        ("--vtln-map=ark:warps", "not supported"),
        ("--allow-downsample", "resample"),
    ],
)
def test_bad_options(error_of, options, message):
    assert message in error_of(*options.split())


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("missing.wav", "No such file"),
        ("wav.scp", "cannot decode"),
        ("head -c 1000 long.wav |", "truncated"),
        ("head -c 30 long.wav |", "truncated"),
        ("cat long.wav; exit 3 |", "3"),
        ("head -c 9000 long.flac |", "cannot decode"),
        ("nan.wav", "NaN"),
    ],
)
def test_unreadable_audio(error_of, location, message):
    soundfile.write("long.flac", speech_like(16000), 16000)
    soundfile.write("nan.wav", np.full(1000, np.nan), 16000, "FLOAT")
    Path("wav.scp").write_text(f"good long.wav\nbad {location}\n")
    assert message in error_of().partition("wav.scp: key 'bad': ")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b long 0", "expected UTTERANCE"),
        ("b long 0 one", "expected UTTERANCE"),
        ("b long 0 1 0 0", "expected UTTERANCE"),
        ("b long 0.5 0.2", "do not make a segment"),
        ("b long nan 1", "do not make a segment"),
        ("b long 0 1 -1", "negative"),
        ("b long 0 1 1", "no channel 1"),
        ("b long 0 1.6", "beyond the end"),
        ("b other 0 1", "'other'"),
    ],
)
def test_bad_segments(error_of, line, message):
    Path("segments").write_text(f"a long 0 1\n{line}\n")
    assert message in error_of("--segments=segments").partition("segments: line 2: ")[2]


@pytest.mark.parametrize("library", ["soundfile", "kaldi_native_fbank"])
def test_names_the_missing_extra(error_of, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    for module in ("nnet.data.audio", "nnet.data.features"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert "'feats' extra" in error_of()
