"""Every example in the README and under docs/ runs: each page's in order, among the files of `documented_files`.

A block that cannot run here begins with the line "# Not run by the tests: REASON". Its names are still checked.
"""

import doctest
import re
import shlex
import shutil
import subprocess
import textwrap
from contextlib import chdir
from typing import NamedTuple

import pytest

import nnet
from nnet.cli.main import PROGRAMS, load, run
from nnet.components import base, fields, scope
from nnet.model.xconfig import layer, options, signals
from tests.conftest import ROOT
from tests.documented_files import OWN_FILES, common_files

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
NOT_RUN = re.compile(r"# Not run by the tests: \S")
# Examples use these of Kaldi's programs, so their pages need Kaldi.
KALDIS = re.compile(r"\b(ali-to-pdf|matrix-sum-rows|vector-sum|nnet-get-feature-transform|nnet3-[a-z-]+)\b")
# A block with one of these would act outside its folder, so it must have the mark.
OUTWARD = re.compile(
    r"(^|[;&|])\s*(pip|make|sudo|sbatch|srun|ssh|curl|wget|git|micromamba|conda) |#SBATCH", re.MULTILINE
)
# An example of a class in the package has the names of the modules that such a class imports from.
SURROUNDINGS = {"architecture.md": (base, fields, scope), "xconfig.md": (layer, options, signals)}


class Block(NamedTuple):
    language: str
    line: int
    text: str


def blocks_of(text):
    return [
        Block(match[2], text.count("\n", 0, match.start()) + 1, textwrap.dedent(match[3]))
        for match in re.finditer(r"^( *)```(\S*)\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL)
    ]


def unknown_names(script):
    """The programs, options, make targets and files of the project that a script names, and that do not exist."""
    script, unknown = re.sub(r"(^|\s)#.*", "", script).replace("\\\n", " "), []
    for match in re.finditer(
        r"(?<![\w/.-])nnet[- ]([a-z][\w-]*)(?=((?:\s+--(?:[^\s'\"]|'[^']*'|\"[^\"]*\")+)*))", script
    ):
        if match[1] in PROGRAMS:
            known = {flag for parameter in load(match[1]).params for flag in parameter.opts}
            given = re.findall(r"(?<!\S)--[\w.-]+", re.sub(r"'[^']*'|\"[^\"]*\"", "", match[2]))
            unknown += [f"{match[0]} {flag}" for flag in given if flag not in known]
        elif not KALDIS.fullmatch(match[0]):
            unknown.append(match[0])
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    unknown += [f"make {name}" for name in re.findall(r"\bmake ([a-z][\w-]*)", script) if name not in targets]
    paths = re.findall(r"(?<![\w/])(?:tools/[\w./-]+|tests/[\w./-]+|egs/[\w-]+/[\w./-]+)", script)
    return unknown + [path for path in paths if not (ROOT / path).exists()]


def plain_commands(script):
    """The arguments of each line, if all are calls of our programs that need no shell."""
    lines = [line for line in script.replace("\\\n", " ").splitlines() if line.strip()]
    bare = [re.sub(r"'[^']*'|\"[^\"$`]*\"", "quoted", line) for line in lines]
    if not all(re.fullmatch(r"nnet-[\w\s.,:=@/+-]+", line) and line.split()[0][5:] in PROGRAMS for line in bare):
        return None
    return [shlex.split(line.removeprefix("nnet-")) for line in lines]


def run_block(page, block, names):
    place = f"{page}:{block.line}"
    assert block.language == "python" or not OUTWARD.search(block.text), f"{place} needs the mark"
    if block.language == "python" and block.text.startswith(">>>"):
        test = doctest.DocTestParser().get_doctest(block.text, names, page, page, block.line)
        failed, attempted = doctest.DocTestRunner().run(test, clear_globs=False)
        assert failed == 0 < attempted, place
        names.update(test.globs)
    elif block.language == "python":
        exec(compile("\n" * block.line + block.text, str(PAGES.get(page, page)), "exec"), names)
    elif commands := plain_commands(block.text):
        for arguments in commands:
            assert run(arguments) == 0, place
    else:
        command = ["bash", "-e", "-u", "-o", "pipefail", "-c", block.text]
        assert subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode == 0, place


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("stand-ins")):
        common_files()
    return folder


@pytest.fixture
def registries():
    """Examples may declare components and layers."""
    import nnet.components.registry
    import nnet.model.xconfig.expansion  # noqa: F401

    before = [(registry, dict(registry)) for registry in (base.COMPONENT_TYPES, layer.LAYER_TYPES)]
    yield
    for registry, content in before:
        for name in registry.keys() - content.keys():
            if not registry[name].__module__.startswith("nnet."):
                del registry[name]


@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if "```" in path.read_text("utf-8")])
@pytest.mark.usefixtures("registries")
def test_the_examples_run(page, stand_ins, tmp_path, monkeypatch, checkout_environment, request):
    blocks = blocks_of(PAGES[page].read_text("utf-8"))
    examples = [block for block in blocks if block.language in ("python", "sh") and not NOT_RUN.match(block.text)]
    environment = checkout_environment()
    if any(KALDIS.search(block.text) for block in examples):
        environment["PATH"] += f":{request.getfixturevalue('kaldi_bin')}"
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, environment[name])
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "page"))
    if page in OWN_FILES:
        OWN_FILES[page]([block.text for block in blocks if not block.language])
    names = {name: value for module in SURROUNDINGS.get(page, ()) for name, value in vars(module).items()}
    names["__name__"] = "example"
    for block in examples:
        run_block(page, block, names)


@pytest.mark.parametrize("page", PAGES)
def test_no_example_is_overlooked_and_all_its_names_exist(page):
    text = PAGES[page].read_text("utf-8")
    blocks = blocks_of(text)
    assert 2 * len(blocks) == len(re.findall(r"^ *```", text, re.MULTILINE))
    for language, line, script in blocks:
        assert language in ("", "python", "sh", "json", "text"), f"{page}:{line}"
        if language == "python" and not script.startswith(">>>"):
            compile(script, page, "exec")
        elif language in ("", "text"):
            assert not re.search(r"^(nnet[- ]|import |from \S+ import )", script, re.MULTILINE), f"{page}:{line}"
        if language == "sh" or script.startswith("$ "):
            assert not unknown_names(script.partition("\n")[0] if language != "sh" else script), f"{page}:{line}"


def test_wrong_examples_are_noticed(tmp_path, monkeypatch):
    script = (
        "nnet-cpy a\nnnet-copy --edits='a --b' \\\n --binry=false 'nnet-init --rand=1 c - |'\nmake tset; tools/nope"
    )
    assert unknown_names(script) == ["nnet-cpy", "nnet-copy --binry", "nnet-init --rand", "make tset", "tools/nope"]
    monkeypatch.chdir(tmp_path)
    for language, text in [
        ("sh", "nnet-info none"),
        ("sh", "false | cat\ntrue"),
        ("sh", "make --version"),
        ("python", ">>> 1\n2\n"),
    ]:
        with pytest.raises(AssertionError, match=r"page\.md:7"):
            run_block("page.md", Block(language, 7, text), {})


def test_every_public_name_exists_and_is_described():
    text = "".join(PAGES[page].read_text("utf-8") for page in ("python.md", "tensors.md"))
    for name in nnet.__all__:
        assert getattr(nnet, name).__name__ == name
        assert name in dir(nnet) and name in text
    for kind in (nnet.Model, nnet.Stream):
        assert [name for name in vars(kind) if not name.startswith("_") and name not in text] == []
    assert not hasattr(nnet, "np")
