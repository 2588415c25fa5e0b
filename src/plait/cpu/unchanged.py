"""Finds the stores that may leave their elements as they are, as `x[mask] = value` does where it is false.

A vector of which no lane changes is neither read nor written. So a sparse mask costs only its own reading.
"""

from __future__ import annotations

from plait.loops.expr import Expr, Index, Load, Prim
from plait.loops.ir import Store


def changed_lanes(store: Store) -> Expr | None:
    """A condition without which the store writes what is there, if it has one."""
    at, value, changed = store.index, store.value, None
    if store.buffer.memory != "output" or store.mask is not None or not isinstance(at, Index):
        return None
    while isinstance(value, Prim) and value.name in ("select", "choose"):
        condition, _, value = value.args
        changed = condition if changed is None else changed | condition
    match value:
        case Load(args=(Index() as old,)) if value.buffer is store.buffer and at.lanes > 1:
            return changed if (old.base, old.stride, old.lanes) == (at.base, at.stride, at.lanes) else None
    return None
