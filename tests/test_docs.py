"""Every Python block in the manual runs as it stands, and the manual agrees with the package."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import autoreg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), namespace)
    if page.name == "README.md":
        assert (autoreg.load("run").predict(namespace["x"] / 16) == namespace["y"]).mean() > 0.9


def test_the_docstring_examples_run():
    files = [path for path in (ROOT / "autoreg").rglob("*.py") if ">>>" in path.read_text()]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in files]
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"autoreg": autoreg}) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!http)([^)#]+)", page.read_text()) for page in PAGES}
    assert [(page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links[PAGES[0]])


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in autoreg.__all__ if f"`{name}" not in reference or getattr(autoreg, name) is None] == []
