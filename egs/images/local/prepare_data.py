"""Write Fashion-MNIST as PNG files, with a list of `path label` lines for each part.

usage: prepare_data.py CORPUS DIR
"""

import gzip
import struct
import sys
import zlib
from pathlib import Path

import numpy as np

PARTS = {"train": "train", "test": "t10k"}
CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")


def read_idx(path):
    """The format has a zero, the type, the number of axes and their sizes, and then bytes."""
    try:
        content = gzip.decompress(path.read_bytes())
        shape = struct.unpack_from(f">{content[3]}i", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except FileNotFoundError:
        sys.exit(f"{path} is missing: install Debian's package dataset-fashion-mnist, or give --corpus")
    except (OSError, EOFError, IndexError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"cannot read {path}: {error}")


def read_part(corpus, part):
    """Images [count, 28, 28] and their labels."""
    return [read_idx(corpus / f"{PARTS[part]}-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")]


def write_part(folder, part, images, labels):
    """Returns the lines of its list, whose paths start in `folder`/images."""
    try:
        from PIL import Image
    except ImportError:
        sys.exit("Pillow is missing: install the 'images' extra, with `pip install '.[images]'` in the checkout")
    for name in CLASSES:
        (folder / "images" / part / name).mkdir(parents=True, exist_ok=True)
    lines = []
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = f"{part}/{CLASSES[label]}/{number}.png"
        Image.fromarray(image).save(folder / "images" / path, compress_level=1)
        lines.append(f"{path} {label}\n")
    return lines


def main(corpus, folder):
    parts = {part: read_part(corpus, part) for part in PARTS}
    lists = {part: write_part(folder, part, *arrays) for part, arrays in parts.items()}
    kept = len(lists["train"]) * 11 // 12
    lists["train"], lists["valid"] = lists["train"][:kept], lists["train"][kept:]
    for part, lines in lists.items():
        (folder / f"{part}.list").write_text("".join(lines))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
