import os
import pickle
import shlex
import subprocess
import sys

import numpy as np
import pytest

import plait
from plait import compiler, entry
from plait.base import disk
from plait.cli import bench, demo, doctor, values
from plait.cli.compare import compare, widened
from plait.cli.examples import Example, examples
from plait.cli.main import main
from plait.runtime import threads
from plait.streams.host import map_leaves


def test_the_demo_fuses_and_checks_every_example(capsys):
    assert main(["demo", "--quick"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for example in examples(rows=1):
        (row,) = [line for line in lines if line.split()[:1] == [example.function.__name__] and "x " in line]
        assert float(row.split()[-1]) < 1e-5


@pytest.mark.parametrize("fault", [1e-3, np.nan])
def test_the_demo_fails_on_a_wrong_result(fault, monkeypatch, capsys):
    def two_faced(x):
        return x + (0 if x.dtype == np.float64 else fault)  # The reference is computed in float64.

    monkeypatch.setattr(demo, "examples", lambda rows: [Example(two_faced, "float32", ((rows, 4),))])
    assert main(["demo", "--quick"]) == 1
    assert "differ from NumPy's: two_faced" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, f"plait {plait.__version__}"),
        (["--help"], 0, "demo"),
        (["demo", "--help"], 0, "--quick"),
        ([], 2, "required"),
        (["dance"], 2, "invalid choice"),
    ],
)
def test_usage(arguments, status, text, capsys):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == status
    assert text in "".join(capsys.readouterr())


MODEL = """\
import numpy as np
import plait
import plait.lang as pl
from neighbour_of_the_model import GAIN

limit = 3


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


@plait.fuse
def scale(x, factor, offset=0):
    return {"y": x * factor * GAIN + offset, "n": (x > 0).sum()}


def update(x, step):
    x *= step


def columns(x):
    return x.sum(axis=0)


def branches(x):
    return x if x.max() > 1 else -x


def add(x, y):
    return x + y


def refuses(x):
    raise RuntimeError("not\\ntoday")


@plait.kernel("(n)->(n)", lambda n: pl.cdiv(n, 8))
def double(x, y):
    i = pl.program_id(0) * 8
    pl.store(y, (i,), pl.load(x, (i,), (8,)) * 2)


if __name__ == "__main__":
    raise SystemExit("run as a script")
"""


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "neighbour_of_the_model.py").write_text("GAIN = 2\n")
    (tmp_path / "broken.py").write_text("x = 1\ndef f(:\n")
    (tmp_path / "binary.py").write_bytes(b"\0\xff")
    (tmp_path / "needy.py").write_text("import a_module_that_is_absent\n")
    (tmp_path / "leaves.py").write_text("import sys\nsys.exit(0)\n")
    (tmp_path / "text.npy").write_text("1, 2, 3, and no array")
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Bomb()))
    np.save(tmp_path / "objects.npy", np.array([Bomb()]))
    np.save(tmp_path / "x.npy", np.arange(12, dtype="f4").reshape(3, 4).T)
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-5])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("explain model.py:softmax f32[400000,1000000]", "1 kernel"),
        ("explain model.py:softmax --source graph f16[?,8] axis=1", "f16["),
        ("explain plait.cli.examples:gelu x.npy --source llvm", "define void @kernel"),
        ("explain model.py:scale f32[64] 2 --target cuda-sm80 --source cuda", "__global__"),
        ("explain model.py:double f64[100]", "store"),
        ("bench model.py:softmax f32[40,33] axis=0 --seconds 0", "agrees with NumPy (error"),
        ("bench model.py:scale x.npy -1e-3 --seconds 0 offset=f32[3]:0..1", "agrees with NumPy (equal)"),
        (
            "bench model.py:columns f32[300000,2]:1..1.001 --seconds 0",
            "agrees with NumPy",
        ),  # which is far off
        ("bench model.py:update f32[99] 3.5 --seconds 0", "also in the arguments that it changes (equal)"),
        ("explain model.py:update f32[99] 3.5", "np.multiply"),
        ("bench model.py:double i32[20] --seconds 0 --target sim", "agrees with eager (equal)"),
    ],
)
def test_explain_and_bench(line, text, command):
    status, out, err = command(line)
    assert (status, err) == (0, "")
    assert text in out
    assert ("speed-up" in out) == line.startswith("bench")


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("explain model.py f32[3]", 2, "name a function as file.py:function"),
        ("explain absent.py:f f32[3]", 2, "cannot read absent.py: No such file"),
        ("explain ./:f f32[3]", 2, "Is a directory"),
        ("explain ./x.npy:f f32[3]", 2, "x.npy is not a .py file"),
        ("explain no.such:f f32[3]", 2, "there is no module 'no.such'"),
        ("explain model.py:softmx f32[3]", 2, "has no 'softmx'. Did you mean 'softmax'?"),
        ("explain model.py:limit f32[3]", 2, "not a NumPy function"),
        ("explain model.py:add f32[3]", 2, "add(x, y): missing a required argument: 'y'"),
        ("bench model.py:double", 2, "needs its input `x`"),
        ("explain model.py:softmax f33[3]", 2, "no such dtype as 'f33'"),
        ("explain model.py:softmax f32[3,-1]", 2, "is not a shape"),
        ("explain model.py:softmax f32[3x4]", 2, "is not a shape"),
        ("explain model.py:softmax f32[3", 2, "cannot make an argument of 'f32[3'"),
        ("explain model.py:softmax 'print(1)'", 2, "cannot make an argument"),
        ("explain model.py:softmax f32[9999999999,9999999999]", 2, "larger than any array"),
        ("bench model.py:softmax f32[99999999,99999999]", 2, "not the memory"),
        ("bench model.py:softmax f32[?]", 2, "only `plait explain`"),
        ("bench model.py:softmax u8[3]:0..300", 2, "needs a range"),
        ("bench model.py:softmax f32[3] axis=0 axis=1", 2, "given twice"),
        ("bench model.py:softmax absent.npy", 2, "cannot read absent.npy"),
        ("bench model.py:softmax text.npy", 2, "not a .npy file"),
        ("bench model.py:softmax short.npy", 2, "not a .npy file"),
        ("bench model.py:softmax pickle.npy", 2, "not a .npy file"),
        ("bench model.py:softmax objects.npy", 2, "never loaded"),
        ("bench model.py:softmax f32[3] --seconds -1", 2, "not a number of seconds"),
        ("bench model.py:softmax f32[3] --fast", 2, "does not take '--fast'"),
        ("explain model.py:softmax f32[3] --target tpu", 2, "invalid choice"),
        ("explain model.py:softmax f32[3] --source ptx", 2, "has no stage 'ptx'"),
        ("doctor now", 2, "does not take 'now'"),
        ("cache trim lots", 2, "must be a number of bytes"),
        ("cache clear 5M", 2, "only `trim` takes a size"),
        ("explain broken.py:f", 4, "SyntaxError: invalid syntax, at broken.py:2: def f(:"),
        ("explain binary.py:f", 4, "null bytes"),
        ("explain needy.py:f", 4, "'a_module_that_is_absent', at needy.py:1"),
        ("explain needy:f", 4, "'a_module_that_is_absent', at needy.py:1"),
        ("explain leaves.py:f", 4, "SystemExit: 0, at leaves.py:2"),
        ("explain model.py:add f32[3] f32[4]", 4, "at model.py:32: return x + y"),
        ("bench model.py:add f32[3] f32[4]", 4, "at model.py:32: return x + y"),
        ("explain model.py:refuses f32[3]", 4, "RuntimeError: not today, at model.py:36"),
        ("bench model.py:refuses f32[3]", 4, "RuntimeError: not today, at model.py:36"),
    ],
)
def test_a_mistake_gets_one_line(line, status, text, command):
    found, out, err = command(line)
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert err.startswith("plait: error: ") and text in err
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize("name", ["explain", "bench"])
def test_a_fallback_is_reported(name, command):
    status, out, err = command(f"{name} model.py:branches f32[3]")
    assert (status, out) == (3, "")
    assert "fall back to NumPy" in err and "model.py:28" in err


def test_a_traceback_is_shown_on_request_and_for_our_own_faults(command, monkeypatch):
    status, _, err = command("bench model.py:refuses f32[3] --traceback")
    assert status == 4 and "Traceback" in err
    monkeypatch.setattr(entry, "_compile", eval("lambda *_, **__: next(iter(()))"))
    status, _, err = command("explain model.py:softmax f32[3]")
    assert status == 70 and "Traceback" in err and "a fault in Plait" in err


def test_bench_finds_a_wrong_result_also_in_a_fused_helper(command, monkeypatch, tmp_path):
    (tmp_path / "outer.py").write_text("import model\ndef outer(x):\n    return model.scale(x, 3)\n")
    monkeypatch.delitem(sys.modules, "model", raising=False)
    right = entry._bound
    monkeypatch.setattr(entry, "_bound", lambda *a: lambda *x: [y + 1 for y in right(*a)(*x)])
    status, out, _ = command("bench outer.py:outer f32[30]")
    assert status == 1 and "WRONG: the result['y'] differs by" in out and "speed-up" not in out


def test_every_timed_run_starts_from_the_same_values():
    call, seen = ([np.ones(2), np.ones(2)], {}), []

    def halve(x, y):
        seen.append(y[0])
        y /= 2

    outcome, _ = bench._outcome(halve, call)
    assert outcome["argument 2"].tolist() == [0.5, 0.5]
    bench._times(halve, call, bench._changed(call, outcome), 0)
    assert len(seen) > 1 and set(seen) == {1}


ONES = np.ones(4, "f4")


@pytest.mark.parametrize(
    ("found", "expected", "problem"),
    [
        (ONES * np.nan, ONES * np.nan, None),
        (ONES + 2e-7, ONES, None),
        (ONES[:0], ONES[:0], None),
        (ONES + 1e-4, ONES, "differs by 1.0e-04"),
        (ONES * 1e-3, ONES * 0, "differs by"),
        (ONES * np.nan, ONES, "NaN or an infinity"),
        (ONES * np.inf, ONES * -np.inf, "NaN or an infinity"),
        (ONES.astype("f8"), ONES, "is float64[4], but NumPy's is float32[4]"),
        (ONES[:1], ONES, "is float32[1]"),
        (np.arange(3), np.arange(3) % 2, "differs in 1 of 3"),
        ((ONES,), (ONES, ONES), "only one of the two has x[1]"),
        ([ONES], (ONES,), "is a list"),
        ({"a": "no"}, {"a": "yes"}, "x['a'] differs"),
    ],
)
def test_outcomes_are_compared(found, expected, problem):
    with np.errstate(all="ignore"):
        verdict = compare({"x": found}, {"x": expected}, lambda: {"x": map_leaves(widened, expected)})
    assert verdict.problem is None if problem is None else problem in verdict.problem


def test_arguments_are_parsed():
    words = ["-3", "-inf", "None", "(0,-1)", "f32(2)", "bf16", "'f32[2]'", "mode=same", "on=True", "u8[]"]
    args, kwargs = values.parse([*words, "w={'a': [i8[500]:-128..128, bool[2,]]}"], with_data=True)
    assert args[:7] == [-3, -np.inf, None, (0, -1), 2, np.dtype("bfloat16"), "f32[2]"]
    assert (type(args[4]), type(args[7]), args[7].shape, args[7].dtype) == (np.float32, np.ndarray, (), "u1")
    numbers, flags = kwargs.pop("w")["a"]
    assert numbers.min() < -100 and numbers.max() > 100 and (flags.shape, flags.dtype) == ((2,), bool)
    assert kwargs == {"mode": "same", "on": True}


def test_the_cache_is_shown_trimmed_and_cleared(command, monkeypatch, tmp_path):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    assert "holds    0 entries, 0 bytes\nlimit    512 MiB" in command("cache")[1]
    for name in "abc":
        disk.write(disk.key(name), b"code")
    assert "holds    3 entries, 12 KiB" in command("cache info")[1]
    assert "deleted  0 entries" in command("cache trim")[1]
    assert "deleted  1 entry, 4 KiB" in command("cache trim 8K")[1]
    assert disk.read(disk.key("a")) is None
    assert "holds    0 entries" in command("cache clear")[1]
    assert (tmp_path / "model.py").read_text() == MODEL
    disk.folder().chmod(0o777)
    status, _, err = command("cache clear")
    assert status == 1 and "others can write" in err


@pytest.mark.parametrize("name", ["PLAIT_NUM_THREADS", "PLAIT_CACHE_SIZE", "PLAIT_TARGET", "PLAIT_OPENMP"])
def test_a_bad_variable_is_named(name, command, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setenv(name, "plenty")
    status, _, err = command("explain model.py:softmax f32[3]")
    assert (status, err.count("\n")) == (2, 1) and name in err
    monkeypatch.setattr(doctor, "_CHECKS", doctor._CHECKS[:5])
    status, out, _ = command("doctor")
    assert status == 1 and any("FAILED" in line and name in line for line in out.splitlines())


def test_the_doctor_compiles_afresh_and_needs_nothing_optional(command, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(threads, "_chosen", 1)
    for _ in range(2):
        before = compiler.counts["compiles"]
        status, out, _ = command("doctor")
        assert status == 0 and compiler.counts["compiles"] == before + 1
    rows = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert np.__version__ in rows["versions"] and str(disk.folder()) in rows["cache"]
    assert rows["threads"].startswith("1, from plait.set_num_threads")
    assert rows["emulator"].startswith("unavailable: CXX is 'no-such-compiler'")
    monkeypatch.undo()
    threads.connect()


def test_the_module_runs_and_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "plait", "cache"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
