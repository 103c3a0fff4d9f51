import os
import signal
from importlib.util import find_spec

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

from distmc.distributed.local_cluster import kill_on_exit
from distmc.ops.backend import use_backend
from distmc.runtime.process import reduce_garbage_collection
from tests.support import make_demo_frame, needs_gpu

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

pytest_plugins = ["tests.store"]
signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a shell background job
reduce_garbage_collection()

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run Triton kernels on CPU tensors, via NumPy

GPU_BACKENDS = [pytest.param(name, marks=needs_gpu) for name in ("cuda-torch", "cuda-triton")]
DEVICE_BACKENDS = ["cpu-numba", "cpu-torch", *GPU_BACKENDS]
INTERPRETED_TRITON = pytest.param(
    "cpu-triton",
    marks=pytest.mark.skipif(
        torch.cuda.is_available() or not find_spec("triton"), reason="Triton is not interpreted"
    ),
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Kill the process trees that a test started if it fails or times out."""
    existing = set(psutil.Process().children())
    try:
        return (yield)
    except BaseException:
        with kill_on_exit(set(psutil.Process().children()) - existing):
            raise


def activate_backend(device_backend):
    name, backend = device_backend.split("-")
    with use_backend(backend):
        yield torch.device(name)


@pytest.fixture(params=DEVICE_BACKENDS)
def device(request):
    """Parametrize the test over each combination of device and op backend."""
    yield from activate_backend(request.param)


@pytest.fixture(params=[*DEVICE_BACKENDS, INTERPRETED_TRITON])
def kernel_device(request):
    """Like `device`, plus Triton's interpreter, which is only fast enough for single ops."""
    yield from activate_backend(request.param)


@pytest.fixture(scope="session")
def ratings():
    return make_demo_frame(3000)


@pytest.fixture(scope="session")
def few_ratings():
    """A smaller dataset, for tests that do not depend on model quality."""
    return make_demo_frame(1000)


@pytest.fixture(autouse=True)
def isolate_node_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DISTMC_CACHE", str(tmp_path_factory.mktemp("cache")))
