"""Random kernels give the same bits compiled as they do eagerly, and touch nothing outside their arrays."""

import os

import numpy as np
import pytest
from random_kernels import Writer

import plait
import plait.lang as pl

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", "120")) // 8


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_kernel(seed):
    writer, scope = Writer(seed), {"np": np, "pl": pl, "plait": plait}
    print(writer.text)
    exec(writer.text, scope)
    for targets in (("cpu", "sim"), ("cpu",)):
        arrays = writer.arrays()
        expected = scope["kernel"].on("eager")(*arrays())
        for target in targets:
            for found, wanted in zip(scope["kernel"].on(target)(*arrays()), expected, strict=True):
                np.testing.assert_array_equal(found, wanted, err_msg=target)
