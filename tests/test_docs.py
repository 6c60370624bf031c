"""Every Python block in the manual runs, and every link in it leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


def test_links_and_named_files_exist():
    for page in PAGES:
        text = page.read_text()
        targets = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)\s]*\)", text)]
        targets += [ROOT / name for name in re.findall(r"\b(?:experiments|tests)/[\w/]+\.py", text)]
        assert [target for target in targets if not target.exists()] == [], page.name
