"""`x[i]` for a traced scalar `i`, which in NumPy is a view: each sees what is written through the other."""

from __future__ import annotations

from collections.abc import Callable

from plait.base.sizes import Shape
from plait.graph.ir import Node
from plait.trace.contents import Contents
from plait.trace.keys import Selection
from plait.trace.memory import Memory, Step


class Row(Memory):
    """It is gathered anew whenever the array has changed, and a write is scattered back at once."""

    def __init__(
        self,
        selection: Selection,
        strides: Shape,
        gather: Callable[[Selection], Node],
        scatter: Callable[[Selection, Node], None],
    ) -> None:
        self.selection, self._gather, self._scatter = selection, gather, scatter
        self._first = self._seen = self._changes()
        super().__init__(selection.view.tracer, gather(selection), strides)

    def _changes(self) -> int:
        view = self.selection.view
        assert view.node and view.memory is not None  # asking for the node counts as a read of the array
        return view.memory.version

    @property
    def version(self) -> int:
        return self._changes() - self._first

    @version.setter
    def version(self, _: int) -> None:
        """It is the array's."""

    def _refresh(self) -> None:
        if self._seen != self._changes():
            self.contents, self._seen = Contents(self.tracer, self._gather(self.selection)), self._changes()
            self.latest = None

    def read(self, step: Step | None) -> Node:
        self._refresh()
        return super().read(step)

    def write(self, step: Step | None, value: Node) -> None:
        self._refresh()
        super().write(step, value)
        self._scatter(self.selection, super().read(None))
        self._seen = self._changes()

    def is_at(self, other: Selection) -> bool:
        own = self.selection
        same = [{axis: id(index) for axis, index in each.indices.items()} for each in (own, other)]
        return own.view.place == other.view.place and same[0] == same[1]
