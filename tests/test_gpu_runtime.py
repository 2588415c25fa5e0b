"""The runtime for GPUs where there is none: its errors, and its launch path on a stand-in for the driver."""

import json
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
from gpu_libraries import normal, softmax, why_no_gpu

import plait
import plait.lang as pl
from plait.driver import nvrtc

ROOT = pathlib.Path(__file__).parents[1]
OPTIONAL = "platformdirs threadpoolctl rich hypothesis scipy jax xdist"
HIDING = """from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = classmethod(lambda _, name, *rest: None if name in {} else find(name, *rest))
"""
SOURCE = """#include "hardware.cuh"
extern "C" __global__ void __launch_bounds__(1024, 2) kernel(float* x, long long n) {
    float kept[PLAIT_UNMET + 1];
    _Pragma("unroll") for (int i = 0; i <= PLAIT_UNMET; ++i) kept[i] = x[i * n];
    __syncthreads();
    _Pragma("unroll") for (int i = 0; i <= PLAIT_UNMET; ++i)
        x[i] = sqrt(kept[PLAIT_UNMET - i] * x[i] + 1) / n;
}
"""


def run(*command, without="", folder=None, **environment):
    """A process in which the modules `without` cannot be imported."""
    path = [ROOT / "src", ROOT / "tests", *filter(None, [folder, os.environ.get("PYTHONPATH")])]
    if without:
        (folder / "sitecustomize.py").write_text(HIDING.format(without.split()))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))} | environment
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def test_the_launch_path_on_the_stand_in():
    files = ["tests/fake_cuda/checks.py", "tests/test_gpu_arrays.py", "tests/test_gpu_streams.py"]
    files += ["tests/test_torch_cuda.py::test_a_graph_on_a_gpu_runs_on_the_current_stream"]
    report = run(
        sys.executable, "-m", "pytest", "-q", "-p", "fake_cuda.plugin", "-p", "no:cacheprovider", *files
    )
    assert re.search(r"^1\d\d passed", report, re.MULTILINE) and "skipped" not in report


def test_make_test_gpu_needs_no_optional_package(tmp_path):
    (tmp_path / "python").write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exec "{sys.executable}" -c "import fake_cuda.plugin; $2"\n'
        f'exec "{sys.executable}" "$@"\n'
    )
    (tmp_path / "python").chmod(0o755)
    tests = (
        "TESTS=-q -p fake_cuda.plugin -p no:cacheprovider -k 'test_programs or test_a_value_never_changes'"
    )
    report = run(
        *("make", "test-gpu", f"GPU_PYTHON={tmp_path}/python", tests),
        without=OPTIONAL,
        folder=tmp_path,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    assert re.search(r"^[1-9]\d* passed", report, re.MULTILINE)


def test_the_cache_and_blas_need_no_optional_package(tmp_path):
    code = "import numpy as np, plait; a = np.ones((2048, 2048)); "
    code += "plait.fuse(np.dot)(a, a[0]); plait.tensor(a) + 1"
    run(
        sys.executable,
        "-c",
        code,
        without=OPTIONAL,
        folder=tmp_path,
        PLAIT_CACHE_DIR="",
        XDG_CACHE_HOME=str(tmp_path),
    )
    assert list(tmp_path.glob("plait/user-*/*"))


def test_make_bench_gpu_in_a_rehearsal(tmp_path):
    race = f"RACE=--rehearse softmax_large matmul_f16 tiny compute_with pipeline --json {tmp_path}/times"
    run(
        "make",
        "bench-gpu",
        f"GPU_PYTHON={sys.executable}",
        race,
        without=OPTIONAL + " triton",
        folder=tmp_path,
    )
    found = json.loads((tmp_path / "times").read_text())
    assert found["softmax_large"]["% of copy"] > 0 and found["matmul_f16"]["% of torch's speed"] > 0
    assert all(found["pipeline"]["seconds"][str(stages)] > 0 for stages in range(1, 6))
    assert all(seconds > 0 for seconds in found["compute_with 256"]["seconds"].values())


def test_the_cpu_never_touches_cuda():
    code = """if True:
        import sys, numpy as np, plait
        with plait.profile(quiet=True), plait.Stream() as stream:
            np.sort((stream.put(np.ones(9)) * 2).result() + plait.tensor(np.ones(9)))
        print([name for name in sys.modules if name.partition(".")[0] in ("cuda", "cupy", "torch")])
    """
    assert run(sys.executable, "-c", code) == "[]\n"


def test_without_the_extra(tmp_path):
    code = """if True:
        import numpy as np, plait
        fn = plait.fuse(lambda x: x + 1)
        print(fn.on("cuda-emu")(np.ones(1)), end=" ")
        print("__global__" in fn.on("cuda-sm90").compile(np.ones(1)).source("cuda"))
        for use in (fn.on("cuda"), lambda x: fn.on("cuda-sm90").compile(x).source("ptx")):
            try:
                use(np.ones(1))
            except plait.DeviceError as error:
                print(error.remedy)
    """
    remedy = "Install the CUDA packages: pip install 'plait[cuda]'.\n"
    assert run(sys.executable, "-c", code, without="cuda", folder=tmp_path) == "[2.] True\n" + remedy * 2


@plait.kernel("(n)->(n)")
def doubled(x, out):
    pl.store(out, (0,), pl.load(x, (0,), (64,)) * 2)


def programs(target, x):
    with plait.Fusion() as f:
        f.output(f.input((None,), "float32") * 2)
    tuned = plait.autotune([{}, {}])(doubled)
    schedule = plait.Schedule.auto(f, x, target=target)
    return [*(fn.on(target).compile(x) for fn in (plait.fuse(softmax), doubled, tuned)), schedule.compile()]


def test_without_a_driver():
    if not why_no_gpu():
        pytest.skip("there is a GPU")
    x = normal(64)
    for use in (*programs("cuda-sm80", x), doubled.on("cuda"), plait.fuse(softmax).on("cuda")):
        with pytest.raises(
            plait.DeviceError, match=r'(?s)test_gpu_runtime.py.*"cuda-emu" runs the same code'
        ):
            use(x)
    for use in (lambda: plait.tensor(x, "cuda"), lambda: plait.Stream("cuda:0")):
        with pytest.raises(plait.DeviceError, match="cuda-emu"):
            use()


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("x", [normal(64), plait.Spec((64,), "float32")], ids=["array", "spec"])
def test_a_named_architecture_compiles_without_a_gpu(arch, x):
    for program in programs(f"cuda-sm{arch}", x):
        (kernel,) = program.kernels
        assert kernel.registers > 0 and kernel.spill_bytes == 0 and kernel.shared_bytes is not None
        assert "__global__" in program.source("cuda") and f".target sm_{arch}" in program.source("ptx")


def test_schedules_follow_a_default_target_of_cuda(monkeypatch):
    with plait.Fusion() as f:
        f.output(f.input((8,), "float32") * 2)
    for default, stage in (("cuda-emu", "cuda"), ("eager", "llvm")):
        monkeypatch.setenv("PLAIT_TARGET", default)
        program = plait.Schedule.auto(f).compile()
        assert program.source(stage) and np.array_equal(program(normal(8)), normal(8) * 2)


def test_nvrtc_rounds_as_numpy_does_and_reports_spills():
    small, large = nvrtc.build(SOURCE, 80), nvrtc.build(SOURCE, 80, 63)
    assert "sqrt.rn.f32" in small.ptx and "div.rn.f32" in small.ptx
    assert "fma" not in small.ptx and "ftz" not in small.ptx
    assert (small.spill_bytes, small.local_bytes) == (0, 0)
    assert large.registers <= 32 and large.spill_bytes > large.local_bytes > 0


def test_nvrtc_is_cached_on_disk(monkeypatch):
    made = nvrtc.build(SOURCE, 90)
    nvrtc.build.cache_clear()
    monkeypatch.delattr(nvrtc, "_compile")
    assert nvrtc.build(SOURCE, 90) == made
    nvrtc.build.cache_clear()
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    with pytest.raises(NameError):
        nvrtc.build(SOURCE, 90)


def test_nvrtc_takes_no_header_from_the_working_directory(tmp_path, monkeypatch):
    for name in ("plait.cuh", "hardware.cuh"):
        (tmp_path / name).write_text("#error another project's")
    monkeypatch.chdir(tmp_path)
    assert nvrtc.build(SOURCE.replace("hardware.cuh", "plait.cuh"), 80).cubin


def test_a_broken_nvrtc_is_no_fault_of_plaits(monkeypatch):
    library = nvrtc._library()[0]
    status = library.nvrtcResult.NVRTC_ERROR_BUILTIN_OPERATION_FAILURE
    monkeypatch.setattr(library, "nvrtcCompileProgram", lambda *args: (status,))
    with pytest.raises(plait.DeviceError, match="libnvrtc-builtins"):
        nvrtc.build("", 80)


def test_nvrtc_errors():
    with pytest.raises(plait.PlaitError, match='"nonsense" is undefined'):
        nvrtc.build("nonsense x;", 80)
    with pytest.raises(plait.DeviceError, match=r"(?s)does not know sm_990.*Upgrade"):
        nvrtc.build(SOURCE, 990)
