"""Dependencies point one way, between modules and between packages."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

import hf_ahsd

PACKAGE = Path(hf_ahsd.__file__).parent
# Each may import only those before it.
ORDER = "support kernels quantize executor engine drafts frontend io evaluation server cli".split()


def imported_by(source, package=("hf_ahsd",)):
    """Every name in hf_ahsd that it imports, or holds in a string as `importlib` takes one."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            start = [*above, *filter(None, [node.module])]
            names += [".".join([*start, alias.name]) for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            names.append(str(node.value).rstrip("."))
    return {tuple(name.split(".")[1:]) for name in names if name.startswith("hf_ahsd.")}


def import_graph(depth):
    """The package's own `__init__` stands above all, and names from it count as imports of it."""
    graph = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for name in imported_by(path.read_text(), ("hf_ahsd", *parts[:-1])):
            if name[0] in hf_ahsd.__all__ and name != ("STRATEGY",):
                name = ("__init__",)
            graph[parts[:depth]] |= {name[:depth]} - {parts[:depth]}
    return graph


def test_every_kind_of_import_is_seen():
    source = """
import hf_ahsd.a
from hf_ahsd import b
from ..c import d
def later():
    importlib.import_module("hf_ahsd.e")
    importlib.import_module(f"hf_ahsd.f.{name}")
"""
    assert {name[0] for name in imported_by(source, ("hf_ahsd", "x"))} == set("abcef")


def test_the_packages_keep_their_order():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(ORDER)
    graph = import_graph(1)
    for rank, name in enumerate(ORDER):
        assert not graph[(name,)] & {(above,) for above in ORDER[rank + 1 :]}, name


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_there_is_no_import_cycle(depth):
    assert len(list(graphlib.TopologicalSorter(import_graph(depth)).static_order())) > 10
