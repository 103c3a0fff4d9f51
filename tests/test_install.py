"""An installed distmc works without its source checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(tree):
    run_command(sys.executable, "-m", "build", "--no-isolation", tree)  # via the sdist
    return next(tree.glob("dist/*.whl"))


def create_git_url(tree):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", "."), (*identity, "commit", "-m", "All")):
        run_command("git", *step, cwd=tree)
    return f"git+{tree.as_uri()}"


@pytest.mark.parametrize(
    ("build_package", "preset", "epochs"), [(build_wheel, "mccl", 1), (create_git_url, "bpmf", 10)]
)
def test_installed_package_trains(build_package, preset, epochs, tmp_path):
    tree, site = tmp_path / "tree", tmp_path / "site"
    shutil.copytree(REPOSITORY, tree, ignore=shutil.ignore_patterns(".*", "runs", "dist", "__py*"))
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    run_command(*pip, "--target", site, build_package(tree))
    shutil.rmtree(tree)
    if preset == "mccl":  # its kernels take minutes to compile; bpmf covers an empty cache
        for cached in REPOSITORY.glob("distmc/**/*.nb[ci]"):
            copy = site / cached.relative_to(REPOSITORY)
            copy.parent.mkdir(exist_ok=True)
            shutil.copy(cached, copy)

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    script = "import distmc.config as c; print(c.find_presets()['mccl'])"
    assert run_command(sys.executable, "-c", script, **options).startswith(str(site))
    assert (site / "distmc/configs/spaces/mccl.yaml").exists()
    assert (site / "distmc/reporting/templates/sweep.html").exists()
    arguments = ("train", "demo", "--epochs", epochs, "--config", preset)
    run_command(site / "bin/distmc", *arguments, **options)
    metrics = json.loads((tmp_path / f"runs/demo-{preset}/metrics.json").read_text())
    assert metrics["test"]["rmse"] < metrics["biases"]["test"]["rmse"]
