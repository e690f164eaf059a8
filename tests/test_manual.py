"""The README and the pages under docs/ have examples that run and links that lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

import firesteel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
        marks = [pytest.mark.slow] if page.stem == "recipes" else []
        for at, code in enumerate(blocks):
            yield pytest.param(code, id=f"{page.stem}-{at}", marks=marks)


@pytest.mark.parametrize("code", list(examples()))
def test_an_example_runs(code, monkeypatch, tmp_path):
    """One that starts with an import is a whole program. Any other may take a model as given."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("firesteel.user_code.extensions._additions", {})
    given = {"torch": torch, "firesteel": firesteel, "model": torch.nn.Linear(4, 4)}
    exec(code, {"__name__": "__main__", **({} if code.startswith(("import", "from")) else given)})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_within_the_project_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
