"""Whatever a function reads through the newer parts of Python is guarded, in `fuse` and in kernels."""

import sys
import types

import pytest
from fusing import X, assert_same, strict

import plait
import plait.lang as pl

# The first version of Python 3 that has it, and a module whose `scale()` reads the array `w`.
SOURCES = {
    "partial method": (
        11,
        "class C: f = functools.partialmethod(lambda self, k: w * k, 2)\nscale = lambda: C().f()",
    ),
    "annotated tuple": (
        11,
        "class P(typing.NamedTuple):\n k: int\n def f(self): return w * self.k\nscale = lambda: P(2).f()",
    ),
    "type parameters": (
        12,
        "class B[T]:\n def f[U](self, k: U) -> T: return w * k\nscale = lambda: B[int]().f(2)",
    ),
    "placeholder": (14, "f = functools.partial(np.divide, functools.Placeholder, w)\nscale = lambda: f(2)"),
    "lazy import": (15, "lazy import imported_late\nscale = lambda: imported_late.w * 2"),
    "lazy name": (15, "lazy from imported_late import w as v\nscale = lambda: v * 2"),
    "missing lazy import": (
        15,
        "lazy import not_installed\nscale = lambda: w * 2 if len(w) else not_installed",
    ),
}


def fused(scale):
    return strict(lambda x: x * scale())


def kernel(scale):
    @plait.kernel("(2,3)->(2,3)")
    def run(x, y):
        pl.store(y, (0, 0), pl.load(x, (0, 0), (2, 3)) * scale())

    return run


@pytest.mark.parametrize("compiled", [fused, kernel])
@pytest.mark.parametrize(
    "name", [name for name, (since, _) in SOURCES.items() if sys.version_info >= (3, since)]
)
def test_nothing_goes_stale(name, compiled, tmp_path, monkeypatch):
    module = types.ModuleType("imported_early")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    (tmp_path / "imported_late.py").write_text("from imported_early import w")
    monkeypatch.syspath_prepend(tmp_path)
    exec("import copy, functools, types, typing\nimport numpy as np\nw = np.ones(3)", vars(module))
    exec(SOURCES[name][1], vars(module))
    function = compiled(module.scale)
    try:
        for value in (2, 4):
            module.w.fill(value)
            assert_same(function(X), X * module.scale())
    finally:
        sys.modules.pop("imported_late", None)
