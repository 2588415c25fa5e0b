"""The modules that register rules when they are imported."""

from plait.trace import (  # noqa: F401
    cumulative,
    elementwise,
    functions,
    indexing,
    joins,
    products,
    reductions,
    scatters,
    searching,
    views,
)
