import ctypes
import ctypes.util
import os
import platform
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from handmade import HALVE, HEAVY, MEASURE, TALLY, calling, code, elementwise, python, worker_states

import plait
from plait.runtime import cores, native, threads
from plait.runtime.launch import runner
from plait.runtime.plan import Launch, Plan

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PATIENCE = 60  # seconds after which a test that would hang fails instead


@pytest.fixture(autouse=True)
def _restore_the_pools_size():
    before = threads._chosen
    yield
    threads._chosen = before
    threads.connect()


def check_tally(count, cost=HEAVY):
    visits = np.zeros(count, np.int64)
    (margins,) = elementwise(TALLY, count, cost)(visits)
    assert (visits == 1).all()
    assert (margins > 0).all()


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 22])
def test_every_iteration_runs_once(workers):
    plait.set_num_threads(workers)
    for count in (1, 2, 3, 5, 21, 23, 127, 1409, 100_003):
        for cost in (0, 1, 900, HEAVY, 2**63 - 1):
            check_tally(count, cost)


def test_a_loop_may_have_more_iterations_than_32_bits_count():
    plait.set_num_threads(3)
    count = 2**45 + 5
    total = np.zeros(1, np.int64)
    runner(Plan(1, (), (Launch(code(MEASURE), (0,), (count, 1, 0)),), ()))(total)
    assert total[0] == count


def test_all_workers_take_part_and_each_starts_on_its_own_range():
    plait.set_num_threads(7)
    everyone = threading.Barrier(7, timeout=PATIENCE)
    firsts, owners = {}, {}

    def visit(context, i, worker):
        owners.setdefault(worker, set()).add(threading.get_native_id())
        if firsts.setdefault(worker, i) == i:
            everyone.wait()

    calling(visit, 70)()
    assert firsts == {worker: 10 * worker for worker in range(7)}
    assert owners[0] == {threading.get_native_id()}
    assert len(set().union(*owners.values())) == 7


def test_a_stalled_worker_holds_up_only_what_it_has_claimed():
    plait.set_num_threads(2)
    stalled, rest_done = threading.Event(), threading.Event()
    done = {}

    def visit(context, i, worker):
        if worker == 0:
            stalled.wait(PATIENCE)
            done[i] = worker
            if len(done) == 56:
                rest_done.set()
        else:
            stalled.set()
            rest_done.wait(PATIENCE)
            done[i] = worker

    calling(visit, 64)()
    assert [done[i] for i in range(64)] == [0] * 32 + [1] * 8 + [0] * 24


def test_a_launch_does_not_wait_for_another_threads_launch():
    plait.set_num_threads(3)
    inside, other_done = threading.Event(), threading.Event()

    def hold(context, i, worker):
        inside.set()
        other_done.wait()

    with ThreadPoolExecutor(2) as executor:
        executor.submit(calling(hold, 3))
        try:
            assert inside.wait(PATIENCE)
            executor.submit(check_tally, 1000).result(PATIENCE)
        finally:
            other_done.set()


@pytest.mark.parametrize(("workers", "expected"), [(2, 1), (3, 1), (5, 3)])
def test_other_callers_count_against_the_pool(workers, expected):
    plait.set_num_threads(workers)
    inside, done = threading.Barrier(3, timeout=PATIENCE), threading.Event()
    everyone, seats = threading.Barrier(expected, timeout=PATIENCE), set()

    def visit(context, i, worker):
        if worker not in seats:
            seats.add(worker)
            everyone.wait()
        time.sleep(0.0005)  # any other worker would get its turn

    with ThreadPoolExecutor(2) as executor:
        for _ in range(2):
            executor.submit(calling(lambda *_: (inside.wait(), done.wait()), 1))
        try:
            inside.wait()
            calling(visit, 64)()
        finally:
            done.set()
    assert seats == set(range(expected))
    assert threads._callers.value == 0


def test_threadpoolctl_lists_and_limits_the_pool(monkeypatch):
    def listed():
        (info,) = [info for info in threadpoolctl.threadpool_info() if info["user_api"] == "plait"]
        assert info["version"] == plait.__version__
        return info["num_threads"]

    def in_a_launch():
        return elementwise(TALLY, 1)(np.zeros(1, np.int64))[0][0]

    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setenv("PLAIT_NUM_THREADS", "5")
    with threadpoolctl.threadpool_limits(3):
        assert listed() == in_a_launch() == 3
        with threadpoolctl.threadpool_limits(1, user_api="plait"):
            assert listed() == in_a_launch() == 1
        with threadpoolctl.threadpool_limits(1, user_api="blas"):
            assert listed() == in_a_launch() == 3
    assert listed() == in_a_launch() == 5
    monkeypatch.setenv("PLAIT_NUM_THREADS", "6")  # no number is left pinned
    assert threads.explained() == (6, "PLAIT_NUM_THREADS")


@pytest.mark.parametrize(
    ("text", "expected"), [("1", 1), (" 3,2", 3), ("64", 6), ("0", 6), ("", 6), ("many", 6), ("-1", 6)]
)
def test_openmps_variable_limits_the_pool(text, expected, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(cores, "available", lambda: 6)
    monkeypatch.setattr(threads, "_OMP_NUM_THREADS", text)
    assert threads.num_threads() == expected
    monkeypatch.setenv("PLAIT_NUM_THREADS", "7")
    assert threads.num_threads() == 7


def test_openmps_variable_is_read_at_the_import():
    script = """
    import os
    from plait.runtime import cores, threads

    cores.available, os.environ["OMP_NUM_THREADS"] = lambda: 6, "1"
    print(threads.explained())
    """
    assert python(script, OMP_NUM_THREADS="3") == "(3, 'OMP_NUM_THREADS')\n"


def test_many_threads_launch_while_the_size_changes():
    def launch(seed):
        generator = np.random.default_rng(seed)
        for _ in range(300):
            plait.set_num_threads(generator.integers(1, 9))
            check_tally(int(generator.integers(1, 3000)), int(generator.choice([20, 500, HEAVY])))

    with ThreadPoolExecutor(5) as executor:
        list(executor.map(launch, range(5)))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "function", [softmax, np.sum, lambda x: x.sum(axis=0), lambda x: (x - x.mean(0)) / x.std(0)]
)
def test_the_number_of_threads_changes_no_bit(function):
    x = np.random.default_rng(0).standard_normal((3001, 517), np.float32)
    fused = plait.fuse(lambda x: function(x), strict=True)
    results = set()
    for workers in (1, 2, 3, 8, 1):
        plait.set_num_threads(workers)
        results.add(fused(x).tobytes())
    assert len(results) == 1


def test_workers_round_as_the_caller_does():
    plait.set_num_threads(4)
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    everyone = threading.Barrier(4, timeout=PATIENCE)
    least, halves = 5e-324, []

    def halve(context, i, worker):
        halves.append(least * 0.5)
        everyone.wait()

    run = calling(halve, 4)
    run()
    library.fesetround(upward)
    try:
        run()
    finally:
        library.fesetround(0)
    run()
    assert halves == [0.0] * 4 + [least] * 4 + [0.0] * 4


def test_workers_flush_to_zero_when_the_caller_does():
    torch = pytest.importorskip("torch")
    plait.set_num_threads(4)
    x = np.full(2_000_000, 1e-310)
    run = elementwise(HALVE, x.size, dtype="float64")
    assert run(x)[0].view(np.int64).all()
    assert torch.set_flush_denormal(True)
    try:
        assert not any(run(x)[0].view(np.int64).any() for _ in range(5))
    finally:
        torch.set_flush_denormal(False)
    assert run(x)[0].view(np.int64).all()


@linux
def test_idle_workers_sleep():
    plait.set_num_threads(3)
    check_tally(1000)
    deadline = time.monotonic() + PATIENCE
    while set(worker_states()) != {"S"}:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (0, ValueError),
        (-2, ValueError),
        (2.0, TypeError),
        ("2", TypeError),
        (None, TypeError),
        (True, TypeError),
    ],
)
def test_bad_sizes_are_refused(value, error):
    plait.set_num_threads(3)
    with pytest.raises(error, match="number of threads"):
        plait.set_num_threads(value)
    assert threads.num_threads() == 3


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "²"])
def test_a_bad_variable_is_refused(text, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setenv("PLAIT_NUM_THREADS", text)
    with pytest.raises(ValueError, match="PLAIT_NUM_THREADS must be"):
        threads.num_threads()


PRELUDE = """
    import os, signal, sys, threading, warnings
    import numpy as np
    import plait
    from handmade import INCREMENT, calling, elementwise, worker_states

    def compute(count=1000, cost=1_000_000):
        x = np.arange(count)
        (y,) = elementwise(INCREMENT, count, cost)(x)
        assert (y == x + 1).all()
        return y

    def fork_and_compute():
        if (child := os.fork()) == 0:
            signal.alarm(60)
            everyone = threading.Barrier(3)
            calling(lambda *_: everyone.wait(), 3)()
            compute(100_000)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
"""


@linux
def test_threads_start_only_when_a_launch_can_use_them():
    script = """
    print(len(os.listdir("/proc/self/task")))
    for count, cost in (1000, 1), (1, 10**9), (3, 10**9), (1000, 10**9):
        compute(count, cost)
        print(len(worker_states()))
    plait.set_num_threads(10**30)
    compute()
    print(len(worker_states()))
    """
    assert python(PRELUDE + script, PLAIT_NUM_THREADS="5").split() == ["1", "0", "0", "2", "4", "255"]


@linux
def test_the_pool_obeys_cpu_affinity():
    script = """
    compute(cost=1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    compute()
    print(len(worker_states()))
    """
    assert python(PRELUDE + script) == "0\n"


@linux
def test_a_thread_leaves_a_core_if_it_may_and_keeps_its_affinity():
    text = native.source(("linux.ll",), {}).replace("define internal", "define")
    loaded = native.load(text, ("core", "leave_core"), {})
    core = native.c_function(loaded.address("core"), ctypes.c_int32)
    leave = native.c_function(loaded.address("leave_core"), None, ctypes.c_int32)

    def moves(cores):
        os.sched_setaffinity(0, cores)
        leave(before := core())
        moved = core() != before
        assert os.sched_getaffinity(0) == cores
        return moved

    allowed = os.sched_getaffinity(0)
    with ThreadPoolExecutor(1) as thread:
        assert (sum(thread.map(moves, [allowed] * 20)) > 10) == (len(allowed) > 1)
        assert not thread.submit(moves, {min(allowed)}).result()


@linux
def test_kernels_run_when_no_thread_can_start():
    script = """
    import resource
    plait.set_num_threads(2)
    compute()
    plait.set_num_threads(50)
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (4 << 20),) * 2)  # too little for another stack
    compute()
    print(len(worker_states()))
    """
    assert python(PRELUDE + script) == "1\n"


def test_fork_after_the_pool_has_run_gives_no_warning():
    script = """
    warnings.simplefilter("always")
    kept = compute(100_000)
    for _ in range(3):
        fork_and_compute()
        compute()
    """
    python(PRELUDE + script, PLAIT_NUM_THREADS="3")


def test_fork_from_another_thread_in_the_middle_of_a_launch():
    script = """
    warnings.simplefilter("ignore", DeprecationWarning)  # This process does have threads of its own.
    everyone, forked = threading.Barrier(4), threading.Event()

    def hold(*_):
        everyone.wait()
        forked.wait()

    def fork():
        everyone.wait()
        try:
            fork_and_compute()
        finally:
            forked.set()

    threading.Thread(target=fork).start()
    calling(hold, 3)()
    compute()
    """
    python(PRELUDE + script, PLAIT_NUM_THREADS="3")


def test_forks_race_with_launches():
    script = """
    warnings.simplefilter("ignore", DeprecationWarning)
    stop = threading.Event()

    def launch():
        while not stop.is_set():
            compute(5000)

    for _ in range(2):
        threading.Thread(target=launch).start()
    try:
        for _ in range(20):
            fork_and_compute()
    finally:
        stop.set()
    """
    python(PRELUDE + script, PLAIT_NUM_THREADS="3")


def test_the_interpreter_exits_while_a_daemon_thread_computes():
    script = """
    x = np.arange(1_000_000)
    run = elementwise(INCREMENT, x.size)
    sys.kept_to_the_end = run(x)
    running = threading.Event()

    def forever():
        while run(x):
            running.set()

    threading.Thread(target=forever, daemon=True).start()
    running.wait()
    """
    python(PRELUDE + script, PLAIT_NUM_THREADS="3")


def test_ctrl_c_interrupts_launches_and_the_pool_goes_on():
    script = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    x = np.arange(1_000_000)
    run = elementwise(INCREMENT, x.size)
    run(x)
    for _ in range(10):
        try:
            threading.Timer(0.003, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                run(x)
        except KeyboardInterrupt:
            assert (run(x)[0] == x + 1).all()
    """
    python(PRELUDE + script, PLAIT_NUM_THREADS="3")


def test_ctrl_c_while_the_pool_starts_is_not_lost(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    check_tally(1)
    wanted = threads._ready.value + 1
    plait.set_num_threads(wanted)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threads, "_start_workers", interrupted)
        check_tally(1000)
    check_tally(1000)
    assert threads._ready.value == wanted


@pytest.mark.parametrize(
    ("cgroup", "mount", "files", "expected"),
    [
        ("0::/a/b", "/ {} rw - cgroup2 none rw", {"a/b/cpu.max": "250000 100000"}, [3]),
        ("0::/a/b", "/ {} rw - cgroup2 none rw", {"a/b/cpu.max": "max 1000", "a/cpu.max": "10 1000"}, [1]),
        ("0::/", "/ {} rw shared:4 - cgroup2 none rw", {"cpu.max": "400000 100000"}, [4]),
        ("0::/a", "/ {} rw - cgroup2 none rw", {"a/cpu.max": "nonsense", "b/cpu.max": "1 1"}, []),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/docker/1\n0::/",
            "/docker/1 {} ro - cgroup cgroup rw,cpu,cpuacct",
            {"cpu.cfs_quota_us": "200000", "cpu.cfs_period_us": "100000"},
            [2],
        ),
        (
            "1:cpu:/a",
            "/ {} rw - cgroup cgroup rw,cpu",
            {"a/cpu.cfs_quota_us": "-1", "a/cpu.cfs_period_us": "100000"},
            [],
        ),
        ("", "", {}, []),
    ],
)
def test_cgroup_quotas_are_found(cgroup, mount, files, expected, tmp_path):
    groups = tmp_path / "control groups"
    (tmp_path / "cgroup").write_text(cgroup + "\n")
    (tmp_path / "mountinfo").write_text(
        "36 27 0:32 " + mount.format(str(groups).replace(" ", r"\040")) + "\n"
    )
    for name, text in files.items():
        (groups / name).parent.mkdir(parents=True, exist_ok=True)
        (groups / name).write_text(text + "\n")
    assert list(cores.quotas(tmp_path)) == expected


def test_the_default_size_is_the_least_of_affinity_and_quotas(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    for quotas, expected in (([], 6), ([9], 6), ([5, 4], 4)):
        monkeypatch.setattr(cores, "quotas", lambda _, quotas=quotas: quotas)
        assert threads.num_threads() == expected
