import gc
import os

# Parallel workers share one GPU, so they must give memory back. With no pool, stray reads fault sooner.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
# Tests are bound by compile time, not by tuned products.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
# There is a worker for each core already. Their BLAS threads would only wait on each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Programs that turn these on must be able to use the package.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_check_tracer_leaks", True)
pytest.register_assert_rewrite("support")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")

# The hardware alone decides what runs: on a GPU, kernels that fail to load are failures, not skips.
GPUS = [device for device in jax.local_devices() if "cuda" in device.client.platform_version]
CAPABILITIES = {float(device.compute_capability) for device in GPUS}
ON_GPU = min(CAPABILITIES, default=0) >= 8
ON_HOPPER = {9.0} == CAPABILITIES and os.environ.get("JAX_MLA_KERNELS") != "sm80"
NEEDS_GPU = "needs an NVIDIA GPU"
NEEDS_HOPPER = "needs a Hopper GPU"  # The package's errors and warnings say so in these words.


def pytest_configure(config):
    if not ON_HOPPER:
        config.addinivalue_line("filterwarnings", f"ignore:jax_mla .*{NEEDS_HOPPER}")


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        cuda = pytest.param("cuda", marks=pytest.mark.skipif(not ON_GPU, reason=NEEDS_GPU))
        metafunc.parametrize("implementation", ["xla", cuda])


def pytest_runtest_setup():
    # The leak check runs the garbage collector after many traces. Spare it what earlier tests cached.
    gc.collect()
    gc.freeze()


def pytest_runtest_teardown(item, nextitem):
    # Each compiled program keeps dozens of memory mappings, and XLA crashes at Linux's limit of 65,530.
    if nextitem is not None and nextitem.path.parent != item.path.parent:
        jax.clear_caches()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On other GPUs, a test runs until it demands a kernel that only Hopper has."""
    try:
        return (yield)
    except ValueError as error:
        # Tests that force the sm_80 kernels state which of them exist.
        if ON_HOPPER or "forced" in item.fixturenames or NEEDS_HOPPER not in str(error):
            raise
    pytest.skip(NEEDS_HOPPER)


@pytest.fixture
def hopper():
    if not ON_HOPPER:
        pytest.skip(NEEDS_HOPPER)


@pytest.fixture
def gpu():
    if not ON_GPU:
        pytest.skip(NEEDS_GPU)


@pytest.fixture
def built_extension():
    if os.environ.get("JAX_MLA_CUDA") == "0":
        pytest.skip("needs the CUDA extension")
