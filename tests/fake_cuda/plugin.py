"""Loads the stand-in before anything else, and fails each test in which it saw something wrong."""

import gc

import pytest

from fake_cuda import libraries
from fake_cuda.driver import TOTAL_BYTES, Driver

DRIVER = Driver()
DRIVER.install()
libraries.install(DRIVER)


@pytest.fixture(autouse=True)
def driver():
    DRIVER.calls.clear()
    yield DRIVER
    DRIVER.failing, DRIVER.registers, DRIVER.capacity = lambda name: None, None, TOTAL_BYTES
    DRIVER.running.set()
    gc.collect(1)
    violations, DRIVER.machine.violations = DRIVER.machine.violations, []
    assert not violations, "\n".join(violations[:5])
    assert not DRIVER.contexts, "a context was left current"
