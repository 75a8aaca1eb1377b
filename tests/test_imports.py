"""Dependencies point one way, between modules and between folders."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import hf_ahsd

PACKAGE = Path(hf_ahsd.__file__).parent


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_there_is_no_import_cycle(depth):
    graph = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        importer = path.relative_to(PACKAGE).with_suffix("").parts[:depth]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hf_ahsd."):
                graph[importer] |= {tuple(node.module.split(".")[1:][:depth])} - {importer}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20
