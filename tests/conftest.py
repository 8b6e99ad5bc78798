import gc
import os

import jax
import pytest
from hypothesis import settings

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_traceback_in_locations_limit", 0)  # lowers faster
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    """Otherwise the collector would scan all of JAX's modules again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    from support import make_mesh

    return make_mesh(jax.sharding.AxisType[request.param])


@pytest.fixture
def on_cpu():
    """For tests that show the faults of `jax.numpy`, which differ between platforms."""
    jax.config.update("jax_default_device", "cpu")  # for every thread
    yield
    jax.config.update("jax_default_device", None)


@pytest.fixture
def mock_cpu_count(monkeypatch):
    """The odd-length workaround applies on few machines. Use it only with uncompiled shapes."""
    monkeypatch.setattr("jax_trunc.lowering.xla_workarounds.get_cpu_count", lambda: 2)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty directory, and returns (status, stdout, stderr)."""
    from jax_trunc.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(command, *more):
        return main([*command.split(), *more]), *capsys.readouterr()

    return run


@pytest.fixture
def fast_compilation():
    """For tests of transformations. Tests of numerics must see what LLVM's optimiser does."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def full_optimization(fast_compilation):
    """Exempts one test in a module that uses `fast_compilation`."""
    jax.config.update("jax_disable_most_optimizations", False)
