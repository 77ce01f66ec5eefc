"""`plan --on` and `profile --on`, through XLA's GPU compiler."""

import json
import re
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import actbench
from actbench import InputError
from actbench.cards import CARDS
from actbench.cli.app import app
from actbench.forecast import packs
from actbench.forecast.kernels import read_kernels
from actbench.models import kernels as layers
from actbench.target import Target

TEXT = ("data.vocab_size=512", "activations=gelu", "tune.learning_rates=", "seeds=5,6", "train.dtype=bfloat16")
LLAMA = (*TEXT, "models=llama(width=1024, depth=1, heads=8, context=512)")


def plan(on, *overrides, config=None):
    answer = actbench.plan(config or actbench.default_config(), on=on, overrides=overrides)
    return json.loads(answer.report("json")), " ".join(answer.report("text").split())


def kernels_of(function, *arrays, on="h100"):
    target = Target.of(on)
    traced = jax.jit(function, out_shardings=target.lone_sharding).trace(*arrays)
    compiled = target.lower(traced).compile(target.compiler_options())
    return read_kernels(compiled.as_text(), target.card)


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


@pytest.mark.parametrize("card", CARDS)
def test_every_card_compiles_and_a_product_counts_its_flops(card):
    (kernel,) = kernels_of(jnp.matmul, array(512, 256), array(256, 1024), on=card)
    assert (kernel.kind, kernel.flops) == ("matmul", 2 * 512 * 256 * 1024)
    assert kernel.bytes == 2 * (512 * 256 + 256 * 1024 + 512 * 1024)


def test_the_compilers_own_calls_have_their_textbook_flops():
    def loss(images, filters, queries, layers):
        features = jax.lax.conv_general_dilated(images, filters, (2, 2), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
        attended = jax.nn.dot_product_attention(queries, queries, queries, is_causal=True, implementation="cudnn")
        hidden, _ = jax.lax.scan(lambda x, weights: (jnp.tanh(x @ weights), None), layers[0], layers)
        return sum(jnp.square(each.astype(jnp.float32)).sum() for each in (features, attended, hidden))

    arrays = array(8, 33, 33, 16), array(3, 3, 16, 32), array(2, 128, 4, 64), array(5, 256, 256)
    kernels = kernels_of(jax.grad(loss, (0, 1, 2, 3)), *arrays)
    flops = {kind: sum(k.flops for k in kernels if k.kind == kind) for kind in ("convolution", "attention", "matmul")}
    # A backward pass has two products for each of the forward pass. Fused attention recomputes its scores too.
    assert flops == {
        "convolution": 3 * 2 * (8 * 16 * 16 * 32) * (3 * 3 * 16),
        "attention": 7 * 2 * (2 * 4 * 128 * 128 * 64) / 2,
        "matmul": 5 * 3 * 2 * 256**3,
    }


def attention_gradient(capability):
    def loss(queries):
        with layers.using(layers.Kernels(fused_attention=True, compute_capability=capability, cudnn=True)):
            return layers.attend(queries, queries, queries, causal=True).astype(jnp.float32).sum()

    return jax.grad(loss)


def test_attention_costs_the_same_when_it_is_hidden_from_cudnn(monkeypatch):
    """Every jaxlib after 0.10.2 needs that, and CI has 0.10.2."""
    plain = kernels_of(attention_gradient(9), array(2, 128, 4, 64))
    monkeypatch.setattr("actbench.target._PLANS_ATTENTION", True)
    hidden = kernels_of(attention_gradient(9), array(2, 128, 4, 64))
    assert [(k.kind, k.bytes, k.flops) for k in hidden] == [(k.kind, k.bytes, k.flops) for k in plain]

    target = Target.of("h100")
    text = target.lower(jax.jit(attention_gradient(9)).trace(array(2, 128, 4, 64))).as_text()
    assert set(re.findall(r"(\w*)__cudnn\$fmha", text)) == {"absent"}


@pytest.mark.parametrize(("card", "fused"), [("h100", 2), ("a100", 0)])
def test_heads_of_256_are_fused_on_the_cards_that_can(card, fused):
    kernels = kernels_of(attention_gradient(CARDS[card].compute_capability), array(2, 128, 2, 256), on=card)
    assert sum(kernel.kind == "attention" for kernel in kernels) == fused


BESIDE_A_CARD = """import os, actbench, jax
from jax._src import hardware_utils
from actbench.runtime import on_cpu
from actbench.target import Target

hardware_utils.has_visible_nvidia_gpu = lambda: True
with on_cpu():
    Target.of("h100").lone_sharding
print(Target.local().platform, os.getenv("JAX_SKIP_CUDA_CONSTRAINTS_CHECK"), os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE"))
"""


def test_after_a_forecast_a_card_without_its_libraries_stays_unused(monkeypatch):
    for name in ("JAX_PLATFORMS", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "XLA_PYTHON_CLIENT_PREALLOCATE"):
        monkeypatch.delenv(name, raising=False)
    done = subprocess.run([sys.executable, "-c", BESIDE_A_CARD], capture_output=True, text=True)
    assert done.stdout.split() == ["cpu", "None", "false"], done.stderr


def test_a_language_model_needs_no_data_and_is_compiled_once(monkeypatch):
    overrides = (*LLAMA, "activations=gelu,swiglu", "train.steps=100000", "train.batch_size=64")
    found, text = plan("h100x8", *overrides)
    first, second = found["forecast"]
    assert {"model", "rung", "activation", "device", "devices", "memory_bytes", "fits", "step_seconds"} <= set(first)
    assert (first["devices"], first["packing"], first["fits"], first["time_ratio"]) == (8, "sharded", True, 1)
    assert second["time_ratio"] == pytest.approx(second["step_seconds"] / first["step_seconds"])
    assert 0 < first["communication_seconds"] < first["step_seconds"]
    # Every card holds the weights, two moments and the best weights, and no card exceeds its peak rate.
    assert first["memory_bytes"] > 4 * 4 * found["arms"][0]["params"]
    assert first["step_seconds"] > found["arms"][0]["flops"] / 8 / 989e12
    training = 2 * 100_000 * (first["step_seconds"] + second["step_seconds"]) / 3600
    assert training < found["hours"]["least"] <= found["hours"]["most"]
    assert "These are estimates" in text
    assert "The data was not read" in text
    assert not re.search("training tokens|passes over", text), "Nothing is said of the stand-in as if it were data."

    monkeypatch.setattr(packs, "read_kernels", None)
    assert plan("h100x8", *overrides)[0] == found


def test_memory_counts_the_resident_data_and_each_pack(small):
    rows = 100_000
    small.write_data(x_train=np.random.default_rng(0).random((rows, 6), np.float32), y_train=np.arange(rows) % 3)
    arm = ("activations=relu", "execution.packing=stacked", "execution.stack_size=2")
    one, two = (plan("l4", *arm, f"execution.workers={n}", config=small.config)[0]["forecast"][0] for n in (1, 2))
    assert (one["stack_size"], one["packs_at_once"], two["packs_at_once"]) == (2, 1, 2)
    data = 2 * one["memory_bytes"] - two["memory_bytes"]
    assert data == (rows + 45 + 50) * (6 * 4 + 4)


MEASURING = """import resource, sys
from actbench.cli import main
try:
    main()
finally:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr)"""


def test_billions_of_weights_are_never_allocated_and_the_named_fix_works(tmp_path):
    config = tmp_path / "large.py"
    config.write_text("import actbench\nget_config = actbench.default_config\n")
    overrides = (*TEXT, "models=llama(width=24576, depth=1, heads=192, context=1024)")
    command = ["plan", str(config), "--out", str(tmp_path / "out"), *(x for o in overrides for x in ("--set", o))]
    done = subprocess.run([sys.executable, "-c", MEASURING, *command, "--on", "h100"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stderr.split()[-1]) < 4 * 2**20, "The weights alone have 27 GiB."
    assert ".cc:" not in done.stderr
    fix = re.search(r"does not fit .* It fits with (--on h100x.*?): compiled", " ".join(done.stdout.split()))

    followed = CliRunner().invoke(app, [*command, *shlex.split(fix[1]), "--json"], catch_exceptions=False)
    (row,) = json.loads(followed.stdout)["forecast"]
    assert (row["packing"], row["fits"]) == ("fsdp", True)
    assert not (tmp_path / "out").exists()


def test_only_the_rung_that_is_too_large_gets_a_fix():
    rungs = {"S": {"train.batch_size": 16}, "L": {"train.batch_size": 4096}}
    found, text = plan("l4", *LLAMA, f"ladder={json.dumps(rungs)}")
    assert [(row["rung"], row["fits"]) for row in found["forecast"]] == [("S", True), ("L", False)]
    assert [(rung["peak_bytes"] > 0, rung["measured"]) for rung in found["rungs"]] == [(True, False)] * 2
    (fix,) = found["forecast_details"]["fixes"]
    assert (fix["rung"], fix["on"], list(fix["changes"])) == ("L", "l4", ["train.accumulate"])
    assert f"train.accumulate={fix['changes']['train.accumulate']} in that rung" in text

    rungs["L"] |= fix["changes"]
    assert all(row["fits"] for row in plan("l4", *LLAMA, f"ladder={json.dumps(rungs)}")[0]["forecast"])


@pytest.mark.parametrize(
    ("on", "overrides", "message"),
    [
        (
            "h100x8",
            ["train.batch_size=12"],
            r"train.batch_size=12 does not divide over 8 cards. Set train.batch_size=16",
        ),
        ("h100x3", ["train.batch_size=64", "train.accumulate=2"], r"micro-batch of 32 .* over 3 cards.*batch_size=66"),
        ("h100x8", ["execution.stack_size=6"], r"stack_size=6 does not divide over 8 cards"),
        ("h100x7", ["train.batch_size=14", "execution.packing=fsdp"], r"weights do not divide over 7 .* 4,096"),
    ],
)
def test_a_size_that_does_not_divide_over_the_cards_is_named(on, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(on, *LLAMA, *overrides)


CALLING_BACK = """import actbench, jax, numpy

@actbench.activation
def outside(z):
    return z + jax.pure_callback(numpy.tanh, z, jax.lax.stop_gradient(z), vmap_method="expand_dims")
"""


def test_an_arm_that_calls_back_into_python_gets_no_estimate(small):
    (small.root / "outside.py").write_text(CALLING_BACK)
    with pytest.raises(InputError, match=r"outside in mlp.* calls code outside XLA"):
        plan("h100", "plugins=outside.py", "activations=outside", config=small.config)


RUNNING = """import sys
from actbench.cli import main
try:
    main()
finally:
    print("loaded" if "xla_cuda_plugin.so" in open("/proc/self/maps").read() else "not loaded")"""


def test_a_cpu_run_leaves_the_compiler_alone_and_its_report_can_gain_estimates(small):
    command = [sys.executable, "-c", RUNNING, *small.command("run", "tune.learning_rates=")]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("not loaded\n")
    assert not re.search("(?i)cuda|traceback|plugin", done.stderr)

    before = small.report()
    shown = CliRunner().invoke(app, ["profile", str(small.out), "--on", "a100"], catch_exceptions=False)
    assert "estimated cost on one NVIDIA A100" in shown.stdout
    assert "estimated cost on one NVIDIA A100" in (small.out / "report.html").read_text(encoding="utf-8")
    after = small.report()
    assert [row["activation"] for row in after.pop("forecast")] == ["relu", "tanh"]
    assert after == before
