"""Validates the files in cluster/ with the schemas and parsers of the tools that consume them."""

import re
import shlex
import subprocess
import sys

import dockerfile
import kubernetes_validate
import pytest
import ray
import typer.main
import yaml
from botocore.session import Session
from botocore.validate import validate_parameters
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

from distmc.cli.commands import app
from distmc.distributed.autoscaler import read_max_resources
from tests.support import REPOSITORY

CLUSTER = REPOSITORY / "cluster"


def load_yaml(name):
    return yaml.safe_load((CLUSTER / name).read_text())


def check_runtime_env(values):
    assert values.keys() <= RuntimeEnv.known_fields
    assert RuntimeEnv(**values).env_vars() == values["env_vars"]


def test_runtime_environment_is_valid():
    check_runtime_env(load_yaml("runtime-env.yaml"))


def test_aws_config_matches_ray_and_ec2_schemas():
    validate_config(prepare_config(config := load_yaml("aws.yaml")))
    assert config["auth_mode"] == "token"
    request = Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in config["available_node_types"].values():
        validate_parameters(node["node_config"] | {"MinCount": 1, "MaxCount": 1}, request)
        assert node["node_config"].keys() >= {"ImageId", "IamInstanceProfile"}  # no usable defaults
        assert node["node_config"]["InstanceType"] in request.members["InstanceType"].enum


def test_limits_of_aws_config_are_read_from_the_monitor_of_the_same_session():
    options = ["--logs-dir=/tmp/ray/session_a/logs", f"--autoscaling-config={CLUSTER}/aws.yaml"]
    command = [sys.executable, "-c", "print(flush=True); input()", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as monitor:
        monitor.stdout.readline()
        assert read_max_resources("session_a", 64) == [{"CPU": 48, "GPU": 4}] * 4
        assert len(read_max_resources("session_a", 3)) == 3
        assert read_max_resources("session_b", 64) == []
        monitor.communicate(b"\n")


def test_limits_of_kuberay_autoscaler_are_read_from_the_ray_cluster(monkeypatch):
    manifest = load_yaml("kuberay/ray-cluster.yaml")
    manifest["metadata"]["namespace"] = "default"
    paths = {"rayclusters/distmc": manifest}
    monkeypatch.setattr(KubernetesHttpApiClient, "get", lambda _, path: paths[path])
    monkeypatch.setenv("RAY_CLUSTER_NAME", "distmc")
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "default")
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start --head --block")
    assert read_max_resources("session", 64) == []
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start --head --block --no-monitor")
    assert [(node["CPU"], node["GPU"]) for node in read_max_resources("session", 64)] == [
        (44, 4)
    ] * 2


@pytest.mark.parametrize("name", ["ray-cluster.yaml", "ray-job.yaml"])
def test_kuberay_manifests_are_valid(name):
    spec = load_yaml(f"kuberay/{name}")["spec"]
    spec = spec.get("rayClusterSpec", spec)
    assert (spec["rayVersion"], spec["authOptions"]) == (ray.__version__, {"mode": "token"})
    metadata = {"name": "distmc", "namespace": "default"}
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.utils.latest_version(), strict=True)
    config = _derive_autoscaling_config_from_ray_cr({"metadata": metadata, "spec": spec})
    nodes = config["available_node_types"].values()
    assert sum(node["max_workers"] * node["resources"].get("GPU", 0) for node in nodes) == 8


def test_ray_job_entrypoint_parses_as_a_distmc_command():
    spec = load_yaml("kuberay/ray-job.yaml")["spec"]
    check_runtime_env(yaml.safe_load(spec["runtimeEnvYAML"]))
    _, command_name, *arguments = shlex.split(spec["entrypoint"])
    parsed = (
        typer.main.get_command(app).commands[command_name].make_context(command_name, arguments)
    )
    assert parsed.params["workers"] == 8


def test_dockerfile_copies_existing_paths_and_runs_as_non_root():
    commands = dockerfile.parse_file(str(CLUSTER / "Dockerfile"))  # BuildKit's own parser
    assert {command.cmd.lower() for command in commands} <= set(dockerfile.all_cmds())
    copied = [name for command in commands if command.cmd == "COPY" for name in command.value[:-1]]
    assert {"pyproject.toml", "distmc", "configs"} <= set(copied)
    assert all((REPOSITORY / name).exists() for name in copied)
    [environment] = [command.value for command in commands if command.cmd == "ENV"]
    assert "/usr/local/nvidia/lib64" in environment  # GKE's driver
    assert [command.value for command in commands if command.cmd == "USER"] == [("1000",)]


def test_cluster_files_contain_no_secrets():
    for path in CLUSTER.rglob("*.yaml"):
        assert not re.search(r"AWS_(SECRET|ACCESS)|RAY_AUTH_TOKEN", path.read_text()), path
