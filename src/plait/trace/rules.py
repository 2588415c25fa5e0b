"""The modules that register rules when they are imported."""

from plait.trace import (  # noqa: F401
    elementwise,
    functions,
    joins,
    products,
    reductions,
    views,
)
