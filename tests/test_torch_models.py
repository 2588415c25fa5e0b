"""Whole models under torch.compile: inference, generation and training."""

import copy
import os

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import torch.distributed as dist
from small_models import distilbert, gpt2, gradients, images, llama, resnet, sentences, vit
from torch_helpers import assert_ran_in_plait, compiled, fresh, fused, launches, left  # noqa: F401

import plait
from plait.pytorch import reports

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize(
    ("make", "inputs", "theirs"),
    [
        (distilbert, sentences, set()),
        (vit, images, {"convolution"}),
        (resnet, images, {"convolution", "max_pool2d_with_indices"}),
    ],
    ids=["distilbert", "vit", "resnet"],
)
@torch.no_grad()
def test_a_model_gives_eager_modes_logits(make, inputs, theirs):
    model, batch = make(), inputs()
    torch.testing.assert_close(compiled(model, strict=False)(**batch).logits, model(**batch).logits, **CLOSE)
    assert left() == theirs
    assert_ran_in_plait()


@torch.no_grad()
def test_more_layers_need_no_more_kernels():
    def kernels(layers):
        model, batch = llama(layers), sentences()
        torch.testing.assert_close(compiled(model)(**batch).logits, model(**batch).logits, **CLOSE)
        assert_ran_in_plait()
        return [launch.code for launch in launches(*reports(clear=True))]

    few, many = kernels(2), kernels(3)
    assert len(many) > len(few) and len(set(many)) <= len(set(few))


@pytest.mark.parametrize("make", [gpt2, llama])
def test_greedy_generation_gives_the_same_tokens_and_stops_compiling(make):
    def generate(count):
        options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
        found = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        return found.sequences, found.logits

    model, prompt = make(1), sentences(1, 5)["input_ids"]
    expected = generate(40)
    assert len(set(expected[0][0, 5:].tolist())) > 5
    model.forward = compiled(model.forward)
    generate(3)
    graphs = len(reports())
    with plait.profile(quiet=True) as profile:
        torch.testing.assert_close(generate(40), expected, **CLOSE)
    assert {event.kind for event in profile.events} == {"kernel"} and len(reports()) == graphs <= 3
    assert_ran_in_plait()


def labelled():
    return {**sentences(), "labels": torch.randint(2, (2,))}


def assert_trained_in_plait():
    assert {report.kind for report in reports()} == {"forward", "backward"}
    assert {"addmm", "mm", "native_layer_norm", "gelu", "embedding", "_log_softmax"} <= fused()
    assert all("attention" in name or name == "embedding_dense_backward" for name in left()), left()
    assert_ran_in_plait()


def test_training_steps_have_eager_modes_gradients():
    theirs = distilbert(1).train()
    ours = compiled(copy.deepcopy(theirs), strict=False)
    for batch in (labelled(), labelled()):
        torch.testing.assert_close(gradients(ours, batch), gradients(theirs, batch), **CLOSE)
        for model in (ours, theirs):
            torch.optim.SGD(model.parameters(), 0.1).step()
    assert_trained_in_plait()


def train_in_a_group(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, batches = distilbert(1, hidden=8192).train(), [labelled(), labelled()]
    own, other = (gradients(copy.deepcopy(model), batches[k])[1] for k in (rank, 1 - rank))
    # Each of the two large weights fills a bucket, which makes Dynamo split the graph.
    group = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    found = gradients(torch.compile(group, backend="plait"), batches[rank])[1]
    torch.testing.assert_close(found, [(a + b) / 2 for a, b in zip(own, other, strict=True)], **CLOSE)
    assert len(reports()) > 2
    assert_trained_in_plait()
    dist.destroy_process_group()


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="names Linux's loopback interface")
def test_two_processes_average_their_gradients(tmp_path):
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # importing takes longer than training
    torch.multiprocessing.start_processes(train_in_a_group, (tmp_path,), 2, start_method="forkserver")
