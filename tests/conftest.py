import pytest


def pytest_configure(config):
    # A fallback gives NumPy's result by running NumPy, which would pass any comparison with it.
    config.addinivalue_line("filterwarnings", "error::plait.base.errors.FallbackWarning")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """Tests, and the processes they start, neither use nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLAIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("PLAIT_NUM_THREADS", raising=False)
        yield
