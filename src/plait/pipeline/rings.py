"""Which of an iteration's buffers need a ring of versions, and how many."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count, product

from plait.base.sizes import Size, Symbol
from plait.loops.expr import Buffer
from plait.pipeline.units import Unit
from plait.pipeline.waits import Need, Ticks


@dataclass(frozen=True, eq=False, slots=True)
class Ring(Buffer):
    """`versions` of `tile`, end to end. Iteration `var` of the pipelined loop has one of them."""

    tile: Buffer = field(kw_only=True)
    versions: int = field(kw_only=True)
    var: Symbol = field(kw_only=True)
    writers: int = field(kw_only=True)  # how many statements of the loop's body write it

    @staticmethod
    def of(tile: Buffer, versions: int, var: Symbol, writers: int) -> Ring:
        size = tile.size or 0
        shape, strides = tile.layout or ((size,), (1,))
        layout = (versions, *shape), (size, *strides)
        return Ring(
            tile.name, tile.dtype, tile.memory, size * versions, tile.padded,
            layout=layout, tile=tile, versions=versions, var=var, writers=writers,
        )  # fmt: skip

    @property
    def version(self) -> Size:
        return self.var.size % self.versions

    @property
    def offset(self) -> Size:
        return self.version * (self.tile.size or 0)


def count_versions(users: Mapping[Unit, bool], ticks: Ticks) -> tuple[int, list[Need]]:
    """How many versions a buffer gets, and what their reuse needs. `users` say whether they write it.

    They are the fewest that take no wait of their own. If nothing else waits for its users, as with an
    asynchronous store, they are the fewest whose wait stalls nothing.
    """
    pairs = [(a, b) for a, b in product(users, repeat=2) if users[a] or users[b]]

    def needs(versions: int) -> list[Need]:
        return [Need(b, ticks.group_of[a], versions) for a, b in pairs if a in ticks.group_of]

    least = next(n for n in count(1) if all(ticks.placement.precedes(a, b, n) for a, b in pairs))
    choices = range(least, least + ticks.last_stage + 2)
    if (found := bisect_left(choices, True, key=lambda n: ticks.covers(needs(n)))) < len(choices):
        versions = choices[found]
    else:
        versions = next(n for n in count(least) if not any(map(ticks.stalls, needs(n))))
    return versions, needs(versions)
