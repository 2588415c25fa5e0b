"""Streams: order, room, arguments, dependencies and memory."""
# ruff: noqa: F811

import copy
import gc
import os
import pickle
import random
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from streaming import PATIENCE, SCALAR, A, fail, held, like_first, other, same, softmax, stream, until, value  # noqa: F401

import plait


def test_launches_run_in_order_on_one_other_thread(stream):
    seen = []
    for i in range(200):
        assert (
            plait.launch_op(lambda i: seen.append((i, threading.get_ident())), i, out=(), stream=stream) == ()
        )
    stream.put(A)
    stream.synchronize()
    assert [i for i, _ in seen] == list(range(200)) and stream.launches == 200
    assert len({thread for _, thread in seen} | {threading.get_ident()}) == 2


def test_a_promise_has_no_way_to_its_data_but_result(stream):
    x = stream.put(np.float32(1))
    for read in (np.asarray, np.array, bool, float, int, complex, plait.tensor, stream.put, pickle.dumps):
        with pytest.raises(TypeError, match=r"\.result\(\)"):
            read(x)
    assert [name for name in ("numpy", "item", "tolist", "__dlpack__") if hasattr(x, name)] == []
    assert not isinstance(x, plait.Tensor)
    assert len({x, x, copy.deepcopy(x), stream.put(np.float32(1))}) == 2
    assert repr(x) == "<TensorAsync float32[] on cpu, done>"


def test_the_function_sees_only_read_only_tensors_and_may_return_any_array(stream):
    def function(a, rest, *, b, flag):
        given = [a, rest[0], rest[1]["k"], b]
        assert [(type(t), t.numpy().flags.writeable) for t in given] == [(plait.Tensor, False)] * 4
        assert (rest[2], flag) == ("text", 1.5)
        return a + b, {"array": a.numpy().T, "torch": torch.ones(2), "numbers": [2, np.float32(3)]}

    out = (A, {"array": A.T, "torch": torch.empty(2), "numbers": [SCALAR, SCALAR]})
    rest = [A.copy(), {"k": plait.tensor(A.copy())}, "text"]
    y, more = plait.launch_op(function, stream.put(A), rest, b=torch.tensor(A), flag=1.5, out=out)
    same(value(y), A * 2)
    same(value(more["array"]), A.T)
    same(value(more["torch"]), np.ones(2, np.float32))
    assert [float(value(number)) for number in more["numbers"]] == [2, 3]


def test_other_arguments_arrive_as_they_are(stream):
    log, size, loop = [], torch.Size([2]), []
    loop += [loop, loop]
    extreme = torch.tensor(A).max(0)

    def function(x, log, size, loop, extreme):
        log += [size, loop, type(extreme), type(extreme.values)]

    plait.op(function, out=())(stream.put(A), log, size, loop, extreme)
    stream.synchronize()
    assert log[0] is size and log[1] is loop and log[2:] == [type(extreme), plait.Tensor]


def test_mistakes_in_a_launch_raise_at_the_call(stream):
    x = stream.put(A)
    with pytest.raises(plait.LaunchError, match="no stream"):
        plait.launch_op(softmax, A, out=A)
    with pytest.raises(plait.ShapeError, match="known at the launch"):
        plait.launch_op(softmax, x, out=plait.Spec((None, 16), "float32"))
    for options in ({"out": (4, 16)}, {"out": None}, {"out": np.array(["a"])}, {"out": A, "stream": "cpu"}):
        with pytest.raises(TypeError, match=r"`out`|`stream`"):
            plait.launch_op(softmax, x, **options)
    with pytest.raises(TypeError, match="takes a function"):
        plait.launch_op(x, out=A)
    for bad, error in ((0, ValueError), (True, TypeError), (1.5, TypeError)):
        with pytest.raises(error, match="max_pending"):
            plait.Stream(max_pending=bad)
    assert stream.launches == 0


@pytest.mark.parametrize(
    "make", [np.array, np.asfortranarray, lambda a: np.repeat(a, 2, 1)[:, ::2], torch.tensor]
)
def test_host_arrays_are_copied_at_the_call(stream, make):
    host = make(A.copy())
    add = plait.fuse(lambda x, pair: x + pair[0], strict=True)
    with held(stream) as zero:
        box = [host]
        results = [stream.put(host), zero + host, add(zero, box), plait.op(add.__wrapped__, out=A)(zero, box)]
        host[...] = 0
        box[0] = None
    for y in results:
        same(value(y), A)


def test_tensors_and_captured_arrays_are_kept_alive_and_not_copied(stream):
    array, captured = np.ones(3), [np.ones(3)]
    t, owners = plait.tensor(array), [weakref.ref(array), weakref.ref(captured[0])]
    with held(stream) as zero:
        y = plait.fuse(lambda x, t: x + t + captured[0], strict=True)(zero, t)
        array[0] = captured[0][1] = 5
        del array, t, captured[0]
        gc.collect()
    same(value(y), [6.0, 6, 2])
    assert [owner() for owner in owners] == [None, None]


def test_a_value_never_changes(stream):
    buffer, t = np.zeros(3), plait.tensor(np.ones(3))

    def refill(n):
        buffer[:] = n
        return buffer

    x = stream.put(np.full(3, 2.0))
    results = [plait.launch_op(refill, n, out=buffer, stream=stream) for n in (3, 4)]
    results += [
        plait.launch_op(lambda x, t: t, x, t, out=t),
        plait.fuse(lambda x, t: t[::-1])(x, t),
        x,
        x + 3,
    ]
    stream.synchronize()
    buffer[:] = t[:] = -1
    for y, expected in zip(results, (3.0, 4.0, 1.0, 1.0, 2.0, 5.0), strict=True):
        with pytest.raises(ValueError, match="read-only"):
            y.result()[0] = 9
        with pytest.raises(ValueError, match="WRITEABLE"):
            y.result().numpy().flags.writeable = True
        same(value(y), np.full(3, expected))


@pytest.mark.parametrize(
    "make",
    [
        softmax,
        lambda x: x,
        lambda x: np.ones((4, 16), "f4"),
        lambda x: plait.tensor(np.ones(64, "f4").reshape(4, 16)),
    ],
)
def test_a_result_that_nobody_else_has_is_not_copied(stream, make):
    addresses = []

    def function(x):
        result = make(x)
        addresses.append(np.asarray(result).ctypes.data)
        return result

    assert [value(plait.launch_op(function, stream.put(A), out=A)).ctypes.data] == addresses


def increment(x):
    x += 1
    return x


def assign(x):
    x[0] = 1
    return x


@pytest.mark.parametrize("write", [increment, assign, lambda x: np.exp(x, out=x), lambda x: np.copyto(x, 1)])
def test_a_write_to_an_argument(stream, write):
    x = stream.put(A)
    for function in (write, plait.fuse(write)):
        with pytest.raises(plait.LaunchError, match=r"(?s)test_streams.py.*read-only"):
            function(x)
    assert stream.launches == 0
    t = plait.tensor(A.copy())
    for y in (plait.launch_op(write, x, out=x), plait.launch_op(write, t, out=x, stream=stream)):
        with pytest.raises(plait.LaunchError, match="read-only"):
            y.result()
    same(value(x), A)
    same(t.numpy(), A)


def test_a_promise_cannot_be_written_into_ready_data(stream):
    x, t, array = stream.put(A), plait.tensor(A.copy()), A.copy()
    for write in (lambda: t.__iadd__(x), lambda: t.__setitem__(..., x), lambda: array.__iadd__(x)):
        with pytest.raises(plait.LaunchError):
            write()


def test_a_full_queue_blocks_the_caller_until_there_is_room():
    assert plait.Stream().max_pending == 1024
    with plait.Stream(max_pending=3) as small, ThreadPoolExecutor(1) as pool:
        with held(small) as zero:
            third = zero + 1.0 + 1.0
            fourth = pool.submit(lambda: third + 1.0)
            with pytest.raises(TimeoutError):
                fourth.result(0.2)
            assert small.launches == 3
        assert value(fourth.result(PATIENCE)) == 3


def test_closing_frees_a_caller_who_waits_for_room():
    small = plait.Stream(max_pending=1)
    with ThreadPoolExecutor(2) as pool, held(small) as zero:
        blocked = pool.submit(lambda: zero + 1.0)
        until(lambda: small._worker._waiting)
        closing = pool.submit(small.close)
        assert isinstance(blocked.exception(PATIENCE), plait.LaunchError)
    closing.result()


def test_waiting_for_another_stream_does_not_block_the_caller(stream, other):
    with held(other) as zero:
        y = stream.put(A) + zero
        z = plait.launch_op(softmax, y, out=y, stream=other)
        with pytest.raises(TimeoutError):
            y.result(0.05)
    assert (y.stream, z.stream) == (stream, other)
    same(value(z), softmax(A))


def test_streams_with_one_place_each_that_wait_for_each_other():
    with plait.Stream(max_pending=1) as a, plait.Stream(max_pending=1) as b:
        x = a.put(np.float32(0))
        for i in range(300):
            x = plait.launch_op(lambda x: x.numpy() + 1, x, out=SCALAR, stream=(a, b)[i % 2])
        assert value(x) == 300


def test_a_launch_runs_in_its_callers_context(stream):
    with np.errstate(divide="raise"):
        y = plait.launch_op(lambda x: 1 / x.numpy(), stream.put(np.float32(0)), out=SCALAR)
    with pytest.raises(FloatingPointError):
        y.result()


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("read", [softmax, plait.op(softmax, out=like_first), fail])
def test_memory_is_freed_as_soon_as_its_last_reader_is_done(stream, other, no_collector, read):
    x = stream.put(np.ones((64, 256), np.float32)) + 1
    owner = weakref.ref(x.result().numpy().base)
    with held(other):
        y = plait.launch_op(read, x, out=x, stream=other) if read is not softmax else other.put(1.0) + x
        del x
        stream.synchronize()
        assert owner() is not None
    until(y.done)
    assert owner() is None
    if read is fail:
        with pytest.raises(KeyError):
            other.synchronize()


def test_a_chain_reuses_the_pools_blocks(stream):
    x, addresses = stream.put(np.zeros(1 << 14, np.float32)) + 0.0, set()
    for _ in range(100):
        x = x + 1.0
        addresses.add(value(x).ctypes.data)
    assert len(addresses) <= 3
    del x
    assert value(stream.put(np.zeros(1 << 14, np.float32))).ctypes.data in addresses


def test_dropping_a_promise_that_is_still_being_written(stream):
    size, x = 1 << 18, stream.put(np.ones(1 << 18, np.float32))
    slow, fill = plait.fuse(lambda x: np.sin(np.sin(x))), plait.fuse(lambda x, s: x + s)
    zeros, kept = np.zeros(size, np.float32), []
    for i in range(30):
        slow(x)
        kept.append(fill(zeros, float(i)))
    stream.synchronize()
    assert [np.unique(array).tolist() for array in kept] == [[i] for i in range(30)]


def test_memory_stays_flat(stream):
    step = plait.op(lambda x: x + 1.0, out=like_first)

    def run(x, count):
        for _ in range(count):
            x = step(x) - 1.0
        x.result()
        gc.collect()
        return x, tracemalloc.get_traced_memory()[0]

    x, _ = run(stream.put(A), 10)
    tracemalloc.start()
    try:
        x, before = run(x, 1500)
        x, after = run(x, 3000)
    finally:
        tracemalloc.stop()
    assert after - before < 6000 * 4  # half a pointer for each launch


def test_a_stream_that_nobody_holds_finishes_its_work_and_reports_what_failed(capsys, no_collector):
    done, dropped = [], plait.Stream()
    thread = dropped._worker._thread
    with held(dropped):
        plait.launch_op(done.append, 1, out=(), stream=dropped)
        fail(dropped.put(A))
        del dropped
    thread.join(PATIENCE)
    assert done == [1] and not thread.is_alive()
    assert "never raised" in (text := capsys.readouterr().err) and "lost key" in text


def test_a_caller_pauses_only_for_long_native_work_to_begin(stream, monkeypatch):
    """A Python function would keep the GIL, and the launch would cost its caller 5 ms."""
    pauses, x = [], stream.put(A)
    monkeypatch.setattr("plait.streams.worker.Worker._hand_over", lambda self: pauses.append(1))
    doubled, slow = plait.fuse(lambda x: x * 2), plait.op(lambda x: time.sleep(0.01) or x, out=like_first)

    def pauses_for(function, long_ns):
        monkeypatch.setattr("plait.streams.generated._LONG_NS", long_ns)
        function(x).result()
        pauses.clear()
        function(x).result()
        return len(pauses)

    assert pauses_for(doubled, 0) == 1
    assert pauses_for(doubled, 10**12) == pauses_for(slow, 0) == pauses_for(doubled.on("sim"), 0) == 0


def test_a_long_launch_begins_at_once_though_its_caller_keeps_the_gil(stream, monkeypatch):
    monkeypatch.setattr("plait.streams.worker._HANDOVER_SECONDS", PATIENCE)
    monkeypatch.setattr("plait.streams.generated._LONG_NS", 0)
    x, interval = stream.put(A), sys.getswitchinterval()
    softmax(x).result()
    sys.setswitchinterval(1000)
    try:
        assert softmax(x).done()  # a kernel this small keeps the GIL to its end
    finally:
        sys.setswitchinterval(interval)


def test_an_error_on_the_device_thread_blames_no_line_of_threading(stream):
    with pytest.raises(plait.ShapeError) as caught:
        plait.launch_op(np.matmul, stream.put(A), A, out=A).result()
    assert "threading.py" not in "".join([str(caught.value), *caught.value.__notes__])


def test_kernels_run_without_the_gil(stream):
    """With no switch forced, the device thread can finish only if it gives up the GIL and gets it back."""
    heavy = plait.fuse(lambda x: np.sin(np.sin(np.sin(x))))
    x = stream.put(np.ones(1 << 23, np.float32))
    heavy(x.result())

    def caller_runs_meanwhile():
        entered, left = threading.Event(), []
        y = plait.launch_op(lambda x: (entered.set(), heavy(x), left.append(1))[1], x, out=x)
        entered.wait()
        meanwhile = not left
        y.result()
        return meanwhile

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        assert any(caller_runs_meanwhile() for _ in range(20))  # a busy system may wake the caller too late
    finally:
        sys.setswitchinterval(interval)


class Injected(Exception):
    pass


def combine(a, b, c):
    return a * 3 + b * c


def composed(a, b, c, fault):
    if fault is not None:
        raise Injected(fault)
    return fused_combine(a, b, c) ^ 0, a - b


fused_combine = plait.fuse(combine, strict=True)


@pytest.mark.parametrize("seed", range(max(2, int(os.environ.get("PLAIT_TEST_EXAMPLES", 0)) // 100)))
def test_stress_against_serial_execution(seed):
    """8 callers launch on 4 small streams, each on values that any of them has made."""
    streams = [plait.Stream(max_pending=size) for size in (1, 2, 5, 1024)]
    starts = [np.arange(5000, dtype=np.uint32) * np.uint32(k + 1) for k in range(4)]
    values = [(stream.put(start), start) for stream, start in zip(streams, starts, strict=True)]
    sound, faults, raised, counts = list(values), [], [], []

    def check(y, expected):
        if isinstance(expected, np.ndarray):
            return same(value(y), expected)
        with pytest.raises(Injected) as caught:
            y.result(PATIENCE)
        assert caught.value.args == (expected,)
        raised.append(expected)

    def synchronize(stream):
        try:
            stream.synchronize(PATIENCE)
        except Injected as error:
            raised.append(error.args[0])
            return False
        return True

    def caller(number):
        rng = random.Random(seed * 8 + number)
        for step in range(200):
            (a, a0), (b, b0) = (rng.choice((sound if rng.random() < 0.95 else values)[-20:]) for _ in "ab")
            c, how = np.uint32(rng.randrange(9)), rng.randrange(3)
            inherited = next((each for each in (a0, b0) if type(each) is str), None)
            fault = f"{number}.{step}" if how == 2 and not inherited and rng.random() < 0.15 else None
            if how == 0:
                made = [(a - b, inherited or a0 - b0)]
            elif how == 1:
                made = [(fused_combine(a, b, c), inherited or combine(a0, b0, c))]
            else:
                pair = plait.launch_op(composed, a, b, c, fault, out=(a, a), stream=rng.choice(streams))
                expected = [inherited or fault] * 2 if inherited or fault else [combine(a0, b0, c), a0 - b0]
                made = list(zip(pair, expected, strict=True))
            faults.extend([fault] * bool(fault))
            values.extend(made)
            sound.extend(each for each in made if type(each[1]) is not str)
            counts.append(1)
            if rng.random() < 0.05:
                check(*rng.choice(values))
            if rng.random() < 0.02:
                synchronize(rng.choice(streams))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(caller, range(8), timeout=PATIENCE * 2))
    finally:
        sys.setswitchinterval(interval)
    for each in streams:
        while not synchronize(each):
            pass
        each.close()
    assert len(faults) > 20 and set(raised) == set(faults)
    assert sum(each.launches for each in streams) == len(counts) == 1600
    for each in values:
        check(*each)
