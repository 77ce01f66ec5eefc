"""Which devices a driver opens, and how much of a GPU's memory a process may take."""

import json
import os
import subprocess
import sys

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

import actbench
from actbench.errors import InputError
from actbench.executors import worker
from actbench.executors.worker import ClusterTask

_MEMORY_VARIABLES = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


@pytest.fixture
def environment(monkeypatch):
    """A copy of the environment, without the variables that say how JAX uses a GPU's memory."""
    copy = {name: value for name, value in os.environ.items() if name not in _MEMORY_VARIABLES}
    monkeypatch.setattr(os, "environ", copy)
    return copy


@pytest.mark.parametrize(
    ("given", "preallocates", "fraction"),
    [
        ({}, False, 0.9),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "0"}, False, 0.9),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, True, None),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".4"}, False, 0.4),
        ({"XLA_CLIENT_MEM_FRACTION": ".4"}, False, 0.4),
    ],
)
def test_a_worker_may_use_most_of_a_card_unless_the_user_says_otherwise(
    tmp_path, environment, given, preallocates, fraction
):
    environment.update(given)
    worker.perform(ClusterTask(str(tmp_path / "absent"), "train"))
    options = generate_pjrt_gpu_plugin_options()  # jaxlib passes these to the GPU's client.
    assert (options["preallocate"], options.get("memory_fraction")) == (preallocates, fraction)


def test_a_run_from_python_may_use_most_of_a_card_even_if_its_config_opens_it(small, environment):
    small.config.write_text("import os\nraise RuntimeError(os.environ['XLA_PYTHON_CLIENT_MEM_FRACTION'])")
    with pytest.raises(InputError, match=r"0\.9"):
        actbench.run(small.config, small.out)


NOTEBOOK = """
import json, sys
import jax, jaxlib.xla_client, actbench
from jax.extend.backend import register_backend_factory
from actbench.cli import main
from actbench.executors import cluster
from actbench.target import Target

config, out, way = sys.argv[1:]
seen, card = {"opened": []}, jaxlib.xla_client.make_cpu_client(num_devices=3)


def open_card():
    seen["opened"].append("in the driver" if "kept" not in globals() else "afterwards")
    return card


def find_engine(*_):
    global array
    array, seen["devices"] = jax.numpy.arange(3.0), [Target.local().device_count]
    raise actbench.InputError("enough")


register_backend_factory("card", open_card, priority=1000)
cluster.find_engine = find_engine
try:
    sys.argv[1:] = ["run", config, "--out", out, "--executor", "slurm"]
    main() if way == "command" else actbench.run(config, out, executor="ray")
except (actbench.InputError, SystemExit):
    kept = array
seen["devices"].append(Target.local().device_count)
seen["sum"] = float(jax.jit(lambda x, y: (x + y + kept).sum())(kept, jax.numpy.ones(3)))
seen["fraction"] = jaxlib.xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"]
print(json.dumps(seen))
"""


@pytest.mark.parametrize("way", ["python", pytest.param("command", marks=pytest.mark.slow)])
def test_a_driver_opens_no_accelerator_and_its_process_can_afterwards(small, environment, way):
    """A second CPU client with three devices stands in for the accelerator. The config itself computes with JAX."""
    small.config.write_text(small.config.read_text().replace('"relu", "tanh"', '"relu"') + "import jax\njax.devices()")
    environment.pop("JAX_PLATFORMS", None)
    command = [sys.executable, "-c", NOTEBOOK, small.config, small.out, way]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"opened": ["afterwards"], "devices": [1, 3], "sum": 9, "fraction": 0.9}
