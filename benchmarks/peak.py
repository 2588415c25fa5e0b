"""The machine's peak rate of fused multiply-adds, measured with a kernel that does nothing else."""

import numpy as np

from plait.base.dtypes import F32
from plait.base.sizes import Symbol
from plait.cpu import codegen, jit
from plait.cpu.target import host_target
from plait.loops.expr import Buffer, fma, index, load
from plait.loops.ir import Allocate, For, Kernel, Store
from plait.runtime.launch import runner
from plait.runtime.plan import Launch, Plan

CHAINS, BLOCKS = 12, 64


def peak_kernel(flops):
    """A function that does about `flops` float32 operations on all threads, and the exact number."""
    target = host_target()
    lanes = target.vector_bytes // 4
    steps = flops // (2 * lanes * CHAINS * BLOCKS)
    source, result = Buffer("source", F32, "input"), Buffer("result", F32, "output")
    chains = tuple(Buffer(f"chain{k}", F32, "local", lanes) for k in range(CHAINS))
    block, whole = Symbol("block", 0, BLOCKS), index(0, 1, lanes)
    x = load(source, whole)
    start = [Store(chain, whole, load(source, index(k, 1, lanes))) for k, chain in enumerate(chains)]
    step = tuple(Store(chain, whole, fma(x, x, load(chain, whole))) for chain in chains)
    end = Store(result, index(block.size * lanes, 1, lanes), sum(load(chain, whole) for chain in chains))
    body = Allocate(chains, (*start, For(Symbol("step"), steps, "serial", step), end))
    kernel = Kernel((source, result), (), (For(block, BLOCKS, "block.x", (body,)),))
    code = jit.load(jit.compile_object(codegen.emit(kernel, target), target), codegen.EXPORTS)
    run = runner(Plan(2, (), (Launch(code, (0, 1), ()),), ()))
    arrays = np.random.default_rng(0).random(4096, np.float32), np.zeros(BLOCKS * lanes, np.float32)
    return lambda: run(*arrays), 2 * lanes * CHAINS * BLOCKS * steps
