"""Streams at the interpreter's exit, across a fork, and under real signals."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from handmade import python

START = """
import os, signal, sys, threading, time, warnings
import numpy as np
import plait
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork in a process with threads
stream = plait.Stream()
x = stream.put(np.ones(3))
def later(function, *args):
    return plait.launch_op(function, *args, out=(), stream=stream)
"""


def run(script):
    command = [sys.executable, "-c", START + textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def quiet(script):
    return python(START + textwrap.dedent(script))


def test_exit_drains_every_stream_even_if_it_must_compile():
    script = """
        import tempfile
        later(time.sleep, 0.2)
        y = np.tanh(plait.Stream().put(np.zeros(3)) + plait.launch_op(lambda x: x, x, out=x) - 1) + 2
        later(lambda y: print(y.tolist()), y)
    """
    assert quiet(script) == "[2.0, 2.0, 2.0]\n"


def test_exit_prints_the_exceptions_that_nobody_raised():
    done = run("""
        seen = plait.launch_op(lambda: {}["seen"], out=x, stream=stream)
        later(lambda: time.sleep(0.1) or 1 / 0)
        try:
            seen.result()
        except KeyError:
            sys.exit(3)
    """)
    assert done.returncode == 3
    assert done.stderr.count("never raised") == 1 and "ZeroDivisionError" in done.stderr


def test_exit_handlers_and_other_threads_may_still_launch():
    script = """
        import atexit
        atexit.register(later, print, "handler")
        threading.Thread(target=lambda: time.sleep(0.1) or later(print, "thread")).start()
    """
    assert quiet(script) == "thread\nhandler\n"


def test_one_ctrl_c_ends_an_exit_that_would_never_drain():
    done = run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        def stuck():
            while not stream._worker._waiting:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1000)
        later(stuck)
    """)
    assert "KeyboardInterrupt" in done.stderr


def test_a_signal_handler_may_interrupt_or_launch_at_any_point():
    script = """
        class Interrupt(BaseException):
            pass
        small, ran, armed, ticks = plait.Stream(max_pending=2), [], False, 0
        def note():
            plait.launch_op(ran.append, 1, out=(), stream=small)
        def handler(*_):
            global armed, ticks
            if armed:
                armed, ticks = False, ticks + 1
                if ticks % 2:
                    raise Interrupt
                note()
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        while ticks < 2000:
            try:
                armed = True
                note(), note(), note(), small.synchronize()
                armed = False
            except Interrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        small.close()
        print(len(ran) == small.launches)
    """
    assert quiet(script) == "True\n"


def test_fork_with_work_queued():
    script = """
        gate, done = threading.Event(), x + 1
        done.result()
        later(lambda: 1 / 0)
        later(lambda: gate.wait() and print("once"))
        pending = x + 2
        if (child := os.fork()) == 0:
            for y in (pending, pending + 1):
                try:
                    y.result()
                except plait.LaunchError as error:
                    print("forked" in str(error))
            print((done * 2).result().tolist(), (plait.Stream().put(1) + 1).result().item())
            stream.close()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        gate.set()
        print(pending.result().tolist())
        try:
            stream.close()
        except ZeroDivisionError:
            print("the parent's")
    """
    assert quiet(script) == "True\nTrue\n[4.0, 4.0, 4.0] 2\nonce\n[3.0, 3.0, 3.0]\nthe parent's\n"


def test_forks_while_the_device_thread_compiles_and_computes():
    script = """
        big = stream.put(np.ones(1 << 18))
        for k in range(6):
            step = plait.fuse(lambda x: np.sin(x) * 0 + x[::k + 1].max())
            y = step(big)
            time.sleep(0.006 * k)
            if (child := os.fork()) == 0:
                os._exit(int(step(big).result(100).numpy()[0] != 1))
            assert os.waitpid(child, 0)[1] == 0 and y.result().numpy()[0] == 1
    """
    quiet(script)


def test_fork_from_a_launch():
    script = """
        def forking(x):
            if (child := os.fork()) == 0:
                os._exit(int((plait.Stream().put(x) + 1).result().sum()))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        later(forking, x)
    """
    assert quiet(script) == "6\n"


def test_a_child_of_multiprocessing_drains_too():
    script = """
        import multiprocessing
        def work():
            later(lambda: time.sleep(0.1) or print("child", flush=True))
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join()
    """
    assert quiet(script) == "child\n"


@pytest.mark.parametrize("example", sorted((Path(__file__).parents[1] / "examples").glob("overlap*.py")))
def test_the_example_runs(example):
    command = [sys.executable, example, "--batches", "4", "--rows", "32"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "the same result" in done.stdout, done.stderr
