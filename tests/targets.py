"""The targets of this run of the tests. `pytest --target NAME` puts one in the place of the host's three."""

import os

COMPILED = os.environ.get("PLAIT_TEST_TARGET", "cpu")
"""What a test gets if it names no target."""
TARGETS = ("cpu", "sim", "eager") if COMPILED == "cpu" else (COMPILED,)
SOURCE, MACHINE_CODE = ("llvm", "asm") if COMPILED == "cpu" else ("cuda", "ptx")
"""The last two stages of `program.source`."""
