"""Shows the pool to threadpoolctl, so that `threadpool_info` lists it and `threadpool_limits` caps it."""

from __future__ import annotations

import sys

from plait.runtime import threads


def register() -> None:
    try:
        import threadpoolctl
    except ImportError:  # Plait also runs from its source tree, with only what compiling needs installed
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "plait"
        # A pool is known by a shared library. Ours has none, so the one that loads its code stands for it.
        filename_prefixes = ("libllvmlite",)
        check_symbols = ("LLVMPY_GetVersionInfo",)

        def get_num_threads(self) -> int:
            return threads.own_number()

        def set_num_threads(self, num_threads: int) -> None:
            threads.limit(num_threads)

        def get_version(self) -> str:
            return str(sys.modules["plait"].__version__)

    threadpoolctl.register(Controller)
