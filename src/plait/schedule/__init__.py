"""Schedules: the loop nests of a fusion, the checked primitives that change them, and their lowering."""
