"""Tiny stand-ins for the files that the examples in the docs name.

Every page starts from `common_files`. One that means something else by a name has a function in `OWN_FILES`, which is
given the texts of the page's blocks that have no language. All of these write to the working directory.
"""

import gzip
import shutil
import wave
from pathlib import Path

import numpy as np

import nnet
from nnet.data.examples import CHAIN_EXAMPLE, EXAMPLE
from nnet.io.codecs import MATRIX
from nnet.io.tables import TableWriter
from tests.chain_data import chain_example, random_fsts
from tests.conftest import ROOT
from tests.random_data import succeed, write_table

FIXTURES = ROOT / "tests" / "fixtures"
DIM, PDFS, FRAMES, KEYS = 5, 38, 24, ("first", "second")  # the tree has that many pdfs
XCONFIG = f"""
input name=input dim={DIM}
relu-batchnorm-dropout-layer name=tdnn1 input=Append(-1,0,1) dropout-proportion=0 dim=8
tdnnf-layer name=tdnnf2 dim=8 bottleneck-dim=4 time-stride=1
relu-layer name=tdnn6 dim=8
relu-layer name=prefinal dim=8
output-layer name=output-xent dim={PDFS}
output-layer name=output input=prefinal dim={PDFS}
"""


def write(name, *lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def symbols(name, words):
    write(name, *(f"{word} {number}" for number, word in enumerate(["<eps>", "<s>", "</s>", *words.split()])))


def common_files():
    random = np.random.default_rng(0)
    features, labels = random.standard_normal((2, FRAMES, DIM), np.float32), np.arange(FRAMES) % 3
    with TableWriter("ark,scp:feats.ark,feats.scp", MATRIX) as writer:
        for key, own in zip(KEYS, features, strict=True):
            writer.write(key, own)
    write("labels.post", *(key + "".join(f" [ {label} 1 ]" for label in labels) for key in KEYS))
    Path("ali.gz").write_bytes(gzip.compress("".join(f"{key}{' 1' * FRAMES}\n" for key in KEYS).encode()))
    write("pdfs.ark", *(f"{key} {' '.join(map(str, labels))}" for key in KEYS))
    shutil.copy("feats.ark", "valid.ark")
    write("counts.vec", f"[ {'1 ' * PDFS}]")
    with wave.open("first.wav", "wb") as audio:
        audio.setparams((1, 2, 8000, 0, "NONE", ""))
        audio.writeframes(random.integers(-999, 999, 800, np.int16).tobytes())
    write("wav.scp", "first first.wav")
    for source, name in [("systems/tree", "tree"), ("systems/topo", "topo"), ("systems/GMM.mdl", "gmm.mdl")]:
        shutil.copy(FIXTURES / source, name)

    write("net.xconfig", XCONFIG)
    write("head.xconfig", "output-layer name=output input=tdnn6.relu dim=7")
    succeed("xconfig", "net.xconfig", "network.config")
    model = nnet.Model.from_xconfig(XCONFIG, use_gpu="no")
    model.train([(features, np.stack([labels, labels]))] * 2)
    for name in ("0", "1.1", "1.2", "final"):
        model.save(f"{name}.raw")
    nnet.Model.from_xconfig(f"input name=input dim={DIM}\noutput name=output").save("init.raw")
    for name in ("0", "1", "final"):
        succeed("am-init", "tree", "topo", "final.raw", f"{name}.mdl")
    for name in ("train", "valid", "subset"):
        write_table(f"{name}.egs", [model.example(own, labels) for own in features], EXAMPLE)

    shutil.copy(FIXTURES / "chain" / "den.fst", "den.fst")
    Path("egs").mkdir()
    lattices = random_fsts(random, "constrained", 8, 6)
    examples = [chain_example(random, {"output": [lattice]}, 6, PDFS, DIM, False, context=5) for lattice in lattices]
    for name in ("cegs.1.ark", "egs/cegs.1.ark", "valid.cegs", "new.cegs"):
        write_table(name, examples, CHAIN_EXAMPLE)


def _with_104_pdfs(_):
    write("net.xconfig", XCONFIG.replace(f"dim={PDFS}", "dim=104"))
    succeed("xconfig", "net.xconfig", "network.config")
    succeed("init", "network.config", "0.raw")
    succeed("init", "network.config", "final.raw")


def _pictures(folder, crop_size, *lists):
    from PIL import Image

    Path(folder).mkdir(exist_ok=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(2, 36, 36, 3), dtype=np.uint8)):
        for place in {".", folder}:
            Image.fromarray(pixels).save(f"{place}/{number}.png")
    for name in lists:
        write(name, "0.png 0", "1.png 9")
    nnet.Model.from_xconfig(f"input name=input dim={3 * crop_size}\noutput-layer name=output dim=10").save("0.raw")


def _xvector(_):
    layers = f"""input name=input dim={DIM}
        relu-layer name=tdnn1 dim=8
        stats-layer name=stats config=mean+stddev(0:1:1:10000)
        relu-layer name=tdnn6 dim=8
        output-layer name=output dim=3"""
    nnet.Model.from_xconfig(layers).save("final.raw")


def _attention(blocks):
    write("network.config", blocks[0])
    symbols("letters.txt", "c a t")
    symbols("phones.txt", " ".join(["K", "AE", "T", *(f"P{number}" for number in range(36))]))
    write("train.letters", "cat c a t")
    write("train.phones", "cat K AE T")


def _sequential(blocks):
    """One network has both the page's chain and its table."""
    words = "let there be light <unk>"
    symbols("words.txt", words)
    write("train.txt", "let there be light", "there be dragons")
    table = next(block for block in blocks if "EmbeddingComponent" in block)
    config = f"""{blocks[0]}{table}
        component name=hidden type=AffineComponent input-dim=288 output-dim=8
        component name=softmax type=LogSoftmaxComponent dim=8
        input-node name=input dim=3
        component-node name=words component=words input=input
        component-node name=hidden component=hidden input=words
        component-node name=top component=top input=hidden
        output-node name=output-top input=top
        component-node name=softmax component=softmax input=hidden
        output-node name=output input=softmax"""
    nnet.Model.from_config(config).save("0.raw")


OWN_FILES = {
    "README.md": _with_104_pdfs,
    "tables.md": _with_104_pdfs,
    "attention.md": _attention,
    "components.md": lambda blocks: nnet.Model.from_config(blocks[0]),
    "fit.md": lambda _: _pictures(".", 28, "train.txt", "test.txt"),
    "images.md": lambda _: _pictures("photos", 32, "train.list", "valid.list", "test.list"),
    "programs.md": _xvector,
    "sequential.md": _sequential,
    "xconfig.md": lambda blocks: write("net.xconfig", blocks[0]),
}
