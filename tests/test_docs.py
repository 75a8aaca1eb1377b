"""Runs the manual's Python examples, with a tiny pair in place of the real one."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "pages", [["README.md"], ["docs/tasks.md"], ["docs/api.md", "docs/batching.md"]]
)
def test_the_examples_run(pages, saved_pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in pages)
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    for size, folder in (("1.7B", saved_pair[1]), ("135M", saved_pair[3])):
        code = code.replace(f'"HuggingFaceTB/SmolLM2-{size}-Instruct"', repr(folder))
    names = {}
    exec(code, names)
    assert names["output"] is not None
    assert "generate" not in vars(names["model"])


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
