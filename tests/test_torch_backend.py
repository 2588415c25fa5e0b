"""`torch.compile(..., backend="plait")` on functions: layouts, sizes, dtypes, effects and what is left."""

import copy
import logging
import threading

import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_helpers import (
    assert_alike,
    assert_ran_in_plait,
    check,
    compiled,
    fresh,  # noqa: F401
    fused,
    launches,
    left,
)

import plait
from plait.pytorch import reports

EXACT = {"rtol": 0, "atol": 0}


def test_new_lengths_compile_nothing_after_the_second():
    def step(cache, new, weight):
        cache = torch.cat([cache, new])
        scores = cache @ weight / cache.shape[0] + torch.arange(cache.shape[0])
        return cache, scores.softmax(0)[-1], cache.shape[0] * 2

    fast, cache, weight = compiled(step), torch.randn(2, 8), torch.randn(8)
    for length in range(2, 70):
        if length == 4:
            regions = [report._regions.copy() for report in reports()]
        new = torch.randn(1, 8)
        with plait.profile(quiet=True) as profile:
            found = fast(cache, new, weight)
        torch.testing.assert_close(found, step(cache, new, weight))
        assert length < 4 or not compiles(profile)
        cache = found[0]
    assert len(regions) == len(reports()) == 2
    assert_ran_in_plait()


def test_sizes_that_were_equal_may_come_to_differ():
    def outer(a, b):
        return a[:, None] * b.sum(0) + b.shape[0]

    a, b = torch.randn(4), torch.randn(4, 3)
    torch._dynamo.mark_dynamic(a, 0)
    torch._dynamo.mark_dynamic(b, 0)
    fast = check(outer, a, b)
    a, b = torch.randn(5), torch.randn(9, 3)
    assert_alike(fast(a, b), outer(a, b))
    assert len(reports()) == 1
    assert_ran_in_plait()


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eager_modes_strides(dynamic):
    def layouts(x, image):
        return x.t() + 1, (x.t() + 1).t().view(-1), x.t().contiguous(), image.relu(), (x * 2)[1:, ::2]

    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    fast = check(layouts, torch.randn(6, 7), image, dynamic=dynamic)
    assert fast(torch.randn(6, 7), image)[0].t().view(-1).shape == (42,)


def test_inputs_of_any_layout():
    fast, base = compiled(lambda x: x * 2 + x.sum(0)), torch.randn(9, 12)
    for x in (
        base[:4, :6],
        base[3:7, 5:11],
        base[:6, :4].t(),
        base[0, :6].expand(4, 6),
        base[:4, :6].clone(),
    ):
        assert_alike(fast(x), x * 2 + x.sum(0))
    assert_ran_in_plait()


def test_inputs_change_as_in_eager_mode():
    def update(x, y, count):
        x.mul_(2)
        y[1:, 0] += x[:-1, 1]
        count += 1
        return x + y, x

    args = torch.randn(4, 3), torch.randn(4, 3), torch.tensor(0)
    theirs, fast = copy.deepcopy(args), compiled(update)
    for _ in range(2):
        assert_alike(found := fast(*args), update(*theirs))
        assert_alike(args, theirs)
    assert found[1] is args[0]
    assert_ran_in_plait()


def test_inputs_that_overlap_see_each_others_changes():
    def shift(a, b):
        a.add_(b.flip(0))
        return b * 2

    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    assert_alike(torch.compile(shift, backend="plait")(ours[:5], ours[3:]), shift(theirs[:5], theirs[3:]))
    assert_alike(ours, theirs)
    assert {"add", "mul"} <= fused()


def test_results_share_memory_exactly_where_eager_modes_do():
    def results(x):
        y = x + 1
        return x[1], y, y.t(), x + 1, x.clone(), x * 1

    def sharing(tensors):
        addresses = [each.untyped_storage().data_ptr() for each in tensors]
        return [addresses.index(address) for address in addresses]

    x = torch.randn(3, 4)
    fast = check(results, x)
    assert sharing([x, *fast(x), *fast(x)]) == sharing([x, *results(x), *results(x)])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_changes_unseen_is_read_anew(mode):
    with mode():
        layer, x = nn.Linear(48, 64), torch.randn(32, 48)
        fast = check(layer, x)
        layer.weight.data.mul_(3)
        assert_alike(fast(x), layer(x))
        layer.weight.data = torch.randn(64, 48) / 8
        assert_alike(fast(x), layer(x))
    assert_ran_in_plait()


def test_a_float_that_changes_is_an_input():
    fast, x = compiled(lambda x, scale: x * scale + 1), torch.randn(5)
    for scale in (0.5, 0.25, 1 / 3, -7.0, 1e-3):
        assert_alike(fast(x, scale), x * scale + 1)
    assert len(reports()) == 2
    assert_ran_in_plait()


def test_modes_and_options():
    x = torch.randn(5)
    assert_alike(torch.compile(lambda x: x + 1, backend="plait", mode="max-autotune")(x), x + 1)
    with pytest.warns(UserWarning, match="ignores .'epilogue_fusion'"):
        check(lambda x: x + 1, x, epilogue_fusion=True)
    with pytest.raises(Exception, match="there is no target 'tpu'"):
        compiled(lambda x: x + 1, target="tpu")(x)


def test_promotion_and_division_are_pytorchs():
    def mixed(i, j, x, small):
        return (
            *(i / j, i // j, i % j, torch.fmod(i, j), torch.div(i, j, rounding_mode="trunc")),
            *(i + x, i * 0.5, x * torch.tensor(2.0, dtype=torch.float64), small + 100, small.sum(), i.sqrt()),
            *((i > 0) + (j > 0), small + i.sum(), x.half() + i),
        )

    i, j = torch.tensor([-7, 7, -7, 9]), torch.tensor([2, -2, -2, 4])
    check(mixed, i, j, torch.randn(4), torch.tensor([100, -100, 27, 28], dtype=torch.int8))


def test_bad_data_raise_pytorchs_own_errors():
    table, fast = torch.randn(5, 3), compiled(lambda table, i, j: F.embedding(i, table) + (i // j)[:, None])
    good = torch.tensor([1, 4])
    for index in (5, -1, 2**40):
        with pytest.raises(IndexError, match="out of range"):
            fast(table, torch.tensor([0, index]), good)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(table, good, good * 0)
    assert_alike(fast(table, good, good), table[good] + 1)
    assert reports()[0].reruns == {"a value is out of range": 4}


@pytest.mark.parametrize("dynamic", [False, True])
def test_lookups_and_joins_are_fused_with_their_neighbours(dynamic):
    def lookups(table, ids):
        rows = F.embedding(ids, table)
        picked = table.t().gather(1, ids.expand(table.shape[1], -1)).t()
        return torch.cat([rows * 2, table[ids - 3] + picked, table.index_select(0, ids)], -1).relu()

    check(lookups, torch.randn(11, 16), torch.tensor([3, 0, 10, 3, 7]), dynamic=dynamic, tolerances=EXACT)
    assert {"embedding", "gather", "index", "index_select", "cat"} <= fused()
    assert len(reports()[0]._regions) == 1


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], ids=["whole", "dissolved"])
def test_attention_in_both_forms(backend):
    def attend(q, k, v, mask):
        masked = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return masked, F.scaled_dot_product_attention(-q, k, v, is_causal=True, scale=0.3, enable_gqa=True)

    q, (k, v), mask = torch.randn(2, 4, 70, 16), torch.randn(2, 2, 2, 90, 16), torch.rand(70, 90) > 0.3
    mask[5] = False
    with sdpa_kernel(backend):
        assert not check(attend, q, k, v, mask)(q, k, v, mask)[0][:, :, 5].any()
    assert ("_safe_softmax" in fused()) == (backend == SDPBackend.MATH)
    assert_no_scores_are_stored(2 * 4 * 70 * 90)


def test_half_precision_attention_keeps_its_scores_in_float32():
    q, k, v = (torch.randn(3, 4, 4, 6, 8) * 6).half()
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    found = compiled(lambda *a: F.scaled_dot_product_attention(*a, is_causal=True))(q, k, v)
    torch.testing.assert_close(found, exact.half(), rtol=2e-3, atol=2e-2)
    assert_ran_in_plait()


def test_a_slice_of_symbolic_size_may_fill_its_target():
    def stored(x, part):
        return torch.slice_scatter(x, part * 2, 0, 0, len(part))

    x, part = torch.randn(5), torch.randn(5)
    torch._dynamo.mark_dynamic(part, 0)
    fast = compiled(stored)
    assert_alike(fast(x, part), stored(x, part))
    assert_ran_in_plait()
    assert_alike(fast(x, part[:3]), stored(x, part[:3]))


def test_attention_that_is_written_out():
    def attend(q, k, v, bias):
        return F.dropout((q @ k.mT / 4 + bias).softmax(-1, dtype=torch.float32), 0.1, training=False) @ v

    check(attend, torch.randn(2, 4, 70, 16), *torch.randn(2, 2, 4, 90, 16), torch.randn(2, 1, 70, 90))
    assert_no_scores_are_stored(2 * 4 * 70 * 90)


def assert_no_scores_are_stored(count):
    (region,) = reports()[0]._regions
    assert max(torch.Size(each.shape).numel() for each in region.plan.allocations) < count, region.explain()


def test_a_products_epilogue_is_in_its_kernel():
    x, weight, bias = torch.randn(40, 32), torch.randn(48, 32) / 6, torch.randn(48)
    check(lambda x, skip: F.gelu(F.linear(x, weight, bias)) + skip, x, torch.randn(40, 48))
    assert len(launches(reports()[0])) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_and_autocast(dtype):
    def error(found):
        return (found.double() - exact).abs().mean()

    def rounding(x):
        return x * 300 * 300 / 300, (x + 1) - 1, x.float().to(dtype) * 0.1

    x = torch.tensor([1, 2**-12, 3.14], dtype=dtype)
    check(rounding, x, tolerances=EXACT)
    model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.LayerNorm(48), nn.Linear(48, 8), nn.Softmax(-1))
    x = torch.randn(20, 32)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        with torch.autocast("cpu", dtype):
            found, expected = compiled(model)(x), model(x)
    assert found.dtype == expected.dtype and 0.5 * error(expected) < error(found) < 1.5 * error(expected)
    assert_ran_in_plait()


def test_dropout_matches_eager_mode_under_one_seed():
    def noisy(x):
        return F.dropout(x * 2, 0.5) + torch.rand_like(x) * F.dropout(x.exp(), 0.25)

    def outcome(function):
        torch.manual_seed(1)
        result = function(x)
        return result, *torch.autograd.grad(result.sum(), x), torch.rand(3)

    x = torch.randn(8, 16, requires_grad=True)
    torch.testing.assert_close(outcome(torch.compile(noisy, backend="plait")), outcome(noisy))
    assert "rand_like" in left() and {"exp", "mul"} <= fused()


def test_what_is_left_runs_in_pytorch_and_is_reported(caplog):
    def mixed(x, weight):
        y = F.conv1d(x.tanh(), weight).relu().sort().values
        return torch.fft.rfft(y + 1) * 2

    args = torch.randn(1, 2, 9), torch.randn(3, 2, 2)
    with caplog.at_level(logging.INFO, "plait.pytorch"):
        assert_alike(torch.compile(mixed, backend="plait")(*args), mixed(*args))
    (report,) = reports()
    assert report.fused == {"aten.tanh.default": 1, "aten.relu.default": 1, "aten.add.Tensor": 1}
    assert report.left == {
        ("aten.convolution.default", "it has no translation"): 1,
        ("aten.sort.default", "it has no translation"): 1,
        ("aten._fft_r2c.default", "it has no translation"): 1,
        ("aten.mul.Tensor", "Plait does not compute with torch.complex64"): 1,
    }
    assert "3 operations fused, 4 left to PyTorch" in str(report) and str(report) in caplog.text
    assert "tanh" in report.explain()
    with pytest.raises(Exception, match=r"aten.convolution.default would be left to PyTorch: it has no tr"):
        compiled(mixed)(*args)


def test_graphs_that_plait_cannot_take():
    def by_data(x):
        return x[x > 0] * 2 + x.sum().int().item()

    def branching(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    x = torch.tensor([3.0, -1, 2])
    cases = [
        (by_data, x, "it has a size that depends on the data"),
        (branching, x, "it has no translation"),
        (lambda x: x * 2, x[:0], "its result is empty"),
        (lambda x: x * 2, x.to("meta"), "Plait has no target for the device meta"),
    ]
    for function, given, reason in cases:
        assert_alike(torch.compile(function, backend="plait", fullgraph=True)(given), function(given))
        assert reason in str(reports(clear=True))


def test_ragged_tensors_are_taken_apart():
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    assert_alike(torch.compile(lambda x: x * 2 + 1, backend="plait")(x).values(), x.values() * 2 + 1)
    assert fused() == {"mul", "add"}


def test_batched_and_forward_gradients_are_left_to_pytorch():
    x, fast = torch.tensor([1.0, 2], requires_grad=True), compiled(lambda x: x * x)
    assert torch.autograd.functional.jacobian(fast, x, vectorize=True).tolist() == [[2, 0], [0, 4]]
    with forward_ad.dual_level():
        result = fast(forward_ad.make_dual(x.detach(), torch.ones(2)))
        assert forward_ad.unpack_dual(result).tangent.tolist() == [2, 4]
    assert [report.reruns.total() for report in reports()] == [0, 1, 1]


@pytest.mark.parametrize("part", ["region.compile_graph", "compiler.cut"])
def test_what_fails_to_compile_runs_in_pytorch(part, monkeypatch):
    def broken(*args, **options):
        raise plait.ScheduleError("no room")

    monkeypatch.setattr(f"plait.pytorch.{part}", broken)
    x = torch.randn(3, 4)
    with pytest.warns(plait.FallbackWarning, match="no room"):
        assert_alike(torch.compile(lambda x: x.t().exp() + 1, backend="plait")(x), x.t().exp() + 1)
    assert not reports()[0].fused and "no room" in str(reports()[0])
    with pytest.raises(Exception, match="no room"):
        compiled(lambda x: x.exp())(x)


def test_threads_call_one_model_at_once():
    def work(k):
        found[k] = [fast(x) for x in inputs[k] * 10][-2:]

    inputs, found = [[torch.randn(n + k, 40) for n in (3, 300)] for k in range(4)], {}
    fast = check(lambda x: (x - x.mean(0)).softmax(-1), torch.randn(5, 40), dynamic=True)
    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert_alike(found, {k: [(x - x.mean(0)).softmax(-1) for x in inputs[k]] for k in found})
    assert len(found) == 4
    assert_ran_in_plait()


def compiles(profile):
    return [event for event in profile.events if event.kind == "compile"]
