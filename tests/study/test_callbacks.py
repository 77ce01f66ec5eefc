"""What a trace cannot show is observed before a run is reused, and before two activations are pooled as one."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from actbench import InputError, api
from actbench.report.several import pool
from actbench.study import specs

pytestmark = pytest.mark.usefixtures("quick_compilation")

ONE_RUN = ("plugins=plugin.py", "activations=mine", "tune.learning_rates=", "seeds=5", "train.steps=10")
CALLBACK = """import pathlib
import jax, numpy as np
import actbench

def on_host(z):
    limit = float(pathlib.Path(__file__).with_name("limit.txt").read_text())
    return np.clip(np.asarray(z), 0, limit)

@actbench.activation
@jax.custom_jvp
def mine(z):
    return jax.pure_callback(on_host, jax.ShapeDtypeStruct(z.shape, z.dtype), z, vmap_method="expand_dims")

mine.defjvp(lambda z, t: (mine(*z), (z[0] > 0) * t[0]))
"""
CONSTANT = """import pathlib
import jax.numpy as jnp
import actbench

LIMIT = float(pathlib.Path(__file__).with_name("limit.txt").read_text())

@actbench.activation
def mine(z):
    return jnp.clip(z, 0, LIMIT)
"""


def write(small, limit, plugin=CALLBACK):
    (small.root / "plugin.py").write_text(plugin)
    (small.root / "limit.txt").write_text(str(limit))


@pytest.mark.slow
def test_a_file_that_a_callback_reads_decides_what_is_reused(small):
    write(small, 6)
    first = small.run(*ONE_RUN, "budget.match=flops").runs
    write(small, 0.25)
    with pytest.raises(InputError, match="code has changed"):
        api.look(small.out)
    second = small.run(*ONE_RUN).runs
    assert (second.id[0] != first.id[0], second.val_loss[0] != first.val_loss[0]) == (True, True)
    write(small, 6)
    assert api.plan(small.config, small.out, ONE_RUN)[1].runs == 0


def digest_of(on_host, size=3):
    shape = jax.ShapeDtypeStruct((size, size), jnp.float32)
    return specs._digest(lambda x: jax.pure_callback(on_host, shape, x @ x.T + jnp.eye(size)), [], shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, value: np.minimum(x, 1000 * value),
        lambda x, value: value * np.linalg.cholesky(x),
        lambda x, value: value * x if np.allclose(x, x.T) else 1 / 0,
    ],
    ids=["far out", "most inputs refused", "all inputs refused"],
)
def test_a_value_that_a_callback_holds_changes_the_digest(function):
    held = {"value": 1}
    digests = []
    for held["value"] in (1, 2, 1):
        digests.append(digest_of(lambda x: function(np.asarray(x), held["value"])))
    assert digests[0] == digests[2] != digests[1]


def test_a_file_counts_even_where_no_probe_meets_the_change(tmp_path):
    file, digests = tmp_path / "special.txt", []
    for special in ("0.123", "0.124", "0.123"):
        file.write_text(special)
        digests.append(digest_of(lambda x: np.where(x == float(file.read_text()), np.float32(0), x)))
    assert digests[0] == digests[2] != digests[1]


def test_a_mutable_array_that_the_code_reads_changes_the_digest():
    held, digests = jax.new_ref(jnp.zeros(2)), []
    for value in (1.0, 2.0, 1.0):
        held[0] = value
        digests.append(specs._digest(lambda x: x + held[...], [], np.float32(1)))
    assert digests[0] == digests[2] != digests[1]


def test_a_callback_that_only_logs_is_not_called():
    calls = []
    specs._digest(lambda x: (jax.debug.callback(calls.append, x), x)[1], [], np.float32(1))
    assert calls == []


def as_released(folder):
    """Remove what released folders lack."""
    stored = json.loads((folder / "study.json").read_text())
    for arm in stored["arms"]:
        arm.pop("function", None)
    (folder / "study.json").write_text(json.dumps(stored))


@pytest.mark.slow
def test_pool_tells_activations_apart_by_what_they_compute(small):
    """A limit of 7 or of 8 lies beyond the stored curve, so only the digests show the difference."""
    for out, limit, seed, width, comment in (
        ("a", 7, 5, 8, ""),
        ("b", 8, 6, 8, ""),
        ("c", 7, 7, 9, "\nUNUSED = 1\n"),
        ("d", 1, 8, 9, ""),
        ("e", 7, 9, 9, ""),
    ):
        write(small, limit, CONSTANT + comment)
        arms = "activations=relu,tanh,mine", f"seeds={seed}", f"models=mlp(width={width}, depth=1)"
        small.run(*ONE_RUN, *arms, out=out)

    def left_out(other):
        found = json.loads(pool([small.root / "a", small.root / other])("json", 80))
        assert len(found["standings"]) == (2 if found["left_out"] else 3)
        return [name.partition(" of ")[0] for name in found["left_out"]]

    assert [left_out(other) for other in "bcde"] == [["mine", "mine"], [], ["mine", "mine"], []]
    for out in "abde":
        as_released(small.root / out)
    assert [left_out(other) for other in "bde"] == [["mine", "mine"], ["mine", "mine"], []]
