"""`plait.kernel` and `plait.autotune`: from a function in the tile language to calls on arrays."""
