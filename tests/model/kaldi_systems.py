"""Trees, topologies and older kinds of model, made by Kaldi. `kaldi` is the fixture, or anything that acts like it."""

import numpy as np

from tests.model.kaldi_models import FIXTURES as MODELS

FIXTURES = MODELS.parent / "systems"
PHONES = [1, 2, 3, 4, 5, 7]


def _entry(phones, classes):
    states = [
        f"<State> {number} {own} <Transition> {number} 0.7 <Transition> {number + 1} 0.3 </State>"
        for number, own in enumerate(classes)
    ]
    states.append(f"<State> {len(classes)} </State>")
    return f"<TopologyEntry> <ForPhones> {phones} </ForPhones> {' '.join(states)} </TopologyEntry>"


_THREE = [f"<PdfClass> {number}" for number in range(3)]
TOPOLOGIES = {
    "hmm": f"<Topology> {_entry('7 2 3 4 5', _THREE)} {_entry('1', _THREE[:2] * 2)} </Topology>\n",
    "chain": f"<Topology> {_entry('1 2 3 4 5 7', ['<ForwardPdfClass> 0 <SelfLoopPdfClass> 1'])} </Topology>\n",
}


def make_tree(kaldi, folder, topology, width, center, leaves=40):
    """Writes `topo`, `gmm.mdl`, and a `tree` that is trained on random phone sequences."""
    random = np.random.default_rng(width)
    topo, gmm, stats = folder / "topo", folder / "gmm.mdl", folder / "stats"
    topo.write_text(TOPOLOGIES[topology])
    kaldi("gmm-init-mono", topo, 2, gmm, folder / "tree")
    states = {phone: 1 if topology == "chain" else 4 if phone == 1 else 3 for phone in PHONES}
    first_ids = dict(zip(PHONES, 1 + 2 * np.cumsum([0, *states.values()]), strict=False))
    alignments = features = ""
    for key in range(40):
        ids = [
            first_ids[phone] + 2 * state + step
            for phone in random.choice(PHONES, 8)
            for state in range(states[phone])
            for step in (0, 0, 1)
        ]
        alignments += f"{key:02} {' '.join(map(str, ids))}\n"
        features += (
            f"{key:02} [\n" + "\n".join(f"{a:.3f} {b:.3f}" for a, b in random.normal(size=(len(ids), 2))) + " ]\n"
        )
    (folder / "ali").write_text(alignments)
    window = [f"--context-width={width}", f"--central-position={center}"]
    kaldi("acc-tree-stats", *window, gmm, "ark:-", f"ark:{folder}/ali", stats, stdin=features)
    kaldi("compile-questions", *window, topo, "-", folder / "questions", stdin="1\n2 3\n3 4 7\n5\n2 5 7\n")
    roots = "not-shared not-split 1\nshared split 2 3\nshared split 4\nnot-shared split 5 7\n"
    options = [f"--max-leaves={leaves}", "--thresh=0", "--cluster-thresh=0.5", "--round-num-leaves=false"]
    kaldi("build-tree", *window, *options, stats, "-", folder / "questions", topo, folder / "tree", stdin=roots)


def make_foreign_models(kaldi, folder, gmm):
    """KIND.* in binary and text form. Four of Kaldi's nnet2 programs have the names of ours."""
    layers = "<AffineTransform> <InputDim> 2 <OutputDim> 4\n<Softmax> <InputDim> 4 <OutputDim> 4\n"
    for suffix, form in (("", "--binary=true"), (".txt", "--binary=false")):
        kaldi("gmm-copy", form, gmm, folder / f"GMM.mdl{suffix}")
        kaldi("nnet-initialize", form, "-", folder / f"nnet1.nnet{suffix}", stdin=layers)
        kaldi("copy-transition-model", form, gmm, folder / f"nnet1.mdl{suffix}")
        raw = folder / f"nnet2.raw{suffix}"
        kaldi("nnet-init", form, "-", raw, stdin="AffineComponent input-dim=2 output-dim=12\nSoftmaxComponent dim=12\n")
        kaldi("nnet-am-init", form, gmm, raw, folder / f"nnet2.mdl{suffix}")
