"""The graph IR: values and operations, the op table, and rewrites."""
