"""Planning and lowering for devices that are not there, and the warning about an unused accelerator."""

import ast
import dataclasses
from pathlib import Path

import pytest

import actbench
from actbench.config import load_config
from actbench.study.plan import make_plan
from actbench.target import Target, unused_accelerator
from actbench.training.programs import Programs
from tests.small import ONE_ARM
from tests.training.targets import H100


def member(group, address, vendor, kind):
    return {f"groups/{group}/devices/{address}/vendor": vendor, f"groups/{group}/devices/{address}/class": kind}


VFIO = {"dev/vfio/vfio": "", "dev/vfio/0": ""}


@pytest.mark.parametrize(
    ("files", "extra"),
    [
        pytest.param({}, None, id="none"),
        pytest.param({"dev/nvidia0": ""}, "cuda", id="a GPU"),
        pytest.param({"dev/accel0": ""}, "tpu", id="an older TPU"),
        pytest.param(VFIO | member(0, "0000:00:04.0", "0x1ae0", "0xff0000"), "tpu", id="a TPU"),
        pytest.param(VFIO, "tpu", id="a group whose members are hidden"),
        pytest.param({"dev/vfio/vfio": ""}, None, id="only the VFIO module"),
        pytest.param(VFIO | member(0, "0000:01:00.0", "0x10de", "0x030000"), None, id="a GPU for a virtual machine"),
        pytest.param(VFIO | member(0, "0000:00:05.0", "0x1ae0", "0x020000"), None, id="Google's network card"),
        pytest.param(VFIO | {"groups/0/devices/mediated/name": ""}, None, id="not a PCI device"),
        pytest.param({"dev/accel/accel0": ""}, None, id="a laptop's NPU"),
        pytest.param({"dev/dxg": "", "wsl/libcuda.so.1": "", "wsl/libd3d12.so": ""}, "cuda", id="WSL2"),
        pytest.param({"dev/dxg": ""}, "cuda", id="a container in WSL2"),
        pytest.param({"dev/dxg": "", "wsl/libd3d12.so": ""}, None, id="WSL2 with another make"),
    ],
)
def test_only_a_device_that_jax_could_use_is_pointed_out(monkeypatch, tmp_path, files, extra):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    for constant, folder in (("_DEVICE_FILES", "dev"), ("_IOMMU_GROUPS", "groups"), ("_WSL_DRIVERS", "wsl")):
        monkeypatch.setattr(f"actbench.target.{constant}", tmp_path / folder)
    warning = unused_accelerator(Target("cpu", "a CPU", 2**30))
    assert (warning and warning.split("`")[1]) == extra
    assert unused_accelerator(H100) is None


def test_only_one_module_asks_jax_for_its_devices():
    questions = {"devices", "local_devices", "device_count", "local_device_count", "default_backend", "get_backend"}
    root, asking = Path(actbench.__file__).parent, set()
    for file in root.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            is_used = (
                isinstance(node, ast.Attribute) and node.attr in questions and ast.unparse(node).startswith("jax.")
            )
            is_from_jax = isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "jax"
            if is_used or (is_from_jax and questions & {alias.name for alias in node.names}):
                asking.add(file.relative_to(root).as_posix())
    assert asking == {"target.py"}


@pytest.mark.parametrize(
    ("target", "packing", "layout", "precision"),
    [
        (H100, "auto", (8, 8), "tf32"),
        (H100, "fsdp", (None, 8), "tf32"),
        (Target("tpu", "TPU v5e", 16 * 2**30), "sharded", (None, 8), "bfloat16"),
    ],
)
def test_a_study_is_planned_and_lowered_for_absent_devices(small, monkeypatch, target, packing, layout, precision):
    target = dataclasses.replace(target, device_count=8)
    config = load_config(small.config, [*ONE_ARM, "seeds=1,2,3,4,5,6,7,8", f"execution.packing={packing}"])
    here = make_plan(config)
    monkeypatch.setattr(Target, "local", lambda: pytest.fail("the live device was asked"))
    plan = make_plan(config, target=target)
    (arm,) = plan.arms
    workload, job = arm.job(arm.record.swap, 1)
    program = Programs(plan.manifest).of(workload)
    assert (plan.target, plan.manifest.arms) == (target, here.manifest.arms)
    assert (program.stack_size, program.devices) == layout
    assert (program.environment.device, program.environment.precision) == (target.name, precision)
    assert "mhlo.num_partitions = 8" in program.lowered_chunk(job).as_text()
    with pytest.raises(actbench.ActbenchError, match="that device is not here"):
        program.compiled_chunk(job)


def test_planning_holds_a_model_against_the_targets_memory(small):
    config = load_config(small.config, [*ONE_ARM, "models=mlp(width=100000, depth=2)"])
    with pytest.raises(actbench.InputError, match=r"of 80\.0 GiB"):
        make_plan(config, target=H100)
    assert make_plan(config, target=dataclasses.replace(H100, device_count=8)).manifest.arms[0].params > 10**10
