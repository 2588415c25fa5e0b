"""The modules that register rules when they are imported."""

from plait.trace import (  # noqa: F401
    borrowed,
    complexes,
    composites,
    creation,
    cumulative,
    elementwise,
    flat,
    folds,
    functions,
    indexing,
    joins,
    masks,
    products,
    rearranging,
    reductions,
    scatters,
    searching,
    statistics,
    views,
    writes,
)
