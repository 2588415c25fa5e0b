"""What `fuse` chooses: where to cut a graph into kernels, and how to schedule each.

Every choice is a pure function of shapes, strides and the target, and is made through the primitives
of `plait.schedule`, which check it. A bad choice can only cost time.
"""
