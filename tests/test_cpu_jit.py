"""Compiling and loading: imports, lifetimes, threads and forks."""

import ctypes
import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from plait.cpu import jit
from plait.cpu.target import host_target

FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64)


def returning(number, optimise=True):
    text = f"define i64 @answer() {{\n  ret i64 {number}\n}}"
    return jit.load(jit.compile_object(text, host_target(), optimise=optimise), ("answer",))


def answer(loaded):
    return FUNCTION(loaded.address("answer"))()


@pytest.mark.parametrize("optimise", [True, False])
def test_libraries_with_equal_names_are_apart_and_outlive_their_neighbours(optimise):
    kept = [returning(number, optimise) for number in range(70)][::33]
    assert [answer(loaded) for loaded in kept] == [0, 33, 66]


def test_imports_are_resolved_and_a_missing_one_is_an_error():
    text = "declare i64 @given()\ndefine i64 @answer() {\n  %x = call i64 @given()\n  ret i64 %x\n}"
    obj, given = jit.compile_object(text, host_target()), FUNCTION(lambda: 42)
    assert answer(jit.load(obj, ("answer",), {"given": ctypes.cast(given, ctypes.c_void_p).value})) == 42
    with pytest.raises(RuntimeError, match="materialize"):
        jit.load(obj, ("answer",))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropped_code_is_unmapped_also_from_a_cycle():
    def is_executable(address):
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "x" in line.split()[1]]
        return any(int(low, 16) <= address < int(high, 16) for low, high in spans)

    cycle = [returning(number) for number in range(40)]
    cycle.append(cycle)
    address = cycle[0].address("answer")
    assert is_executable(address)
    del cycle
    gc.collect()
    assert not is_executable(address)


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: answer(returning(number)), range(40))) == list(range(40))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_compiles_after_a_fork_during_another_threads_compile():
    inherited, done = returning(3), threading.Event()

    def keep_compiling():
        while not done.is_set():
            returning(0)

    thread = threading.Thread(target=keep_compiling)
    thread.start()
    try:
        for _ in range(10):
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(20)
                    status = answer(returning(4)) + answer(inherited)
                finally:
                    os._exit(status)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    finally:
        done.set()
        thread.join()
