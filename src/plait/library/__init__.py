"""Kernels written in `plait.lang`, and the hooks through which `fuse` traces its operations into them."""
