"""Each way in which a launch or a wait can go wrong. Nothing hangs, and no error is lost."""
# ruff: noqa: F811

import _thread
import asyncio
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from streaming import PATIENCE, SCALAR, A, fail, held, like_first, other, same, softmax, stream, until, value  # noqa: F401

import plait

HERE = "test_stream_failures.py"


def test_an_exception_is_kept_in_all_that_depends_on_it(stream, other):
    x = stream.put(A)
    line = sys._getframe().f_lineno + 1
    bad = fail(x)
    dependents = [bad + 1, softmax(bad), other.put(A) * bad]
    for y in (*dependents, bad, bad):
        with pytest.raises(KeyError, match="lost key") as caught:
            y.result()
        assert caught.value.__notes__ == [f"The launch came from {HERE}:{line}    bad = fail(x)"]
        assert [entry.name for entry in caught.traceback].count("result") == 1
        assert caught.traceback[-1].name == "fail" and y.done()
    same(value(x + 1), A + 1)


def test_each_exception_that_no_result_raised_is_raised_once(stream, other):
    x = stream.put(A)
    fail(x, KeyError("first")) + 1
    second = fail(x, SystemExit("second"))
    third = fail(x, KeyboardInterrupt("third"))
    with pytest.raises(KeyboardInterrupt):
        third.result()
    with pytest.raises(KeyError, match="first") as caught:
        stream.synchronize()
    assert "failed too, with SystemExit: second" in caught.value.__notes__[-1]
    other.put(A) + second
    with pytest.raises(SystemExit):
        other.synchronize()
    stream.synchronize()
    fail(x)
    with pytest.raises(KeyError):
        stream.close()


def test_leaving_with_raises_a_launchs_exception_but_does_not_hide_its_own():
    with pytest.raises(KeyError), plait.Stream() as opened:
        fail(opened.put(A))
    with pytest.raises(ZeroDivisionError) as caught, plait.Stream() as opened:
        fail(opened.put(A))
        raise ZeroDivisionError
    assert "lost key" in caught.value.__notes__[0] and opened.closed


@pytest.mark.parametrize(
    ("result", "out", "words"),
    [
        (A.T, A, r"shape \(4, 16\) and dtype float32, but the function returned shape \(16, 4\)"),
        (A.astype("f8"), A, "dtype float64"),
        (None, A, "returned None"),
        ((A, A), A, "a tuple of 2"),
        (A, (A, A), "promised 2 results"),
        ((A, A[0]), (A, A), r"shape \(16,\)"),
        ({"b": A}, {"a": A}, r"keys \['b'\]"),
        (1.5, plait.Spec((), "int32"), "type float"),
        (np.array(["a"]), A, "dtype <U1"),
    ],
)
def test_a_result_that_contradicts_out(stream, result, out, words):
    function = plait.op(lambda x: result, out=lambda x: out)
    with pytest.raises(plait.ShapeError, match=words):
        function(plait.tensor(A))
    function(stream.put(A))
    with pytest.raises(plait.ShapeError, match=words):
        stream.synchronize()


def test_launching_or_waiting_from_a_device_thread(stream, other):
    hidden, pending = stream.put(A), []
    attempts = [
        lambda: hidden + 1,
        lambda: softmax(hidden),
        lambda: plait.fuse(lambda t: t + hidden)(A),
        lambda: plait.launch_op(print, out=(), stream=other),
        lambda: hidden.result(),
        lambda: hidden,
        lambda: pending[0].result(),
        lambda: next(pending[0].__await__()),
        lambda: other.put(A),
        stream.synchronize,
        other.synchronize,
        stream.close,
    ]
    softmax(hidden)
    with held(stream):
        results = [plait.launch_op(attempt, out=A, stream=stream) for attempt in attempts]
        pending.append(hidden + 1)
    for y in results:
        with pytest.raises(plait.LaunchError, match="TensorAsync"):
            y.result(PATIENCE)
    assert not stream.closed and other.launches == 0


def test_use_after_close(other):
    threads = threading.active_count()
    with plait.Stream() as closed:
        x = closed.put(A)
        y = plait.launch_op(lambda x: time.sleep(0.05) or x, x, out=x) + 1
    assert y.done() and threading.active_count() <= threads
    for use in (lambda: y + 1, lambda: softmax(x), lambda: closed.put(A), lambda: fail(x), closed.__enter__):
        with pytest.raises(plait.LaunchError, match="closed"):
            use()
    closed.synchronize()
    closed.close()
    same(value(other.put(A) + y), A + (A + 1))


def test_a_timeout_loses_nothing(stream):
    with held(stream) as zero:
        for timeout in (0, -1, 0.01):
            for wait in (zero.result, stream.synchronize):
                with pytest.raises(TimeoutError, match="not done"):
                    wait(timeout)
        assert stream._worker._waiting == {}
    assert zero.result(float("inf")).item() == 0


def test_a_timeout_that_runs_out_as_the_wait_begins(stream):
    def time_out(y):
        for timeout in np.tile(np.geomspace(1e-6, 1e-4, 500), 80).tolist():
            with pytest.raises(TimeoutError):
                y.result(timeout)

    with ThreadPoolExecutor(1) as pool, held(stream) as zero:
        pool.submit(time_out, zero).result(PATIENCE / 2)


@pytest.mark.parametrize("wait", ["result", "synchronize", "close", "room"])
def test_ctrl_c_while_waiting(wait, request):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    small = plait.Stream(max_pending=2)
    with held(small) as zero:
        y = zero + 1.0
        waits = {
            "result": y.result,
            "synchronize": small.synchronize,
            "close": small.close,
            "room": lambda: y + 1.0,
        }
        key = threading.Thread(
            target=lambda: until(lambda: small._worker._waiting) or _thread.interrupt_main()
        )
        with pytest.raises(KeyboardInterrupt):
            key.start()
            waits[wait]()
        key.join()
    assert (value(y), small.launches) == (1, 2)
    small.close()


def test_a_cancellation_passes_through_with_and_leaves_the_exception():
    with pytest.raises(asyncio.CancelledError), plait.Stream() as opened:
        fail(opened.put(A))
        raise asyncio.CancelledError
    with pytest.raises(KeyError):
        opened.close()


def test_await(stream):
    async def main():
        with held(stream) as zero:
            results = [zero + float(i) for i in range(50)]
            gathered = asyncio.gather(*results)
            await asyncio.sleep(0.01)  # the loop goes on meanwhile
            assert not gathered.done()
        assert [t.item() for t in await gathered] == list(range(50))
        assert type(await zero) is plait.Tensor
        with pytest.raises(KeyError):
            await fail(zero)

    asyncio.run(main())


def test_a_cancelled_await_leaves_the_launch_and_its_exception(stream):
    async def main(y):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(y, 0.01)
        assert stream._worker._waiting == {}
        asyncio.ensure_future(y)  # noqa: RUF006 (the loop closes under it)
        await asyncio.sleep(0)

    with held(stream) as zero:
        good, bad = zero + 1.0, fail(zero)
        asyncio.run(main(good))
        asyncio.run(main(bad))
    assert value(good) == 1
    with pytest.raises(KeyError):
        stream.synchronize()
