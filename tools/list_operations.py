"""Write the tables of docs/operations.md from the op table, the rules and the table of library calls.

    python tools/list_operations.py

Each table lies between a pair of comments in the page, and the rest of the page is left as it is.
"""

from __future__ import annotations

import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from plait.graph.ops import OPS, module_of
from plait.trace.dispatch import RULES
from plait.trace.libraries import SHAPE_STATIC
from plait.trace.namespace import SUBSTITUTES

PAGE = Path(__file__).parents[1] / "docs/operations.md"

# What the modules of rules are about. One that is missing here is listed under its own name.
TOPICS = {
    "elementwise": "elementwise",
    "functions": "elementwise",
    "flags": "elementwise",
    "reductions": "reductions",
    "statistics": "reductions",
    "folds": "reductions",
    "products": "[products](products.md)",
    "views": "views",
    "joins": "joining and rearranging",
    "rearranging": "joining and rearranging",
    "composites": "other functions",
    "borrowed": "other functions",
}
MODULES = ("numpy", "numpy.linalg", "numpy.lib.stride_tricks", "numpy.polynomial.polynomial")


def public_names(value: object) -> list[str]:
    """Every name under which NumPy offers it, less the leading `np.`."""
    return [
        f"{module}.{name}".removeprefix("numpy.")
        for module in MODULES
        for name, member in vars(importlib.import_module(module)).items()
        if member is value
        and not name.startswith("_")
        and (module == "numpy" or name not in vars(np) or vars(np)[name] is not value)
    ]


def names_of(key: object) -> list[str]:
    """How a user spells a key of RULES. The keys that only the tracer uses have no spelling."""
    if isinstance(key, str):
        return [f"x.{key.removeprefix('ndarray.')}"] if key.startswith("ndarray.") else []
    if isinstance(key, tuple):
        return [f"{name}.{key[1]}" for name in public_names(key[0]) if name == key[0].__name__]
    return [] if key is np.ufunc else public_names(key)


def topic_of(implementation: object) -> str:
    while hasattr(implementation, "func"):
        implementation = implementation.func
    module = implementation.__module__.rpartition(".")[2]
    return TOPICS.get(module, module.replace("_", " "))


def table(heading: str, rows: Mapping[str, Iterable[str]]) -> str:
    lines = [f"| {heading} | names |", "|---|---|"]
    for topic, names in rows.items():
        ordered = sorted(set(names), key=lambda name: (name.count("."), name))
        if ordered:
            lines.append(f"| {topic} | {', '.join(f'`{name}`' for name in ordered)} |")
    return "\n".join(lines)


def fused() -> str:
    rows: dict[str, list[str]] = defaultdict(list)
    rows["ufuncs"] = [name for op in OPS.values() if op.ufunc for name in public_names(op.ufunc)]
    rows["ufuncs of `scipy.special`"] = [
        name for name, op in OPS.items() if op.special or module_of(name) != "numpy"
    ]
    rows.update({topic: [] for topic in TOPICS.values()})
    for key, implementation in RULES.items():
        rows["ufuncs" if isinstance(key, np.ufunc) and not key.signature else topic_of(implementation)] += (
            names_of(key)
        )
    made = [value for value in vars(np).values() if id(value) in SUBSTITUTES]
    listed = {name for names in rows.values() for name in names}
    rows["creation"] += [name for value in made for name in public_names(value) if name not in listed]
    return table("kind", rows)


def library_rows() -> dict[str, list[str]]:
    rows: dict[str, list[str]] = defaultdict(list)
    for row in SHAPE_STATIC:
        module = importlib.import_module(row.module)
        rows[f"`{row.module}`"] += [
            name for name in row.names.split() if getattr(module, name, None) not in RULES
        ]
    return rows


def library_calls() -> str:
    return table("module", library_rows())


def source() -> str:
    text = PAGE.read_text()
    for name, make in (("fused", fused), ("library calls", library_calls)):
        between = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        text = re.sub(between, lambda _, make=make: f"{make()}\n", text, count=1, flags=re.DOTALL)
    return text


if __name__ == "__main__":
    PAGE.write_text(source())
