"""Kernels written by hand in LLVM, which show what the runtime does without the compiler in between."""

import ctypes
import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from plait.cpu import jit
from plait.cpu.target import host_target
from plait.runtime.launch import runner
from plait.runtime.plan import Allocation, Launch, Plan

HEAVY = 1_000_000  # a cost for which every iteration is worth a thread

# sizes: count, cost, workspace bytes, and anything more. The context is {buffers, sizes, workspace, team}.
_FRAME = """
define i64 @workspace_bytes(ptr %sizes, i64 %workers) {
  %bytes.at = getelementptr i64, ptr %sizes, i64 2
  %bytes = load i64, ptr %bytes.at
  ret i64 %bytes
}
define void @kernel(ptr %buffers, ptr %sizes, ptr %workspace, ptr %team) {
  %context = alloca ptr, i64 4
  %c1 = getelementptr ptr, ptr %context, i64 1
  %c2 = getelementptr ptr, ptr %context, i64 2
  %c3 = getelementptr ptr, ptr %context, i64 3
  store ptr %buffers, ptr %context
  store ptr %sizes, ptr %c1
  store ptr %workspace, ptr %c2
  store ptr %team, ptr %c3
  %count = load i64, ptr %sizes
  %cost.at = getelementptr i64, ptr %sizes, i64 1
  %cost = load i64, ptr %cost.at
  %run = load ptr, ptr %team
  call void %run(ptr %team, ptr @task, ptr %context, i64 %count, i64 %cost)
  ret void
}
define internal void @task(ptr %context, i64 %begin, i64 %end, i64 %worker) {
entry:
  %buffers = load ptr, ptr %context
  %sizes.at = getelementptr ptr, ptr %context, i64 1
  %sizes = load ptr, ptr %sizes.at
  %extra.at = getelementptr i64, ptr %sizes, i64 3
  br label %loop
loop:
  %i = phi i64 [ %begin, %entry ], [ %next, %step ]
  BODY
  br label %step
step:
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""
_TWO_BUFFERS = """
  %x = load ptr, ptr %buffers
  %y.at = getelementptr ptr, ptr %buffers, i64 1
  %y = load ptr, ptr %y.at
  %from = getelementptr i64, ptr %x, i64 %i
  %to = getelementptr i64, ptr %y, i64 %i
"""
INCREMENT = f"""{_TWO_BUFFERS}
  %old = load i64, ptr %from
  %new = add i64 %old, 1
  store i64 %new, ptr %to"""
HALVE = f"""{_TWO_BUFFERS}
  %old = load double, ptr %from
  %new = fmul double %old, 0.5
  store double %new, ptr %to"""
# Counts each visit in the input, and returns how far each iteration's worker was below team->workers.
TALLY = f"""{_TWO_BUFFERS}
  atomicrmw add ptr %from, i64 1 monotonic
  %team.at = getelementptr ptr, ptr %context, i64 3
  %team = load ptr, ptr %team.at
  %workers.at = getelementptr i64, ptr %team, i64 1
  %workers = load i64, ptr %workers.at
  %margin = sub i64 %workers, %worker
  store i64 %margin, ptr %to"""
# Adds the length of each range to the input, without walking it.
MEASURE = """
  %total = load ptr, ptr %buffers
  %length = sub i64 %end, %begin
  atomicrmw add ptr %total, i64 %length monotonic
  ret void
unreached:"""
CALL_BACK = """
  %function = load ptr, ptr %extra.at
  call void %function(ptr %context, i64 %i, i64 %worker)"""
# Returns whether the thread holds the GIL.
HOLDS_GIL = f"""{_TWO_BUFFERS}
  %function = load ptr, ptr %extra.at
  %held = call i32 %function()
  %wide = zext i32 %held to i64
  store i64 %wide, ptr %to"""


@functools.cache
def code(body):
    text = _FRAME.replace("BODY", body)
    return jit.load(jit.compile_object(text, host_target()), ("kernel", "workspace_bytes"))


def vector(count, dtype="int64"):
    return Allocation((count,), np.dtype(dtype), (0,))


def elementwise(body, count, cost=HEAVY, dtype="int64", workspace=0, extra=0):
    launch = Launch(code(body), (0, 1), (count, cost, workspace, extra))
    return runner(Plan(1, (vector(max(count, 0), dtype),), (launch,), (1,)))


def calling(function, count, cost=HEAVY, workspace=0, inputs=0):
    """A runner whose kernel calls `function(context, iteration, worker)`."""
    words = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))
    callback = ctypes.CFUNCTYPE(None, words, ctypes.c_int64, ctypes.c_int64)(function)
    sizes = (count, cost, workspace, ctypes.cast(callback, ctypes.c_void_p).value)
    run = runner(Plan(inputs, (), (Launch(code(CALL_BACK), tuple(range(inputs)), sizes),), ()))
    return lambda *arrays, keep=callback: run(*arrays)


def worker_states():
    """The scheduler's letter for each of the pool's threads (Linux only)."""
    states = []
    for task in Path("/proc/self/task").iterdir():
        try:
            _, name, state, *_ = (task / "stat").read_text().split()
        except OSError:  # The thread has just ended.
            continue
        if name == "(plait)":
            states.append(state)
    return states


def python(script, timeout=120, **variables):
    """Run a script, which may import this module, in a new process. It must end well and quietly."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **variables}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
