"""The page of operations lists what the compiler has."""

import runpy
from pathlib import Path

import numpy as np

from plait.trace.dispatch import RULES

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "tools/list_operations.py"))


def test_the_page_is_what_the_script_writes():
    assert SCRIPT["source"]() == SCRIPT["PAGE"].read_text(), "run python tools/list_operations.py"


def test_a_new_rule_makes_the_page_stale(monkeypatch):
    assert "`savez`" not in SCRIPT["source"]()
    monkeypatch.setitem(RULES, np.savez, RULES[np.where])
    assert "`savez`" in SCRIPT["source"]()
