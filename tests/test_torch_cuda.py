"""The back end's CUDA code: on the emulator, compiled for two architectures, and with tensors on a GPU."""

import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from gpu_libraries import Torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch_helpers import assert_alike, assert_ran_in_plait, check, compiled, fresh, fused  # noqa: F401

from plait.pytorch import reports
from plait.pytorch.compiler import compile_aten

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def block(ids, table, weight):
    x = F.layer_norm(F.embedding(ids, table), table.shape[1:])
    q, k, v = (x @ weight).view(1, -1, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind()
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return torch.cat([F.gelu(attended.transpose(1, 2).reshape(-1, 32)), x], -1).t() + 1


def block_inputs(length=20, dtype=torch.float32):
    return torch.randint(9, (length,)), torch.randn(9, 32, dtype=dtype), torch.randn(32, 96, dtype=dtype) / 6


def test_a_transformer_block_on_the_emulator():
    fast = check(block, *block_inputs(), target="cuda-emu", tolerances=CLOSE)
    assert "__global__" in reports()[0]._regions[0].source("cuda")
    with pytest.raises(IndexError):
        fast(torch.full((20,), 9), *block_inputs()[1:])


@pytest.mark.parametrize("target", ["cuda-sm80", "cuda-sm90"])
def test_a_graph_of_cuda_tensors_compiles_without_a_gpu(target):
    def layer(x, weight, bias):
        return F.silu(F.linear(x, weight, bias)).float().softmax(-1)

    with FakeTensorMode():
        shapes = (256, 128), (512, 128), (512,)
        graph = make_fx(layer)(*[torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes])
    compile_aten(graph, (), kind="inference", target=target, strict=True)
    ptx = reports()[0]._regions[0].source("ptx")
    assert f".target sm_{target[-2:]}" in ptx and "mma.sync" in ptx


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.delenv("PLAIT_TARGET", raising=False)
    return Torch()


@pytest.mark.gpu
def test_a_graph_on_a_gpu_runs_on_the_current_stream(cuda):
    """With a table of Plait's own, a number on the host, a check of indices, and sizes that change."""

    def step(ids, table, weight, scale):
        x = F.embedding(ids, table)
        return (x @ weight * scale + torch.arange(96, device=x.device)).softmax(-1), x.t() + 1

    fast, scale = compiled(step, dynamic=True), torch.tensor(0.5)
    for length in (20, 70):
        inputs = block_inputs(length)
        with cuda.new_stream():
            found = fast(*[x.cuda() for x in inputs], scale)
            assert all(x.is_cuda for x in found)
            assert_alike([x.cpu() for x in found], step(*inputs, scale), **CLOSE)
    assert_ran_in_plait()


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transformer_block_on_a_gpu(cuda, dynamic):
    fast = compiled(block, dynamic=dynamic)
    for length in (20, 70):
        inputs = block_inputs(length)
        with cuda.new_stream():
            found = fast(*[x.cuda() for x in inputs])
            assert found.is_cuda
            assert_alike(found.cpu(), block(*inputs), **CLOSE)
    assert_ran_in_plait()
