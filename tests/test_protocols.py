"""What the specifications of NumPy's protocols, DLPack and llvmlite allow the other side to do."""

import llvmlite.binding as llvm
import numpy as np
import pytest

import plait
from plait.cpu import target
from plait.driver import dlpack

X = np.arange(1.0, 5.0)


class Insistent:
    __array_priority__ = 100

    def __radd__(self, other):
        return other * 100


class Wrapping:
    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array * 100


@pytest.mark.parametrize("mixin", [Insistent, Wrapping])
@pytest.mark.parametrize(("base", "value"), [(float, 2), (list, [1, 2, 3, 4])])
def test_a_number_or_a_list_whose_class_has_a_say_in_the_result(mixin, base, value):
    kind = type("Own", (base, mixin), {"__radd__": Insistent.__radd__})

    def add(x):
        return x + kind(value)

    with pytest.warns(plait.FallbackWarning, match="type Own"):
        assert np.array_equal(plait.fuse(add)(X), add(X))
    assert np.array_equal(add(plait.tensor(X)), add(X))


def test_an_update_that_numpy_defers_gives_the_other_operands_result():
    t = plait.tensor(X.copy())
    t += Insistent()
    assert np.array_equal(t, X * 100)
    same = t
    t += 1
    assert t is same


def test_an_operand_that_declines_ufuncs_is_asked_itself():
    class Declining(list):
        __array_ufunc__ = None

        def __radd__(self, other):
            return other

    with plait.Stream("cpu") as stream:
        for x in (plait.tensor(X), stream.put(X)):
            assert x + Declining([1]) is x


@pytest.mark.parametrize("function", [np.setdiff1d, np.kron])
def test_another_librarys_array_keeps_its_functions_beside_a_tensor(function):
    class Metres:
        def __array__(self, dtype=None, copy=None):
            return X

        def __array_function__(self, function, types, args, kwargs):
            return "in metres"

    assert function(plait.tensor(X), Metres()) == "in metres"


def test_like_makes_a_tensor():
    made = np.asarray([1, 2], like=plait.tensor(X))
    assert type(made) is plait.Tensor and made.tolist() == [1, 2]


def test_an_unknown_version_of_the_array_api_is_refused():
    with pytest.raises(ValueError, match="1999"):
        plait.fuse(lambda x: x.__array_namespace__(api_version="1999").abs(x), strict=True)(X)


class Producer:
    def __init__(self, device=dlpack.HOST):
        self.capsule, self.device = X.__dlpack__(max_version=(1, 0)), device
        address = dlpack._capsule_pointer(self.capsule, b"dltensor_versioned")
        self.managed = dlpack._Versioned.from_address(address)
        self.managed.tensor.device[0] = device

    def __dlpack__(self, **options):
        return self.capsule

    def __dlpack_device__(self):
        return self.device, 0


def test_a_capsule_of_another_major_version_is_not_read():
    producer = Producer()
    producer.managed.version[0] = 2
    with pytest.raises(BufferError, match="DLPack 2"):
        plait.tensor(producer)
    producer.managed.version[:] = 1, 99
    assert np.array_equal(plait.tensor(producer), X)


def test_a_capsule_that_was_consumed_is_not_read():
    producer = Producer()
    first = plait.tensor(producer)
    with pytest.raises(BufferError, match="used_dltensor"):
        plait.tensor(producer)
    assert np.array_equal(first, X)


def test_a_tensor_of_pinned_memory_names_the_device_of_its_capsule():
    t = plait.tensor(Producer(device=3))
    capsule = t.__dlpack__(max_version=(1, 0), dl_device=t.__dlpack_device__())
    assert tuple(dlpack.opened(capsule)[0].device) == t.__dlpack_device__() and t.device == "cpu"
    assert np.array_equal(t + 1, X + 1)


def test_an_unknown_processor_is_not_taken_for_arm(monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "powerpc64le-unknown-linux-gnu")
    with pytest.raises(plait.DeviceError, match="this machine is powerpc64le"):
        target._host.__wrapped__(None)


def test_without_a_list_of_features_none_is_inferred_from_the_processors_name(monkeypatch):
    def fail():
        raise RuntimeError("failed to get host cpu features")

    monkeypatch.setattr(llvm, "get_process_triple", lambda: target.SSE4.triple)
    monkeypatch.setattr(llvm, "get_host_cpu_features", fail)
    assert target._host.__wrapped__(None) == target.SSE4
