"""Defining a `Fusion`, and calling the program that a schedule compiles to."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scheduling import Case, extents, normal, softmax

import plait
from plait import ScheduleError, ShapeError, TraceError, compiler


def test_every_call_is_a_stage_of_its_own():
    case = Case(lambda x: (np.exp(x), np.exp(x), x.copy(), x.astype("float32"), x**1, x[:], x * 1), (5,))
    assert len(set(case.stages)) == 8
    case.check()


def test_outputs_are_new_arrays():
    with plait.Fusion() as f:
        x = f.input((None, 3), "float32")
        f.output(x, x, x.T, x.shape[0], 1.5)
    data = normal(2, 3)
    results = plait.Schedule(f).compile()(data)
    for result, expected in zip(results, (data, data, data.T, 2, 1.5), strict=True):
        assert_array_equal(result, expected, strict=True)
        assert not np.shares_memory(result, data)


def test_an_input_may_take_extents_from_another():
    with plait.Fusion() as f:
        x = f.input((None, None), "int32")
        rows, columns = x.shape
        y = f.input((rows * columns,), "int32")
        f.output(flat := y + 1, f.input(x.shape, "int32") * 2)
    s = plait.Schedule(f)
    assert list(map(str, extents(s[flat].unflatten(0, columns)))) == ["n0", "n1"]
    with pytest.raises(ScheduleError, match="the factor must be an integer, not n1"):
        s[flat].split(0, columns)
    program, data = s.compile(), np.arange(6, dtype=np.int32)
    first, second = program(data.reshape(2, 3), data, data.reshape(2, 3))
    assert_array_equal(first, data + 1)
    assert_array_equal(second, data.reshape(2, 3) * 2)
    with pytest.raises(ShapeError, match="cannot take the shapes"):
        program(data.reshape(2, 3), data, data.reshape(3, 2))


def test_misuse_of_a_fusion():
    with plait.Fusion() as f:
        x = f.input((3,), "float32")
        with pytest.raises(ScheduleError, match="the fusion is not finished"):
            plait.Schedule(f)
    with pytest.raises(ScheduleError, match="the fusion has no output"):
        plait.Schedule(f)
    with pytest.raises(TraceError, match="this Fusion is not open"):
        f.output(x)
    with pytest.raises(TraceError, match="one `with` block"), f:
        pass
    with pytest.raises(TraceError, match="after its trace has ended"), plait.Fusion() as other:
        other.output(other.input((3,), "float32") + x)
    with pytest.raises(ScheduleError, match="not one of another fusion"):
        Case(softmax, (3,)).s[x]


def test_a_program_checks_its_arguments():
    program = Case(lambda x, y: ((x + y).max(0),), (None, 3), (None, 3)).s.compile()
    for arguments, message in [
        ((normal(2, 4), normal(2, 4)), r"but got shape \(2, 4\)"),
        ((normal(2, 3), normal(2, 3, dtype="float64")), "dtype float64"),
        ((normal(2, 3), [[1, 2, 3]]), "but got a list"),
        ((normal(2, 3), normal(1, 3)), "never broadcast"),
        ((normal(0, 3), normal(0, 3)), "min and max need data"),
    ]:
        with pytest.raises(ShapeError, match=message):
            program(*arguments)
    with pytest.raises(TypeError, match="takes its 2 inputs by position"):
        program(normal(2, 3))
    with pytest.raises(TypeError, match="by position, but got the keyword `out`"):
        program(normal(2, 3), normal(2, 3), out=None)
    with pytest.raises(TraceError, match="a scheduled program"):
        plait.fuse(lambda x: program(x, x), strict=True)(normal(2, 3))
    with pytest.raises(TraceError, match="takes real arrays"), plait.Fusion() as f:
        program(f.input((2, 3), "float32"), normal(2, 3))


def vectorised():
    case = Case(softmax, (None, None))
    e = case.stages[1]
    case.s.transform_like(e.split(1, 8))
    case.s.parallelize_like(e.parallelize(0, "block.x").parallelize(2, "vector"))
    case.s.inline_most()
    return case


def test_any_strides_from_several_threads():
    program, data = vectorised().s.compile(), normal(60, 70)
    views = [
        data.T,
        data[::-1, ::-2],
        data[3:, 5:],
        np.broadcast_to(data[0], (9, 70)),
        data.astype(">f4"),
    ] * 4
    with ThreadPoolExecutor(4) as pool:
        for view, result in zip(views, pool.map(program, views), strict=True):
            assert_array_equal(result, program(np.ascontiguousarray(view, np.float32)))


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    program, data = vectorised().s.compile(), normal(6, 7)
    assert torch.equal(program(torch.from_numpy(data).T), torch.from_numpy(program(data.T)))


def test_a_program_keeps_its_schedule_when_that_is_edited():
    case = Case(softmax, (None, None))
    _, e, total, _ = case.stages
    e.compute_with(-1)
    program = case.check(normal(3, 4))
    before = program.source("loops")
    cache = e.clear_compute_with().cache_after()
    assert case.check(normal(3, 4)).source("loops") != before
    assert (program.source("loops"), program.computed_with(e)) == (before, (total,))
    assert_array_equal(program(normal(4, 3).T), program(normal(4, 3).T.copy()))
    with pytest.raises(ScheduleError, match="was made after this program was compiled"):
        program.computed_with(cache)


def test_the_disk_cache_tells_schedules_apart():
    def compile_with(factor, inner):
        case = Case(softmax, (37, 41))
        case.stages[2].split(1, factor, inner)
        compiler.clear_memory()
        before = compiler.counts.copy()
        case.check()
        return dict(compiler.counts - before)

    assert [compile_with(*each) for each in [(4, True), (5, True), (4, False)]] == [{"compiles": 1}] * 3
    assert compile_with(4, True) == {"disk_hits": 1}


def test_what_a_fusion_cannot_take_is_refused_in_its_words():
    with pytest.raises(plait.TraceError, match="outside the Fusion"), plait.Fusion() as f:
        np.sort(f.input((8,), "float32"))
