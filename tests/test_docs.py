"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from cige_fast.cli import main
from cige_fast.cli.parsers import build_parser

ROOT = Path(__file__).parent.parent
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", *DOCS]
PROSE = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "cige_fast/bundled/MODEL_CARD.md"]
GUIDES = [page for page in DOCS if page.parent.name == "guides"]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
SETUP = "git", "make", "pip", "source"  # what the tests' own environment stands in for
# A guide's training is cut to this, so that it takes seconds.
SHORTER = {r"--steps \d+": "--steps 1 --batch-size 2", r"(enlarger\.safetensors) \d+": r"\1 3"}


def name_of(page):
    return str(page.relative_to(ROOT))


def commands(script):
    lines = script.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run(words, monkeypatch):
    """Runs a line of the shell in this process, which saves starting PyTorch for each."""
    program, *arguments = words
    if program == "cd":
        os.chdir(*arguments)
    elif program == "cige":
        assert main(arguments) == 0, words
    elif program == "python":
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        assert program in SETUP, words


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The guides share one folder, as they do for a user."""
    root = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", root / "examples")
    return root


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_runs_from_top_to_bottom(page, clone, monkeypatch, small_model):
    monkeypatch.chdir(clone)
    text = page.read_text().replace("facebook/dinov2-small", small_model("dinov2"))
    for pattern, shorter in SHORTER.items():
        text = re.sub(pattern, shorter, text)
    names = {}
    for language, code in FENCE.findall(text):
        if language == "python":
            exec(code, names)
            continue
        assert language == "sh"
        for words in commands(code):
            run(words, monkeypatch)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in GUIDES], ids=name_of)
def test_the_python_of_other_pages_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = FENCE.findall(page.read_text())
    exec("\n".join(code for language, code in blocks if language == "python"), {})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_extras_and_targets_exist(page):
    """Outside the guides, commands name the reader's own files, so they are only parsed."""
    text = page.read_text()
    scripts = [code for language, code in FENCE.findall(text) if language == "sh"]
    for words in (words for script in scripts for words in commands(script)):
        if words[0] == "cige":
            build_parser().parse_args(words[1:])
        elif words[0] == "torchrun":
            build_parser().parse_args(words[words.index("cige_fast") + 1 :])
        else:
            assert words[0] in (*SETUP, "cd", "python"), words
    for module in re.findall(r"python -m ([\w.]+)", text):
        assert importlib.util.find_spec(module), module
    for target in re.findall(r"(?m)(?:^|`)make ([\w-]+)", text):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"(?:'\.|cige_fast)\[([\w,]+)\]", text):
        assert set(extras.split(",")) <= project["optional-dependencies"].keys(), extras


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the project."""
    targets = map(urlsplit, re.findall(r"\]\(([^)]+)\)", FENCE.sub("", page.read_text())))
    return [
        ((page.parent / link.path).resolve() if link.path else page, link.fragment)
        for link in targets
        if not link.scheme
    ]


@pytest.mark.parametrize("page", PROSE, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page_and_every_picture_is_shown():
    assert set(DOCS) <= {file for file, _ in links(ROOT / "README.md")}
    linked = {file for page in PAGES for file, _ in links(page)}
    assert set(ROOT.glob("docs/**/*.png")) <= linked


def test_the_source_names_only_pages_that_exist():
    for pattern in "cige_fast/**/*.py", "bench/*.py", "kernels/*.py", "csrc/**/*.h":
        for file in ROOT.glob(pattern):
            for page in re.findall(r"docs/[\w/-]+\.(?:md|png)", file.read_text()):
                assert (ROOT / page).exists(), f"{file} names {page}"
