"""Runs the notebooks, with a small pair in place of the reference pair."""

from pathlib import Path

import pytest

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((Path(__file__).parent.parent / "examples").glob("*.ipynb"))


def rich_outputs(notebook):
    """For each code cell, the kinds of output that it shows, apart from warnings and progress."""
    return [
        {kind for each in cell.outputs for kind in each.get("data", ()) if "widget" not in kind}
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_runs_and_shows_what_its_saved_outputs_show(path, saved_pair, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    saved = rich_outputs(notebook)
    for cell in notebook.cells:
        for size, folder in (
            ("1.7B", saved_pair[1]),
            ("360M", saved_pair[1]),
            ("135M", saved_pair[3]),
        ):
            cell.source = cell.source.replace(
                f'"HuggingFaceTB/SmolLM2-{size}-Instruct"', repr(folder)
            )
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert any(saved)
    assert all(old <= new for old, new in zip(saved, rich_outputs(notebook), strict=True))
