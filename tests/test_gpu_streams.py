"""`Stream("cuda")`. These also run on the stand-in, which sees every missing wait."""

import asyncio

import numpy as np
import pytest
from gpu_libraries import foreign, lib, normal, softmax  # noqa: F401
from numpy.testing import assert_allclose, assert_array_equal
from test_gpu_arrays import A, B, accumulate, axpy, fused_softmax

import plait

# ruff: noqa: F811
pytestmark = pytest.mark.gpu


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.delenv("PLAIT_TARGET", raising=False)
    with plait.Stream("cuda") as made:
        yield made


def test_every_kind_of_launch(stream):
    with plait.Fusion() as f:
        f.output(f.input((None, 40), "float32") - f.input((None, 40), "float32"))
    program = plait.Schedule.auto(f, target="cuda").compile()
    block = plait.op(lambda x, w: np.sort(x + w), out=lambda x, w: x)
    x = stream.put(A)
    y = fused_softmax(x)
    assert (y.shape, y.dtype, y.device, stream.launches) == (A.shape, A.dtype, "cuda:0", 1)
    assert_allclose(y.result().numpy(), softmax(A), rtol=1e-5)
    for found, expected in (
        (accumulate(x[2], 2.0), 2 * A[2]),
        (accumulate.on("eager")(x[2], 2.0), 2 * A[2]),
        (program(x, B.T.copy().T), A - B),
        (block(x, B), np.sort(A + B)),
        (block(x, w=plait.tensor(B, "cuda")), np.sort(A + B)),
        (axpy(2.0, x.T[::-2], x.T[::2]), 2 * A.T[::-2] + A.T[::2]),
        (axpy.on("eager")(2.0, x, B), 2 * A + B),
        (x.max(), A.max()),
        (plait.fuse(lambda x: np.ones(3))(x), np.ones(3)),
        (plait.launch_op(lambda: B, out=B, stream=stream), B),
    ):
        assert found.result().device == "cuda:0" and found.done()
        assert_array_equal(found.result().numpy(), expected)


def test_arrays_may_change_right_after_a_launch(stream, foreign):
    with foreign.new_stream():
        theirs, host = foreign.put(A), B.copy()
        x, h = stream.put(theirs), stream.put(host)
        results = [x + h, axpy(1.0, h, theirs), x + host, plait.launch_op(np.add, h, theirs, out=A)]
        row = accumulate(theirs[0], stream.put(np.float32(2)))
        foreign.write(theirs, B)
        host[:] = 0
        del theirs, x, h
    for result in results:
        assert_array_equal(result.result().numpy(), A + B)
    assert_array_equal(row.result().numpy(), 2 * A[0])


def test_a_program_takes_another_librarys_array_first(stream, foreign):
    with plait.Fusion() as f:
        f.output(f.input(A.shape, "float32") - f.input(A.shape, "float32"))
    program = plait.Schedule.auto(f, target="cuda").compile()
    with foreign.new_stream():
        found = program(foreign.put(A), stream.put(B) + 1)
    assert_array_equal(found.result().numpy(), A - (B + 1))


def test_a_launch_sees_what_another_library_wrote_to_a_tensor(stream, foreign):
    t = plait.tensor(A, "cuda")
    foreign.write(foreign.module.from_dlpack(t), B)
    assert_array_equal((stream.put(A) + t).result().numpy(), A + B)


def test_a_tensor_that_is_dropped_lives_until_its_launch_is_done(stream, lib):
    y = stream.put(A)
    for _ in range(4):
        y = y + plait.tensor(axpy(0.0, x := lib.put(B), x))
    assert_array_equal(y.result().numpy(), A + B + B + B + B)


def test_streams_feed_each_other(stream):
    with plait.Stream("cuda:0", max_pending=2) as other:
        x, y, expected = stream.put(A), other.put(B), [A, B]
        for _ in range(10):
            x, y = x + y, plait.fuse(lambda y, x: x)(y, x)
            expected = [expected[0] + expected[1], expected[0]]
    assert_array_equal(x.result().numpy(), expected[0])
    assert_array_equal(y.result().numpy(), expected[1])


def test_a_result_goes_to_other_libraries(stream, foreign):
    async def doubled():
        return await (stream.put(A) * 2)

    with foreign.new_stream():
        assert_array_equal(foreign.get(foreign.module.from_dlpack(asyncio.run(doubled()))), 2 * A)
    through = plait.launch_op(
        lambda t: axpy(2.0, x := foreign.module.from_dlpack(t), x), stream.put(A) + 1, out=A
    )
    assert_array_equal(through.result().numpy(), 2 * (A + 1) + (A + 1))


def test_a_value_never_changes(stream):
    buffer, x = plait.tensor(A, "cuda"), stream.put(A)
    y = plait.launch_op(lambda x: buffer, x, out=A)
    y.result()
    buffer[...] = 0
    assert_array_equal(y.result().numpy(), A)
    with pytest.raises(ValueError, match="read-only"):
        y.result()[0] = 1
    with pytest.raises(plait.LaunchError, match="read-only"):
        plait.launch_op(lambda t: t.__iadd__(1), buffer, out=A, stream=stream).result()
    with pytest.raises(plait.LaunchError):
        accumulate(x[0], 1.0, x[1])


def test_an_exception_reaches_what_depends_on_it(stream):
    x = stream.put(A)
    wrong = plait.launch_op(lambda x: x[:1], x, out=A)
    with pytest.raises(plait.ShapeError, match="promised"):
        (wrong + 1).result()
    assert_array_equal((x + 1).result().numpy(), A + 1)


def test_streams_of_two_devices_do_not_mix(stream):
    add = plait.op(np.add, out=lambda a, b: a)
    with plait.Stream("cpu") as host:
        x, h = stream.put(A[0]), host.put(np.float32(1))
        for a, b in ((x, h), (h, x), (x, plait.tensor(A[0])), (h, x.result())):
            for call in (np.add, add, lambda a, b: accumulate(*((a, b) if a.ndim else (b, a)))):
                with pytest.raises(plait.DeviceError, match="cannot be used on"):
                    call(a, b).result()
        with pytest.raises(plait.DeviceError, match="cannot be used on"):
            host.put(x.result())
