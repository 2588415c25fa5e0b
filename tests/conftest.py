import gc
import os
import re

import pytest

# What these modules check holds on every target, but for their tests that are marked `host`.
PORTABLE = {
    "async", "attention", "calling", "capture", "circular_buffer", "compute_with", "elementary",
    "fallback", "fusion", "kernel_calls", "kernel_mistakes", "lang_control", "lang_tiles", "ops", "pipelines",
    "mutation", "pitfalls", "products", "program", "random_graphs", "random_kernels", "random_pipelines",
    "random_schedules", "rewrites", "schedule_auto", "schedule_cases", "schedule_rules", "welford",
    "masks", "functions", "indexing", "cumulative",
}  # fmt: skip


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        choices=["cuda", "cuda-emu"],
        help="run the tests that hold on every target on this one, and for cuda those that need a GPU",
    )


def pytest_configure(config):
    # A fallback gives NumPy's result by running NumPy, which would pass any comparison with it.
    config.addinivalue_line("filterwarnings", "error::plait.base.errors.FallbackWarning")
    config.addinivalue_line("markers", "host: is about the host's targets, and is left out under --target")
    config.addinivalue_line("markers", "large: is too large to emulate")
    os.environ.pop("OMP_NUM_THREADS", None)  # before Plait is imported, which reads it
    if target := config.getoption("target"):
        os.environ["PLAIT_TARGET"] = os.environ["PLAIT_TEST_TARGET"] = target


def pytest_ignore_collect(collection_path, config):
    target, name = config.getoption("target"), collection_path.stem
    if not target or not name.startswith("test_") or collection_path.suffix != ".py":
        return None
    if name.removeprefix("test_") in PORTABLE:
        return None
    return None if target == "cuda" and "mark.gpu" in collection_path.read_text() else True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A machine with a GPU may lack what only some tests need."""
    report = yield
    missing = re.search(r"No module named '(hypothesis|mpmath|scipy|jax)'", str(report.longrepr))
    if report.failed and missing and collector.config.getoption("target") == "cuda":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


def pytest_collection_modifyitems(config, items):
    if not (target := config.getoption("target")):
        return

    def wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if item.path.stem.removeprefix("test_") not in PORTABLE:
            return "gpu" in marks
        return "host" not in marks and (target == "cuda" or "large" not in marks)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_collection_finish():
    """PyTorch and JAX leave millions of objects, which every full collection would walk."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """Tests, and the processes they start, neither use nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLAIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("PLAIT_NUM_THREADS", "PLAIT_CACHE_SIZE"):
            patch.delenv(name, raising=False)
        # Whose threads a test runs on must not depend on whether another test has imported PyTorch.
        patch.setenv("PLAIT_OPENMP", "0")
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from gpu_libraries import why_no_gpu

        if reason := why_no_gpu():
            pytest.skip(reason)
