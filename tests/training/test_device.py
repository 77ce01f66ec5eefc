"""The warning about an unused accelerator, on stand-ins for the system's files."""

import pytest

from actbench.training import device


def member(group, address, vendor, kind):
    return {f"groups/{group}/devices/{address}/vendor": vendor, f"groups/{group}/devices/{address}/class": kind}


VFIO = {"dev/vfio/vfio": "", "dev/vfio/0": ""}


@pytest.mark.parametrize(
    ("files", "extra"),
    [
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
        monkeypatch.setattr(device, constant, tmp_path / folder)
    monkeypatch.setattr(device, "on_cpu", lambda: True)
    warning = device.unused_accelerator()
    assert (warning and warning.split("`")[1]) == extra
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    assert device.unused_accelerator() is None
