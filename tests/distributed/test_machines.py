"""Jobs submitted with `ray job submit` to clusters on simulated machines."""

import json
import re
from threading import Event

import pytest
from ray.autoscaler._private.fake_multi_node import node_provider

from distmc.storage.directory import StorageDirectory
from tests.distributed.local import wait_for_exit
from tests.distributed.namespaces import Network
from tests.support import (
    NOISELESS,
    SMALL,
    USES_RAY,
    assert_same_curves,
    read_run_history,
    to_cli_options,
    train_small_model,
    wait_until,
)

pytestmark = [*USES_RAY, pytest.mark.slow]

CONFIG, HEAD_ADDRESS, NODE_ADDRESS = "deep-mmmf-paper", "10.0.0.2", "10.0.0.3"
SETTINGS = SMALL[CONFIG] | NOISELESS[CONFIG] | {"training.learning_rate": 1e-5}
SETTINGS |= {"training.patience": 999}


@pytest.fixture
def network(s3):
    with Network(s3) as network:
        yield network


@pytest.fixture
def train_command(bucket, ratings):
    StorageDirectory(bucket).write_bytes("ratings.csv", ratings.to_csv(index=False).encode())
    options = [f"--out={bucket}/run", f"--config={CONFIG}", *to_cli_options(SETTINGS)]
    return ["train", f"{bucket}/ratings.csv", *options]


def test_job_on_two_machines_survives_a_partition(
    network, train_command, bucket, ratings, tmp_path
):
    head, node = (
        network.add_machine("head", HEAD_ADDRESS),
        network.add_machine("node", NODE_ADDRESS),
    )
    head.start_ray("--head", "--num-cpus=1")
    node.start_ray(f"--address={HEAD_ADDRESS}:6379", "--num-cpus=1")
    assert node.run_shell("getent hosts $(hostname)").startswith("127.0.1.1")
    head.run_shell("touch ~/file")
    node.run_shell("test ! -e ~/file")

    epochs, has_checkpoint = 40, Event()
    network.store.add_trigger(r"PUT .*/checkpoints/.*safetensors", has_checkpoint.set)
    job = head.submit_job(*train_command, "--workers=2", f"--epochs={epochs}")
    wait_until(lambda: has_checkpoint.is_set() or job.poll() is not None)
    network.partition_machines(10)
    log = wait_for_exit(job)
    assert "on 2 Ray Train workers" in log
    assert not re.search("Restarting the workers|Traceback", log), log
    assert max(read_run_history(f"{bucket}/run", "seconds")[1:]) > 9  # an epoch was interrupted
    train_small_model(ratings, CONFIG, SETTINGS, epochs=epochs, out=tmp_path)
    assert_same_curves(f"{bucket}/run", tmp_path, 1e-4)


def start_autoscaling_head(network, node_resources):
    """Start a head without CPUs, whose autoscaler may add two nodes with `node_resources`.

    This is the set-up of `ray.cluster_utils.AutoscalingCluster`. That class stops every Ray process
    on the host, and it and the provider type `fake_multinode` read a file that the wheel lacks.
    """
    head_type = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    resources = node_resources | {"object_store_memory": 100_000_000}
    node_type = {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": 2}
    provider = {
        "type": "external",
        "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
        "launch_multiple": True,
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    config = {
        "cluster_name": "test",
        "provider": provider,
        "head_node_type": "ray.head.default",
        "available_node_types": {"ray.head.default": head_type, "node": node_type},
        "max_workers": 2,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 5,
    }
    stages = ("initialization", "setup", "head_setup", "worker_setup")
    config |= {f"{stage}_commands": [] for stage in (*stages, "head_start_ray", "worker_start_ray")}
    config |= {"auth": {}, "docker": {}, "file_mounts": {}, "cluster_synced_files": []}
    head = network.add_machine("head", HEAD_ADDRESS)
    head.run_shell(f"echo '{json.dumps(config)}' > ~/ray_bootstrap_config.yaml")
    head.environment |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    head.environment["RAY_CLOUD_INSTANCE_ID"] = node_provider.FAKE_HEAD_NODE_ID
    head.start_ray("--head", "--num-cpus=0", "--autoscaling-config=~/ray_bootstrap_config.yaml")
    return head


def test_job_on_a_head_without_workers_scales_up(network, train_command, bucket):
    head = start_autoscaling_head(network, {"CPU": 1})
    log = wait_for_exit(head.submit_job(*train_command, "--workers=3"), 1)
    assert "cannot schedule 3 workers of 1 CPU each: the capacity is 2" in log
    log = wait_for_exit(head.submit_job(*train_command, "--workers=2", "--epochs=2"))
    assert "Waiting for resources" in log
    assert "on 2 Ray Train workers" in log
    assert read_run_history(f"{bucket}/run", "epoch") == [1, 2]


def test_gpu_nodes_at_zero_are_requested_and_checked_for_cuda(network, train_command, bucket):
    head = start_autoscaling_head(network, {"CPU": 2, "GPU": 1})
    log = wait_for_exit(head.submit_job(*train_command, "--workers=2"), 1)
    assert re.search(r"on 2 Ray Train workers, each with \d CPU and 1 GPU", log)
    assert f"error: Ray counts GPUs on node {HEAD_ADDRESS}, but torch finds no CUDA device" in log
    assert "Restarting the workers" not in log

    log = wait_for_exit(head.submit_job("doctor"), 1)
    assert re.search(r"Ray counts 1 GPUs, but torch \S+ finds 0 CUDA devices", log)

    log = wait_for_exit(
        head.submit_job(*train_command, "--workers=2", "--epochs=2", "--device=cpu")
    )
    assert re.search(r"on 2 Ray Train workers, each with \d CPU\n", log)
