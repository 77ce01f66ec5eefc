"""Which devices a Ray task may open. A stand-in for Ray runs the task in this process, and hides no device."""

import os
import signal
from collections import deque
from types import SimpleNamespace

import jax
import pytest
import ray
from ray._private.accelerators import TPUAcceleratorManager

from actbench.config.cluster import ClusterSettings
from actbench.errors import InputError
from actbench.executors import on_ray
from actbench.executors.worker import ClusterTask, Ending
from actbench.study.progress import Progress


@pytest.fixture
def gpu_node(monkeypatch):
    stand_in = SimpleNamespace(
        is_initialized=lambda: True,
        nodes=lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": 2, "TPU": 4}}],
        remote=lambda **_: lambda function: SimpleNamespace(remote=function),
        wait=lambda references, **_: (references, []),
        get=lambda reference: reference,
    )
    monkeypatch.setattr(on_ray, "ray", stand_in)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("actbench.target.unused_accelerator", lambda target: "Install the extra.")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", platforms)


@pytest.mark.usefixtures("gpu_node")
@pytest.mark.parametrize(
    ("asked", "expected", "advice"),
    [
        ({}, ("cpu", "cpu", ""), "Set cluster.gpus"),
        ({"gpus": 1}, (None, None, "0,1"), "Install"),
        ({"resources": {"TPU": 4}}, (None, None, "0,1"), "Install"),
    ],
)
def test_a_task_that_asks_for_no_accelerator_sees_none(monkeypatch, asked, expected, advice):
    def perform(task):
        seen.append((jax.config.values["jax_platforms"], *map(os.getenv, ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"))))
        return Ending(warnings=("Install the extra.",))

    seen, engine = [], on_ray.RayEngine(ClusterSettings(**asked), Progress())
    monkeypatch.setattr(on_ray, "perform", perform)
    engine.connect()
    ((_, ending),) = engine.run(deque([ClusterTask("out", "train", needs_accelerator=bool(asked))]), lambda: None)
    assert seen == [expected]
    assert advice in ending.warnings[0]


@pytest.mark.usefixtures("gpu_node")
@pytest.mark.parametrize(
    ("asked", "on_host", "per_chip", "layout"), [(4, 4, 1, "2,2,1"), (8, 8, 1, "2,4,1"), (8, 8, 2, "2,2,1")]
)
def test_a_task_on_a_slice_of_several_hosts_waits_for_no_other(monkeypatch, asked, on_host, per_chip, layout):
    """Ray's own code prepares the environment, on the second of four hosts. The layouts are those of Ray's table."""
    on_slice = {"TPU_HOST_BOUNDS": "2,2,1", "TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "a,b,c,d"}
    on_slice |= {"TPU_PROCESS_ADDRESSES": "a:1,b:1,c:1,d:1", "RAY_TPU_RESOURCE_PER_CHIP": str(per_chip)}
    monkeypatch.setattr(os, "environ", dict(on_slice))
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: on_host)
    TPUAcceleratorManager.set_current_process_visible_accelerator_ids(list(map(str, range(asked))))
    assert os.environ == on_slice

    seen, engine = {}, on_ray.RayEngine(ClusterSettings(resources={"TPU": asked}), Progress())
    monkeypatch.setattr(on_ray, "perform", lambda task: seen.update(os.environ) or Ending())
    engine.connect()
    list(engine.run(deque([ClusterTask("out", "train", needs_accelerator=True)]), lambda: None))
    assert {seen["TPU_HOST_BOUNDS"], seen["TPU_PROCESS_BOUNDS"]} == {"1,1,1"}
    assert {seen["TPU_CHIPS_PER_HOST_BOUNDS"], seen["TPU_CHIPS_PER_PROCESS_BOUNDS"]} == {layout}
    assert (seen["TPU_WORKER_ID"], seen["TPU_WORKER_HOSTNAMES"]) == ("0", "localhost")
    assert "TPU_PROCESS_ADDRESSES" not in seen


@pytest.mark.usefixtures("gpu_node")
def test_a_number_of_chips_that_ray_cannot_give_is_refused(monkeypatch):
    monkeypatch.setattr(on_ray.ray, "remote", ray.remote)  # Declaring a function starts no Ray.
    with pytest.raises(InputError, match=r"cluster.resources: .*\(1, 2, 4, 8\)"):
        on_ray.RayEngine(ClusterSettings(resources={"TPU": 3}), Progress()).connect()
