"""Every Python block in the manual runs, and every link in it leads somewhere."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import taylorjax as tj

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


def test_the_shap_recipe_colours_its_points_and_names_its_categories(table):
    (recipe,) = [block for block in blocks(ROOT / "docs/ecosystem.md") if "shap.Explanation" in block]
    X, y = table
    X = X.assign(region=np.where(y > 1, "north", "south"))
    forest = tj.boost(tj.losses.squared_error, X, y, rounds=3)
    exec(recipe, {"X": X, "forest": forest, "values": forest.shap_values(X[:100]), "pd": pd})
    swarm, by_age, by_region = (pyplot.figure(number).axes[0] for number in pyplot.get_fignums())
    coloured = [points.get_array() for points in swarm.collections if points.get_array() is not None]
    assert any(
        np.allclose(np.sort(colours)[20:80], np.sort(X["age"][:100])[20:80])
        for colours in coloured
        if len(colours) == 100
    )
    np.testing.assert_allclose(np.sort(by_age.collections[0].get_offsets()[:, 0]), np.sort(X["age"][:100]))
    assert {label.get_text() for label in by_region.get_xticklabels()} == {"north", "south"}
