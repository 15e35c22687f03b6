"""Whole tables in one call, for tests."""

from pathlib import Path

from nnet.io.tables import TableWriter

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "tables"


def write_table(wspecifier, codec, entries):
    with TableWriter(wspecifier, codec) as writer:
        for key, value in entries:
            writer.write(key, value)


def damaged_copies(data, generator, count):
    """Copies of `data` that are cut short, or have a few bytes changed, removed or repeated."""
    for _ in range(count):
        start = int(generator.integers(len(data)))
        stop = start + int(generator.integers(1, 5))
        noise = bytes(generator.choice([0, 4, 10, 32, 45, 49, 91, 93, 127, 128, 255], stop - start).tolist())
        choices = [b"", noise + data[stop:], data[stop:], data[start:stop] + data[start:]]
        yield data[:start] + choices[generator.integers(len(choices))]
