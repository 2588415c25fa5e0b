#!/usr/bin/env python3
"""Race Plait on a GPU against PyTorch, Inductor and Triton, and measure what its techniques gain.

    python benchmarks/gpu.py [NAME_OR_GROUP ...] [--only plait,torch,...] [--json FILE] [--rehearse]

The groups are those of workloads.py, and `large` (normalisations far beyond the L2 cache), `half` (float16
GEMM and attention), `compute_with` and `pipeline`. Where PyTorch has a native operator, `torch` and
`inductor` use it, so `torch` is cuBLAS for a product. `inductor_raw` compiles the formula. `triton` has
kernels for only some rows. A time counts only if the result agrees with PyTorch's in float64.

Each call is timed by CUDA events, from a cold L2 cache, and the contenders take turns in shuffled rounds. The
group `call` is the host's time for a call instead. `of copy` is the bytes of the inputs and outputs over
Plait's time, as a part of the bandwidth of a large copy.

--rehearse needs no GPU: it runs small shapes on "cuda-emu", and its times mean nothing.
The exit status is 1 if Plait failed or gave a wrong result.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import math
import os
import sys
import traceback
from dataclasses import replace

import numpy as np
import torch
from gpu_timing import Gpu, Rehearsal, take_turns
from products import gemm
from race import TOLERANCE, as_list, torch_namespace
from workloads import WORKLOADS, batch_norm_nhwc

import plait

CONTENDERS = ("plait", "torch", "inductor", "inductor_raw", "triton")
STAGES = (1, 2, 3, 4, 5)
_NAMED = {workload.name: workload for workload in WORKLOADS}


def _like(name, new_name, group, shapes, dtype="float32"):
    return replace(_NAMED[name], name=new_name, group=group, shapes=shapes, dtype=dtype)


MORE = [
    _like("softmax", "softmax_large", "large", ((32768, 4096),)),
    _like("add_layer_norm", "add_layer_norm_large", "large", ((32768, 2048),) * 2 + ((2048,),) * 2),
    _like("rms_norm", "rms_norm_large", "large", ((32768, 4096), (4096,))),
    _like("matmul", "matmul_f16", "half", ((4096, 4096),) * 2, "float16"),
    _like("attention", "attention_f16_64", "half", ((2, 16, 4096, 64),) * 3, "float16"),
    _like("attention", "attention_f16_128", "half", ((2, 16, 4096, 128),) * 3, "float16"),
]


def inputs_of(workload, machine):
    shaped = replace(workload, shapes=tuple(map(machine.shape, workload.shapes)))
    return [torch.from_numpy(array).to(machine.device) for array in shaped.inputs(0)]


def reference(workload, inputs):
    return as_list(workload.formula(torch_namespace(), *[x.double() for x in inputs]))


def error_of(result, expected, dtype):
    """The largest error of any element, relative to the largest expected one."""
    worst = 0.0
    for got, want in zip(as_list(result), expected, strict=True):
        if got.shape != want.shape or got.dtype != getattr(torch, dtype) or not got.isfinite().all():
            return math.inf
        worst = max(worst, float((got - want).abs().max() / want.abs().max()))
    return worst


def function_of(contender, workload, machine):
    """None if the contender has none for this workload."""
    if contender == "plait":
        if workload.formula.__name__ == "attention" and workload.dtype == "float16":
            return plait.attention.on(machine.target)  # like its peers, it keeps the scores in float32
        formula = workload.formula
        return plait.fuse(lambda *a: formula(np, *a), strict=True).on(machine.target)
    if contender == "triton":
        from gpu_triton import KERNELS

        return KERNELS.get(workload.formula.__name__)
    if contender == "inductor_raw" and not workload.native:
        return None
    if workload.native and contender != "inductor_raw":
        function = functools.partial(workload.native, torch.nn.functional)
    else:
        function = functools.partial(workload.formula, torch_namespace())
    return (
        function if contender == "torch" else torch.compile(function, dynamic=False, backend=machine.backend)
    )


def race(functions, inputs, expected, dtype, measure):
    """For each function that makes a contender, its seconds, or a word for why it has none."""
    calls, outcomes = {}, {}
    for name, make in functions.items():
        try:
            if (function := make()) is None:
                outcomes[name] = "-"
            elif error_of(function(*inputs), expected, dtype) > TOLERANCE[dtype]:
                outcomes[name] = "wrong"
            else:
                calls[name] = functools.partial(function, *inputs)
        except Exception:
            traceback.print_exc(limit=-2)
            outcomes[name] = "failed"
    outcomes |= take_turns(calls, measure)
    return {name: outcomes[name] for name in functions}


def operations(workload, inputs):
    """Those of the products, or 0 for a workload that memory bounds."""
    if workload.formula.__name__ == "attention":
        return 4 * inputs[0].numel() * inputs[1].shape[-2]
    return 2 * inputs[0].shape[0] * inputs[1].numel() if workload.group in ("dot", "half") else 0


def cells(outcomes):
    return "".join(f"{x:>14}" if isinstance(x, str) else f"{x * 1e6:14.1f}" for x in outcomes)


def run_workloads(workloads, contenders, machine, bandwidth):
    print(f"\n{'microseconds':24}{''.join(f'{name:>14}' for name in contenders)}  Plait")
    for workload in workloads:
        torch.compiler.reset()
        inputs = inputs_of(workload, machine)
        expected = reference(workload, inputs)
        functions = {name: functools.partial(function_of, name, workload, machine) for name in contenders}
        measure = machine.host_seconds if workload.group == "call" else machine.seconds
        times = race(functions, inputs, expected, workload.dtype, measure)
        notes, ours = {}, times.get("plait")
        if isinstance(ours, float):
            if count := operations(workload, inputs):
                notes["TFLOP/s"] = count / ours / 1e12
            elif workload.group != "call":
                moved = sum(x.numel() for x in (*inputs, *expected)) * inputs[0].element_size()
                notes["% of copy"] = 100 * moved / ours / bandwidth
            peer = "torch" if count else "inductor"
            if isinstance(times.get(peer), float):
                notes[f"% of {peer}'s speed"] = 100 * times[peer] / ours
        remarks = ", ".join(f"{value:.0f} {unit}".replace(" %", "%") for unit, value in notes.items())
        print(f"{workload.name:24}{cells(times.values())}  {remarks}", flush=True)
        yield workload.name, {"seconds": times, **notes}, [ours] if "plait" in times else []


def batch_norm_program(inputs, machine, interleaved):
    """What `fuse` would choose, or that without its calls of `compute_with`."""
    with plait.Fusion() as f:
        values = [f.input(tuple(x.shape), "float16") for x in inputs]
        f.output(batch_norm_nhwc(np, *values))
    s = plait.Schedule.auto(f, *inputs, target=machine.target)
    stages = [s[value] for value in values]
    for stage in stages:
        stages += [consumer for consumer in stage.consumers if consumer not in stages]
    chosen = [stage for stage in stages if stage.has_compute_with]
    if not chosen:  # the heuristics keep nothing at this size, so the two would be one program
        return None
    for stage in [] if interleaved else chosen:
        stage.clear_compute_with()
    return s.compile()


def run_compute_with(machine):
    print(f"\n{'compute_with, microseconds':44}{'without':>14}{'with':>14}")
    for images in (256, 64, 16):  # the smaller ones fit in the registers and shared memory of any GPU
        workload = _NAMED["batch_norm_nhwc_f16"]
        workload = replace(workload, shapes=((images, 14, 14, 512), *workload.shapes[1:]))
        inputs = inputs_of(workload, machine)
        programs = {
            name: functools.partial(batch_norm_program, inputs, machine, name == "with")
            for name in ("without", "with")
        }
        times = race(programs, inputs, reference(workload, inputs), "float16", machine.seconds)
        is_timed = all(isinstance(each, float) for each in times.values())
        gain = f"{times['without'] / times['with'] - 1:+.0%}" if is_timed else ""
        name = f"float16 batch norm {list(inputs[0].shape)}"
        print(f"{name:44}{cells(times.values())}  {gain}", flush=True)
        yield f"compute_with {images}", {"seconds": times}, list(times.values())


def run_pipeline(machine):
    workload = next(each for each in MORE if each.name == "matmul_f16")
    inputs, kernel = inputs_of(workload, machine), gemm.on(machine.target)
    programs = {
        stages: lambda stages=stages: functools.partial(kernel, bm=128, bn=128, bk=32, stages=stages)
        for stages in STAGES
    }
    times = race(programs, inputs, reference(workload, inputs), "float16", machine.seconds)
    print(f"\n{'stages, microseconds':44}{''.join(f'{stages:14}' for stages in STAGES)}")
    print(f"{f'float16 GEMM {len(inputs[0])}^3, tiles 128x128x32':44}{cells(times.values())}")
    yield "pipeline", {"seconds": times}, list(times.values())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--only", default=",".join(CONTENDERS))
    parser.add_argument("--json")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    workloads, contenders = [*WORKLOADS, *MORE], options.only.split(",")
    known = {"compute_with", "pipeline", *(word for each in workloads for word in (each.name, each.group))}
    if unknown := sorted({*options.names} - known | {*contenders} - {*CONTENDERS}):
        parser.error(f"unknown: {', '.join(unknown)}")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Install its CUDA build, or pass --rehearse.")
    if "triton" in contenders and importlib.util.find_spec("triton") is None:
        print("Triton is not installed, and is left out.")
        contenders.remove("triton")
    if options.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    machine, wanted = Rehearsal() if options.rehearse else Gpu(), {*options.names} or known

    bandwidth = machine.copy_bandwidth()
    print(f"{machine.name}, PyTorch {torch.__version__}: a copy moves {bandwidth / 1e9:,.0f} GB/s")
    rows = []
    with torch.no_grad():
        if chosen := [each for each in workloads if {each.name, each.group} & wanted]:
            rows += run_workloads(chosen, contenders, machine, bandwidth)
        if "compute_with" in wanted:
            rows += run_compute_with(machine)
        if "pipeline" in wanted:
            rows += run_pipeline(machine)
    if options.json:
        found = {"machine": machine.name, "copy bytes/s": bandwidth} | {name: row for name, row, _ in rows}
        with open(options.json, "w") as file:
            json.dump(found, file, indent=1)
    return int(any(outcome in ("wrong", "failed") for *_, ours in rows for outcome in ours))


if __name__ == "__main__":
    sys.exit(main())
