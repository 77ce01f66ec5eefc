"""Which devices a Ray task may open. A stand-in for Ray runs the task in this process, and hides no device."""

import os
import signal
from collections import deque
from types import SimpleNamespace

import jax
import pytest

from actbench.config.settings import ClusterSettings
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
    ((_, ending),) = engine.run(deque([ClusterTask("out", "train")]), lambda: None)
    assert seen == [expected]
    assert advice in ending.warnings[0]
