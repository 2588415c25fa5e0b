"""Each mistake gets the user's line and a remedy, and the very same error on every target."""

import inspect
import math
import threading

import numpy as np
import pytest
from kernel_helpers import add, gemm
from targets import TARGETS

import plait
import plait.lang as pl
from plait import RaceError, ScheduleError, ShapeError, TraceError

MISTAKES = []


def mistake(kind, text):
    """The error must point at the line that is marked `# here`."""

    def register(function):
        MISTAKES.append(pytest.param(function, kind, text, id=function.__name__))

    return register


def tile(x, n=4):
    return pl.load(x, (0,), (n,))


@mistake(TraceError, r"carried value 1 \(`acc`\) of the for_loop changes its shape from \(4,\) to \(2,\)\n")
def carried_shape(x, y):
    @pl.for_loop(3, init_args=[0, tile(x)])  # here
    def loop(i, count, acc):
        return count + 1, acc[:2]


@mistake(TraceError, r"carried value 0 \(`acc`\) of the for_loop changes its dtype from float64 to float32\n")
def carried_dtype_without_a_trip(x, y):
    @pl.for_loop(x.shape[0] - 99, init_args=[0.0])  # here
    def loop(i, acc):
        return acc + tile(x).sum()


@mistake(TraceError, "value 0 .* while_loop changes its dtype from int64 to float64")
def carried_by_while(x, y):
    pl.while_loop(lambda n: n > 1, lambda n: n / 2, [x.shape[0]])  # here


@mistake(TraceError, "carries 2 values, but its body returns 0")
def no_return(x, y):
    @pl.for_loop(3, init_args=[0, 1])  # here
    def loop(i, a, b):
        pass


@mistake(TypeError, "must be a function that takes 2 arguments")
def no_parameter(x, y):
    @pl.for_loop(3, init_args=[0])  # here
    def loop(i):
        return 1


@mistake(TraceError, "a value escapes its region: it was made inside the for_loop at test_kernel")
def escapes_a_loop(x, y):
    total = tile(x)

    @pl.for_loop(3)
    def loop(i):
        nonlocal total
        total = total + 1

    pl.store(y, (0,), total)  # here


@mistake(TraceError, "a value escapes its region")
def the_index_escapes(x, y):
    kept = []
    pl.for_loop(3)(lambda i: kept.append(i))
    pl.load(x, (kept[0] + 1,), ())  # here


@mistake(TraceError, "escapes its region: it was made inside the cond")
def escapes_to_the_other_branch(x, y):
    kept = []
    pl.cond(
        x.shape[0] > 0,
        lambda: kept.append(tile(x)),
        lambda: pl.store(y, (0,), kept[0]),  # here
    )


@mistake(TraceError, "a buffer escapes its region")
def scratch_escapes(x, y):
    kept = []
    pl.for_loop(1)(lambda i: kept.append(pl.alloc(4, "float32")))
    pl.store(kept[0], (0,), 1)  # here


@mistake(TraceError, r"(?s)`if`.* known only at run time.*pl\.cond")
def python_if(x, y):
    if pl.program_id(0) == 0:  # here
        pass


@mistake(TraceError, "`min`")
def python_min(x, y):
    min(x.shape[0], 4)  # here


@mistake(TraceError, r"(?s)`range`.* known only at run time.*pl\.for_loop")
def python_range(x, y):
    for _ in range(x.shape[0]):  # here
        pass


@mistake(TraceError, "shape must be constant")
def run_time_shape(x, y):
    pl.load(x, (0,), x.shape)  # here


@mistake(TraceError, "shape must be constant")
def run_time_arange(x, y):
    pl.arange(pl.num_programs(0))  # here


@mistake(TraceError, "shape and axes must be constant")
def run_time_reshape(x, y):
    tile(x).reshape(x.shape[0], -1)  # here


@mistake(TraceError, "the length of this slice is known only at run time")
def run_time_slice(x, y):
    tile(x)[: pl.program_id(0)]  # here


@mistake(TraceError, "the length of this slice is known only at run time")
def run_time_slice_whose_branch_is_not_taken(x, y):
    pl.cond(x.shape[0] < 0, lambda: tile(x)[pl.program_id(0) : x.shape[0]].sum())  # here


@mistake(IndexError, "an index is outside axis 0 of a tile, whose extent is 4")
def index_after_a_tile(x, y):
    tile(x)[x.shape[0]]  # here


@mistake(IndexError, "an index is outside axis 1 of a tile")
def index_before_a_tile(x, y):
    tile(x)[None][..., -1 - x.shape[0]]  # here


@mistake(IndexError, "an index is outside")
def index_that_int64_would_wrap(x, y):
    tile(x)[pl.constant((), "uint64", 2**64 - 1)]  # here


@mistake(IndexError, "a slice reaches outside axis 0")
def slice_beyond_a_tile(x, y):
    tile(x)[x.shape[0] - 1 : x.shape[0] + 1]  # here


@mistake(TypeError, "an index must be an integer")
def float_index_of_a_tile(x, y):
    tile(x)[tile(x)[0]]  # here


@mistake(TraceError, r"(?s)indexed with an array.*pl\.gather")
def tile_as_index(x, y):
    tile(x)[pl.arange(2)]  # here


@mistake(TraceError, "escapes its region")
def escapes_without_a_trip(x, y):
    seen = []
    pl.for_loop(x.shape[0] - 4)(lambda i: seen.append(i))
    pl.store(y, (0,), seen[0])  # here


@mistake(TraceError, "a look-up in a set or a dict")
def run_time_key(x, y):
    pl.store(y, (0,), float(pl.program_id(0) in {0, 1}))  # here


@mistake(TypeError, r"take loop\[0\]")
def stores_a_whole_loop(x, y):
    pl.store(y, (0,), pl.for_loop(2, init_args=[0])(lambda i, total: total + i))  # here


@mistake(ShapeError, "does not fit in 64 bits")
def huge_bound(x, y):
    pl.for_loop(10**30)  # here


@mistake(TraceError, "stores to `x`, which is an input")
def store_to_an_input_in_a_branch_not_taken(x, y):
    pl.cond(x.shape[0] < 0, lambda: pl.store(x, (0,), 1))  # here


@mistake(TraceError, "stores to `x`")
def scatter_to_an_input(x, y):
    pl.scatter(x, (pl.arange(2),), 1, add=True)  # here


@mistake(ShapeError, "step of a for_loop is zero")
def zero_step(x, y):
    pl.for_loop(0, 4, 0)  # here


@mistake(ShapeError, "step of a for_loop is zero")
def zero_step_at_run_time(x, y):
    pl.for_loop(0, 4, x.shape[0] // 100)(lambda i: pl.store(y, (i,), 1))  # here


@mistake(ShapeError, "negative integer powers")
def negative_power_at_run_time(x, y):
    pl.arange(2) ** -x.shape[0]  # here


@mistake(ShapeError, r"a tile of float32\[4194305\] is too large")
def large_tile(x, y):
    pl.load(x, (0,), (2**22 + 1,))  # here


@mistake(ShapeError, "too large")
def large_result(x, y):
    tile(x, 4096)[:, None] * tile(x, 4096)  # here


@mistake(ShapeError, "a buffer of float64.* is too large")
def large_scratch(x, y):
    pl.alloc((2**40, 2**40), "float64")  # here


@mistake(TraceError, r"differs in dtype between branches: float32\[4\] and int64\[4\]")
def branches_differ(x, y):
    pl.cond(x.shape[0] > 0, lambda: tile(x), lambda: pl.arange(4))  # here


@mistake(TraceError, "return 1 and 0 values")
def a_branch_is_missing(x, y):
    pl.cond(x.shape[0] < 0, lambda: tile(x))  # here


@mistake(ShapeError, "predicate must be a scalar")
def tile_as_predicate(x, y):
    pl.cond(tile(x) > 0, lambda: None)  # here


@mistake(TypeError, "stop must be an integer, but is float64")
def float_bound(x, y):
    pl.for_loop(x.shape[0] / 2)  # here


@mistake(TypeError, "an index must be an integer")
def float_index(x, y):
    pl.gather(x, (tile(x),))  # here


@mistake(ShapeError, "`x` has 1 axes, but the index has 2")
def long_index(x, y):
    pl.load(x, (0, 0), (4,))  # here


@mistake(ShapeError, r"(?s)scalar offsets.*pl\.gather")
def tile_as_offset(x, y):
    pl.load(x, (pl.arange(4),), (4,))  # here


@mistake(ShapeError, "more axes than `y`")
def deep_tile(x, y):
    pl.store(y, (0,), tile(x)[None])  # here


@mistake(ShapeError, r"the mask has shape \(3,\)")
def mask_shape(x, y):
    pl.store(y, (0,), tile(x), mask=pl.arange(3) > 0)  # here


@mistake(TypeError, "a mask must be bool")
def mask_dtype(x, y):
    pl.load(x, (0,), (4,), mask=pl.arange(4))  # here


@mistake(TypeError, "is float32, which cannot be cast to `counts`'s int32 under the rule 'same_kind'")
def lossy_store(x, y):
    counts = pl.alloc(4, "int32")
    pl.store(counts, (0,), tile(x))  # here


@mistake(TypeError, "`fill` is float64, which cannot be cast")
def lossy_fill(x, y):
    pl.load(pl.alloc(4, "int32"), (9,), (4,), fill=-np.inf)  # here


@mistake(ShapeError, r"pl.dot takes .* got float32\[4, 1\] and float32\[4, 1\]")
def dot_shapes(x, y):
    pl.dot(tile(x)[:, None], tile(x)[:, None])  # here


@mistake(ShapeError, "the grid has no axis 1")
def grid_axis(x, y):
    pl.program_id(1)  # here


@mistake(TraceError, "immutable")
def assigns_to_a_tile(x, y):
    tile(x)[0] = 1  # here


@mistake(TraceError, "immutable")
def adds_into_a_real_array(x, y):
    total = np.zeros(4, "float32")
    total += tile(x)  # here


@mistake(TypeError, r"(?s)`x` is a buffer.*pl\.load")
def indexes_a_buffer(x, y):
    x[0]  # here


@mistake(TypeError, "`x` is a buffer")
def adds_a_buffer(x, y):
    tile(x) + x  # here


@mistake(TraceError, "no form for tiles")
def sorts(x, y):
    np.sort(tile(x))  # here


@mistake(TraceError, "`add` is called inside another kernel")
def calls_a_kernel(x, y):
    add(x, x)  # here


@mistake(ScheduleError, "cannot have 0 stages")
def no_stages(x, y):
    pl.for_loop(3, stages=0)  # here


@pytest.mark.parametrize(("function", "kind", "text"), MISTAKES)
def test_mistake(function, kind, text):
    lines, first = inspect.getsourcelines(function)
    marked = first + next(k for k, line in enumerate(lines) if line.endswith("# here\n"))
    kernel, errors, y = plait.kernel("(n)->(n)")(function), set(), np.zeros(4, "float32")
    for target in TARGETS:
        with pytest.raises(kind, match=text) as caught:
            kernel.on(target)(np.ones(4, "float32"), y)
        error = caught.value
        assert isinstance(error, plait.PlaitError)
        assert error.line == (__file__, marked)
        assert error.remedy
        errors.add((type(error), str(error)))
    assert len(errors) == 1
    assert not y.any()


UNREACHED = ("without_a_trip", "other_branch", "not_taken", "branches_differ", "branch_is_missing")


@pytest.mark.parametrize(("function", "kind", "text"), [m for m in MISTAKES if not m.id.endswith(UNREACHED)])
def test_eager_finds_a_mistake_after_a_look_at_a_value(function, kind, text):
    @plait.kernel("(n)->(n)")
    def looking(x, y):
        assert int(x.shape[0]) == 4
        function(x, y)

    with pytest.raises(kind, match=text):
        looking.on("eager")(np.ones(4, "float32"))


def test_eager_prints_what_led_to_a_mistake_and_keeps_the_output(capsys):
    @plait.kernel("->(1)")
    def run(y):
        pl.store(y, (0,), 5)
        print(pl.load(y, (0,), ()))
        pl.for_loop(0, 1, 0)

    with pytest.raises(ShapeError, match="zero"):
        run.on("eager")(y := np.zeros(1, int))
    assert (capsys.readouterr().out, y[0]) == ("5\n", 0)


@pytest.mark.parametrize("target", TARGETS)
def test_a_value_escapes_its_kernel(target):
    kept, errors = [], []

    def elsewhere():
        with pytest.raises(TraceError, match="escapes its kernel") as caught:
            kept[0] + 1
        errors.append(caught.value)

    @plait.kernel("(n)->(n)")
    def run(x, y):
        kept.append(tile(x))
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()

    run.on(target)(np.ones(4))
    elsewhere()
    assert len(errors) == 2


def test_compiling_cannot_show_values():
    @plait.kernel("(n)->(n)")
    def run(x, y):
        math.sqrt(x.shape[0])

    with pytest.raises(TraceError, match=r'(?s)`math`.*math\.sqrt.*\.on\("eager"\)'):
        run(np.ones(4))


@pytest.mark.parametrize("target", TARGETS)
def test_a_returned_tile_is_not_dropped_silently(target):
    with pytest.raises(TraceError, match="returns a value"):
        plait.kernel("(n)->(n)")(lambda x, y: tile(x)).on(target)(np.ones(4))


def test_operations_outside_a_kernel():
    with pytest.raises(TraceError, match=r"pl\.arange is used outside a kernel"):
        pl.arange(4)


@pytest.mark.parametrize("target", ["sim", "eager"])
def test_races_and_unwritten_scratch(target):
    @plait.kernel("->(1)", grid=(2,))
    def both_write(y):
        pl.store(y, (0,), 1)

    @plait.kernel("->(1)")
    def too_early(y):
        pl.store(y, (0,), pl.load(pl.alloc(4, "float64"), (2,), ()))

    with pytest.raises(RaceError, match=r"y\[0\]"):
        both_write.on(target)()
    with pytest.raises(RaceError, match=r"scratch\[2\]"):
        too_early.on(target)()


def read_only(array):
    array.flags.writeable = False
    return array


V, M = np.ones(4, "float32"), np.ones((2, 3), "float32")
BAD_CALLS = [
    (lambda on: on(gemm)(M, M), ShapeError, r"`b` of shape \(2, 3\) has an extent of 2, where k is 3 in `a`"),
    (lambda on: on(gemm)(M, M.T, M.copy()), ShapeError, "`c` of shape .* where n is 2 in `b`"),
    (lambda on: on(add)(V, M), ShapeError, "with 2 axes instead of 1"),
    (lambda on: on(add)(V, V[:1]), ShapeError, "extent of 1, where n is 4"),
    (lambda on: on(add)(V, 2.0), ShapeError, "with 0 axes"),
    (lambda on: on(add)(V, V, read_only(V.copy())), ShapeError, "the output `z` of `add` is read-only"),
    (lambda on: on(add)(V, V, np.ndarray(4, "f4", V.copy(), 0, (0,))), ShapeError, "`z` .* overlaps itself"),
    (lambda on: on(gemm)(M, M.T, np.ndarray((2, 2), "f4", V.copy(), 0, (4, 4))), ShapeError, "itself"),
    (lambda on: on(add)(V, V, [0] * 4), TypeError, "cannot take a list as `z`"),
    (lambda on: on(add)(V, V.astype("c8")), TypeError, "dtype complex64 as `y`"),
    (lambda on: on(add)(V, np.ma.ones(4)), TypeError, "MaskedArray"),
    (lambda on: on(add)(V), TypeError, r"(?s)needs its input `y`.*add\(x, y, z=None, \*, block\)"),
    (lambda on: on(add)(V, V, V, V), TypeError, "at most 3 arrays"),
    (lambda on: on(add)(V, V, blok=3), TypeError, "has no `blok`"),
    (lambda on: on(add)(V, V, block=-1), ShapeError, r"cannot have the grid \(-4,\)"),
    (lambda on: on(add)(V, V, block=2.0), TypeError, "must be a tuple of ints"),
    (lambda on: on(add)(*[np.broadcast_to(V[0], 2**40)] * 2), ShapeError, r"below 2\*\*40"),
    (lambda on: on(plait.kernel("(n)->(m)")(lambda x, y: None))(V), ShapeError, "nothing gives the size m"),
    (lambda on: on(plait.kernel("(3)->()")(lambda x, y: None))(V), ShapeError, "extent of 4, not 3"),
    (
        lambda on: on(plait.kernel("(n)->()")(lambda x, y, *, n: None))(V, n=3),
        ShapeError,
        "n is 3 as a constant",
    ),
    (lambda on: on(plait.kernel("(n)->()")(lambda x, y, *, c: None))(V), TypeError, "needs the constant `c`"),
    (lambda on: on(plait.kernel("(n)->()", lambda q: q)(lambda x, y: None))(V), TraceError, "takes `q`"),
    (lambda on: on(plait.kernel("(n)->(n)", out=M)(lambda x, y: None))(V), ShapeError, "2 axes instead of 1"),
    (
        lambda on: on(plait.kernel("(n)->(n)", out="f4")(lambda x, y: None))(V),
        ShapeError,
        "must give 1 Specs",
    ),
    (
        lambda on: on(plait.kernel("->(n),(n)")(lambda y, z: None))(M[0], M[0, ::-1]),
        ShapeError,
        "`y` and `z`",
    ),
    (lambda on: plait.kernel("(n)->n")(lambda x, y: None), ShapeError, "not a kernel's signature"),
    (lambda on: plait.kernel("(n)->(n)")(lambda x, y, block=4: None), TraceError, "takes 3 arrays"),
    (lambda on: plait.kernel(lambda x, y: None), TypeError, "needs its signature"),
]


@pytest.mark.parametrize(("call", "kind", "text"), BAD_CALLS, ids=[text for _, _, text in BAD_CALLS])
def test_bad_call(call, kind, text):
    errors = set()
    for target in TARGETS:
        with pytest.raises(kind, match=text) as caught:
            call(lambda kernel, target=target: kernel.on(target))
        assert caught.value.line.file == __file__
        assert caught.value.remedy
        errors.add(str(caught.value))
    assert len(errors) == 1
