"""Help, usage errors and `import cige_fast` load neither PyTorch nor NumPy."""

import argparse
import pkgutil
import subprocess
import sys

import pytest

import cige_fast
from cige_fast.cli.parsers import build_parser

SCRIPT = """
import sys
from cige_fast.cli import main

for line in sys.argv[1:]:
    for option, status in ("--help", 0), ("--no-such-option", 2):
        try:
            main([*line.split(), option])
        except SystemExit as exit:
            assert exit.code == status, line
loaded = {"torch", "numpy", "PIL"} & set(sys.modules)
assert not loaded, loaded
"""


def parsers_under(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from parsers_under(child)


def test_help_and_usage_errors_import_nothing_heavy():
    lines = [parser.prog.removeprefix("cige") for parser in parsers_under(build_parser())]
    assert " rl finetune" in lines
    done = subprocess.run([sys.executable, "-c", SCRIPT, *lines], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]


def test_every_argument_has_a_help_text():
    lacking = [
        f"{parser.prog}: {action.dest}"
        for parser in parsers_under(build_parser())
        for action in parser._actions
        if not action.help and not isinstance(action, argparse._SubParsersAction)
    ]
    assert not lacking


def test_every_command_names_a_function():
    works = {parser.get_default("work") for parser in parsers_under(build_parser())} - {None}
    assert len(works) > 20
    assert all(callable(pkgutil.resolve_name(work)) for work in works)


@pytest.mark.parametrize("name", ["cige_fast", "cige_fast.rl", "cige_fast.physical"])
def test_lazy_packages_have_their_names(name):
    package = pkgutil.resolve_name(name)
    assert set(package.__all__) <= set(dir(package))
    assert all(getattr(package, export) for export in package.__all__)
    assert not hasattr(package, "no_such_name")


def test_a_subpackage_is_an_attribute():
    assert cige_fast.__getattr__("tokenizers").from_vqgan
