"""Scheduling by hand: the public `Fusion`, `Schedule` and `welford`."""
