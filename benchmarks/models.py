"""Pretrained models under `torch.compile`: eager, Inductor, Inductor with freezing, and Plait, in one run.

    python benchmarks/models.py [--parts cold forward decode] [--models smollm2] [--contenders plait]

Everything is float32 at batch 1, on 128 tokens or one image. The models come from the Hugging Face hub.

cold      Each contender in a new process with empty caches, and Plait with an empty PATH: the seconds of
          `torch.compile` and the first call, and the peak of resident memory over six calls. The contender
          `aot_eager`, which traces but compiles nothing, shows how much of both is PyTorch's own.
forward   The median call. Contenders take turns of three calls, of which the first does not count.
decode    The median step of SmolLM2 with a cache of 128 to 151 tokens.
generate  Whether greedy generation gives eager's tokens, and at which of them something was compiled.
train     DistilBERT's gradients against eager's, with the same dropout, alone and as the mean over two
          processes under `DistributedDataParallel`. The error is relative to the largest gradient.

An error is the largest difference from eager's logits.
"""

import argparse
import json
import logging
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "resnet": ("microsoft/resnet-50", "AutoModelForImageClassification"),
}
CONTENDERS, FLOOR = ("eager", "inductor", "freezing", "plait"), "aot_eager"
TOKENS, STEPS = 128, 24
PROMPT = "The three most useful things to know about compilers are"


def load(name):
    path, kind = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(path, dtype=torch.float32).eval()
    torch.manual_seed(0)
    if "Image" in kind:
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    return model, {"input_ids": torch.randint(model.config.vocab_size, (1, TOKENS))}


def contender(name, function):
    if name == "eager":
        return function
    if name != "freezing":
        return torch.compile(function, backend=name)
    from torch._inductor import config

    compiled = torch.compile(function, options={"freezing": True})

    def frozen(**inputs):
        before, config.freezing = config.freezing, True  # Dynamo looks at the global setting
        try:
            return compiled(**inputs)
        finally:
            config.freezing = before

    return frozen


def seconds(function, **inputs):
    start = time.perf_counter()
    function(**inputs)
    return time.perf_counter() - start


def race(timers, rounds):
    """The median of each. They take turns, so that a change in the machine's speed meets all of them."""
    times = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            times[name] += timer()
    return {name: statistics.median(found) for name, found in times.items()}


def show(label, times, errors):
    cells = [
        f"{name} {value * 1e3:7.2f} ms" + (f" (error {errors[name]:.1e})" if name != "eager" else "")
        for name, value in times.items()
    ]
    print(f"{label:16}", " | ".join(cells), flush=True)


def speedups(times):
    """Plait's, over the faster of eager and Inductor, and over each."""
    others = {name: value for name, value in times.items() if name != "plait"}
    best = min(value for name, value in others.items() if name in ("eager", "inductor"))
    return {name: value / times["plait"] for name, value in {"the faster": best, **others}.items()}


def show_speedups(label, ratios):
    print(f"{label:16}", ", ".join(f"{ratio:.2f}x {name}" for name, ratio in ratios.items()), flush=True)


def forward(options):
    found = []
    for name in options.models:
        torch.compiler.reset()
        model, inputs = load(name)
        functions = {each: contender(each, model) for each in options.contenders}
        expected = model(**inputs).logits
        errors = {each: float((f(**inputs).logits - expected).abs().max()) for each, f in functions.items()}
        # The first call of a turn finds the caches full of another contender's data.
        timers = {
            each: lambda f=f, inputs=inputs: [seconds(f, **inputs) for _ in range(3)][1:]
            for each, f in functions.items()
        }
        show(name, times := race(timers, options.rounds), errors)
        show_speedups("", ratios := speedups(times))
        found += [ratios] * (name != "resnet")
        if options.profile:
            profile(lambda f=functions["plait"], inputs=inputs: f(**inputs))
    if found:
        means = {key: statistics.geometric_mean(ratios[key] for ratios in found) for key in found[0]}
        show_speedups(f"{len(found)} transformers", means)


def decode(options):
    """One token after another, from a cache of 128, so that no two steps of a round have the same sizes."""
    torch.compiler.reset()
    model, inputs = load("smollm2")
    tokens = torch.randint(model.config.vocab_size, (STEPS, 1, 1))

    def steps(function, cache=None):
        cache, times = cache or model(**inputs, logits_to_keep=1).past_key_values, []
        for token in tokens:
            start = time.perf_counter()
            logits = function(input_ids=token, past_key_values=cache).logits
            times.append(time.perf_counter() - start)
        return times, logits

    functions = {each: contender(each, model) for each in options.contenders}
    expected = steps(model)[1]
    errors = {each: float((steps(f)[1] - expected).abs().max()) for each, f in functions.items()}
    timers = {each: lambda f=f: steps(f)[0] for each, f in functions.items()}
    show("smollm2 decode", times := race(timers, max(options.rounds // 3, 1)), errors)
    show_speedups("", speedups(times))
    if options.profile:
        cache = model(**inputs).past_key_values
        profile(lambda: steps(functions["plait"], cache))


def generate(options):
    """Greedy generation with Plait: the tokens, and at which of them a graph or a kernel was compiled."""
    from plait.compiler import counts
    from plait.pytorch import reports

    for name in (name for name in options.models if "Causal" in MODELS[name][1]):
        torch.compiler.reset()
        model, tokenizer = load(name)[0], transformers.AutoTokenizer.from_pretrained(MODELS[name][0])
        settings = {"max_new_tokens": 48, "min_new_tokens": 48, "do_sample": False, "pad_token_id": 0}
        settings |= tokenizer(PROMPT, return_tensors="pt")
        expected, compiles = model.generate(**settings), []

        def count(*_, compiles=compiles):
            compiles.append(
                (len(reports(clear=True)), counts.pop("compiles", 0) + counts.pop("disk_hits", 0))
            )

        count()
        compiles.clear()
        model.forward = torch.compile(model.forward, backend="plait")
        model.register_forward_hook(count)
        same = torch.equal(model.generate(**settings), expected)
        busy = [
            f"token {k}: {graphs} graphs, {n} kernels"
            for k, (graphs, n) in enumerate(compiles)
            if graphs or n
        ]
        print(f"{name:16} {len(compiles)} tokens, equal to eager's: {same}; compiled at {'; '.join(busy)}")


def gradients(model, tokens):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.enable_grad():
        model(input_ids=tokens, labels=tokens).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def train_as(rank, size, folder):
    transformers.logging.disable_progress_bar()
    model = load("distilbert")[0].train()
    batches = torch.randint(model.config.vocab_size, (size, 1, TOKENS))
    expected = sum(gradients(model, tokens) for tokens in batches) / size
    if size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        model = torch.nn.parallel.DistributedDataParallel(model)
    found = gradients(contender("plait", model), batches[rank])
    error = (found - expected).abs().max() / expected.abs().max()
    print(f"distilbert       process {rank + 1} of {size}: error {error:.1e}", flush=True)
    if size > 1:
        torch.distributed.destroy_process_group()


def train(options):
    for size in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(train_as, (size, folder), size)


def profile(function):
    import plait

    with plait.profile():
        function()


def cold(options):
    """The first call, and the peak of resident memory, in a fresh process with empty caches."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    for name in options.models:
        found = {}
        for each in options.contenders:
            with tempfile.TemporaryDirectory() as empty:
                folders = dict.fromkeys(("PLAIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), empty)
                no_compiler = {"PATH": empty} if each == "plait" else {}
                command = [sys.executable, __file__, "--child", "--models", name, "--contenders", each]
                output = subprocess.check_output(command, env=os.environ | folders | no_compiler, text=True)
                if each in ("inductor", "freezing"):  # so that the other parts need not compile it again
                    shutil.copytree(empty, cache_dir(), dirs_exist_ok=True)
            found[each] = json.loads(output.splitlines()[-1])
        cells = [
            f"{each} {first:5.1f} s, {peak / 2**20:.0f} MiB ({peak / found['eager'][1]:.2f}x)"
            for each, (first, peak) in found.items()
        ]
        print(f"{name:16}", " | ".join(cells), flush=True)


def child(options):
    model, inputs = load(options.models[0])
    if sys.platform == "linux":  # forget the peak so far: converting the weights would hide that of the calls
        Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    function = contender(options.contenders[0], model)
    function(**inputs)
    first = time.perf_counter() - start
    for _ in range(5):
        function(**inputs)
    unit = 1 if sys.platform == "darwin" else 1024
    print(json.dumps([first, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit]))


def main():
    del sys.path[0]  # or transformers takes the kernels.py in this folder for the package of that name
    parts = {part.__name__: part for part in (cold, forward, decode, generate, train)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=(*CONTENDERS, FLOOR), default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--profile", action="store_true", help="print the time of each of Plait's kernels")
    parser.add_argument("--report", action="store_true", help="print what was fused, and what was left")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if options.child:
        return child(options)
    torch.set_num_threads(options.threads)
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    torch.compiler.config.recompile_limit = 32  # the contenders share each model's code
    if options.report:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("plait.pytorch").setLevel(logging.INFO)
    options.contenders = list(dict.fromkeys(("eager", *options.contenders, "plait")))
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {options.threads} threads")
    # `cold` comes first, since a child's peak of memory starts from its parent's.
    for name in (name for name in parts if name in options.parts):
        print(f"\n{name}")
        parts[name](options)


if __name__ == "__main__":
    main()
