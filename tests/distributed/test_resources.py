import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from ray._private.accelerators import AppleGPUAcceleratorManager, NvidiaGPUAcceleratorManager
from ray._private.resource_and_label_spec import RESOURCE_CONSTRAINT_PREFIX

from distmc.distributed import nodes, ray_executor
from distmc.distributed.cluster import connect
from distmc.distributed.resources import WorkerResources
from distmc.errors import DistmcError
from tests.store import find_free_ports
from tests.support import train_small_model


@pytest.mark.parametrize(
    ("worker_count", "gpu", "capacity", "expected"),
    [
        (2, 0, [{"CPU": 16}], 8),
        (3, 0, [{"CPU": 3}, {"CPU": 3}, {}], 1),
        (2, 1, [{"CPU": 64}, {"CPU": 8, "GPU": 2}], 4),
    ],
)
def test_cpu_count_per_worker_is_maximized(worker_count, gpu, capacity, expected):
    assert WorkerResources(worker_count, gpu).maximize_cpus(capacity).cpu_count == expected


def test_fractional_gpu_never_spans_two_devices():
    capacity = [{"CPU": 64, "GPU": 2}, {"CPU": 2, "GPU": 1}]
    assert [WorkerResources(1, gpu).count_slots(capacity) for gpu in (1, 0.4, 0.1)] == [3, 6, 22]


def test_too_many_workers_are_rejected_before_ray_starts_or_data_is_read(monkeypatch):
    monkeypatch.setattr("distmc.pipeline.launcher.cpu_count", lambda: 2)
    with pytest.raises(DistmcError, match=r"cannot schedule 8 workers .* the capacity is 2"):
        train_small_model("never-read.csv", workers=8)


@pytest.mark.parametrize(
    ("accelerator_type", "expected"),
    [
        *(
            (AppleGPUAcceleratorManager._parse_apple_chip(n), 0)
            for n in ("Apple M1", "Apple M4 Pro")
        ),
        *(
            (NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(n), 1)
            for n in ("Tesla M60", "NVIDIA A10G")
        ),
    ],
)
def test_apple_gpu_is_not_counted(accelerator_type, expected, monkeypatch):
    resources = {"GPU": 1.0, f"{RESOURCE_CONSTRAINT_PREFIX}{accelerator_type}": 1.0}
    monkeypatch.setattr(
        "ray.nodes", lambda: [{"NodeID": "a", "Alive": True, "Resources": resources}]
    )
    assert nodes.get_live_nodes()["a"]["GPU"] == expected


@pytest.mark.parametrize(
    ("visible", "gpu_ids", "expected"), [(None, [], None), (None, [2], 2), ("4,6", ["6"], 1)]
)
def test_task_selects_its_assigned_gpu(visible, gpu_ids, expected, monkeypatch):
    selected = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    monkeypatch.setattr("ray.get_gpu_ids", lambda: gpu_ids)
    monkeypatch.setattr("torch.cuda.set_device", selected.append)
    assert ray_executor._select_assigned_gpu() == expected
    assert selected == [expected] * len(gpu_ids)


@pytest.mark.parametrize("address", ["127.0.0.1:{}", "http://127.0.0.1:{}", "ray://127.0.0.1:{}"])
def test_unusable_ray_address_is_rejected(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address.format(*find_free_ports(1)))
    with pytest.raises(DistmcError, match="cannot join the Ray cluster"), connect():
        pass


def test_http_port_is_rejected_as_ray_address(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{server.server_port}")
        with pytest.raises(DistmcError, match="is an HTTP server"), connect():
            pass
