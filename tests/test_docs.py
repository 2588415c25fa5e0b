"""The examples of the README and the manual run as written, and their links lead somewhere."""

import pathlib
import re
import runpy
import warnings
from xml.etree import ElementTree

import pytest

import plait

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("name", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(name):
    code = "\n".join(EXAMPLES[name])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(code, {"__name__": "manual"})
    assert [warning.category for warning in caught] == [plait.FallbackWarning] * code.count("# warns")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)", re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_chart_shows_the_tables():
    script = runpy.run_path(str(ROOT / "tools/draw_race.py"))
    assert script["source"]() == script["CHART"].read_text(), "run python tools/draw_race.py"
    shown = {text.text for text in ElementTree.parse(script["CHART"]).findall(".//{*}text")}
    assert {w.name for w in runpy.run_path(str(ROOT / "benchmarks/workloads.py"))["WORKLOADS"]} <= shown
