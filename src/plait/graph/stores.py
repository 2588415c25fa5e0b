"""What a graph's caller does with the outputs that are the new contents of its inputs."""

from __future__ import annotations

from dataclasses import dataclass

from plait.base.sizes import Shape, Size


@dataclass(frozen=True, slots=True)
class Store:
    """The output with this number goes into a window of an input, as if after all else was computed.

    The offset and the strides count elements. Windows that overlap get the same values there.
    """

    output: int
    input: int
    offset: Size
    strides: Shape
    scattered: bool = False
    """Then the output is a `Scatter`, which starts from the window. Such stores keep their order."""
