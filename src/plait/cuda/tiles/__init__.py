"""Spreads the tiles of a program over the threads of a block."""

from plait.cuda.tiles.program import distribute

__all__ = ["distribute"]
