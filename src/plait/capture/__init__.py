"""What a function reads besides its arrays, and the checks that keep a trace from going stale.

A function is never traced on the user's objects. It runs in a *mirror*: a lazily built copy of whatever it
can reach, in which arrays are traced values, every read adds a guard, and a write reaches nothing real.
"""
