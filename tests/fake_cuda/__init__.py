"""A stand-in for libcuda.so.1, so that the real cuda.bindings, cuda.core and Plait run without a GPU.

    PYTHONPATH=tests pytest -p fake_cuda.plugin --target cuda

Device memory is host memory, and a launch runs its kernel on the emulator. Work runs at once, but is checked
against the order that streams and events promise, so a missing wait fails every time. A library cannot be
unloaded, so only a process of its own may load this one.
"""
