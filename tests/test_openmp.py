"""Beside PyTorch, loops run on its OpenMP team. Each test has a process of its own, or one for a few."""

import sys

import pytest
from handmade import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
pytest.importorskip("torch")

PRELUDE = """
    import ctypes, os, signal, threading, warnings
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np

    warnings.simplefilter("ignore", DeprecationWarning)  # of forks in a process with threads
    signal.alarm(100)
    LARGE = np.zeros(5000)

    def crew(count, action=lambda: None):
        '''The threads of a loop that cannot end until `count` of them are in it.'''
        from handmade import calling
        everyone, seen = threading.Barrier(count, timeout=30), {}

        def visit(context, i, worker):
            if worker not in seen:
                seen[worker] = threading.get_native_id()
                action()
                everyone.wait()

        calling(visit, 64, inputs=1)(LARGE)
        assert sorted(seen) == list(range(count)), seen
        return set(seen.values())

    def tally(count=1000):
        from handmade import TALLY, elementwise
        visits = np.zeros(count, np.int64)
        assert (elementwise(TALLY, count)(visits)[0] > 0).all() and (visits == 1).all()

    def in_region(action):
        '''What `action` gives on each thread of a region that is not Plait's.'''
        results = []
        body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: results.append(action()))
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).GOMP_parallel(body, None, 0, 0)
        return results

    def forked(action):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            action()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
"""


def beside_torch(script, **variables):
    return python(PRELUDE + script, PLAIT_OPENMP="", OMP_WAIT_POLICY="passive", **variables)


def test_pytorch_that_comes_after_the_first_call_takes_over():
    beside_torch("""
    import plait
    from handmade import HALVE, elementwise, worker_states
    from plait.runtime import threads

    plait.set_num_threads(4)
    crew(4)
    assert len(worker_states()) == 3
    import torch

    for count in 3, 1, 2, 4:
        torch.set_num_threads(count)
        assert crew(count) == set(in_region(threading.get_native_id))
        assert threads.num_threads() == threads.workers() == count and worker_states() == []
        for length in 1, 2, 5, 127, 100_003:
            tally(length)

    # A lower cap of our own leaves the team whole.
    team = crew(4)
    plait.set_num_threads(2)
    assert crew(2) < team == set(in_region(threading.get_native_id))
    plait.set_num_threads(8)

    x = np.random.default_rng(0).standard_normal((1001, 517), np.float32)
    fused, results = plait.fuse(lambda x: (x - x.sum(0)) / x.sum(), strict=True), set()
    for count in 1, 2, 5, 3:
        torch.set_num_threads(count)
        results.add(fused(x).tobytes())
    assert len(results) == 1

    # The team computes in the caller's floating-point mode, and then has its own again.
    least, halves = 5e-324, []
    assert torch.set_flush_denormal(True)
    crew(3, lambda: halves.append(np.float64(least * 2).view(np.int64)))
    torch.set_flush_denormal(False)
    assert halves == [0] * 3
    assert in_region(lambda: least * 2) == [1e-323] * 3

    # Inside a region a thread works alone. Another Python thread has a team of the same size.
    assert in_region(lambda: crew(1) == {threading.get_native_id()}) == [True] * 3
    with ThreadPoolExecutor(4) as executor:
        executor.submit(crew, 3).result()
        list(executor.map(tally, range(1, 9000, 50)))
    assert worker_states() == []

    # PyTorch too still works in the child of a fork, although it was Plait that last woke the team.
    def compute():
        assert crew(3) == set(in_region(threading.get_native_id))
        assert torch.ones(1_000_000).sum() == 1_000_000

    crew(3)
    forked(lambda: (compute(), forked(compute)))
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lambda: (crew(3), forked(compute))).result()
    compute()

    run, running = elementwise(HALVE, x.size, dtype="float64"), threading.Event()
    wide = x.astype("f8")

    def forever():
        while run(wide):
            running.set()

    threading.Thread(target=forever, daemon=True).start()  # the interpreter exits all the same
    running.wait()
    """)


def test_a_team_that_is_smaller_than_promised_and_one_that_a_fork_has_lost():
    script = """
    import torch
    torch.set_num_threads(4)
    assert len(in_region(threading.get_native_id)) == 2

    def compute_on_own_threads():
        from handmade import worker_states
        crew(4)
        assert len(worker_states()) == 3
        torch.set_num_threads(1)  # as the workers of a DataLoader do
        crew(1)
        forked(tally)

    forked(compute_on_own_threads)  # Plait is first imported in the child
    from handmade import worker_states
    forked(compute_on_own_threads)
    crew(2)
    for length in 2, 3, 4, 5, 100_003:
        tally(length)
    assert worker_states() == []

    os.environ["PLAIT_OPENMP"] = "0"
    import plait
    plait.set_num_threads(5)
    crew(5)
    assert len(worker_states()) == 4
    """
    beside_torch(script, OMP_THREAD_LIMIT="2")
