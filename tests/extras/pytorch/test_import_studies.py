"""Studies of imported activations: training, reuse, and going on without PyTorch or the original file."""

import collections
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

import actbench
from actbench.activations import ACTIVATIONS
from actbench.executors.worker import ClusterTask
from actbench.report.publishing import publish
from actbench.resolve import resolve
from actbench.store import StudyFolder
from actbench.translation.imports import Imports, with_files_moved

MINE = """import torch
from torch import nn

class QELU(nn.Module):
    def __init__(self, channels, alpha=1.0):
        super().__init__()
        self.alpha = nn.Parameter(torch.full((channels,), alpha))
        self.beta = nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return torch.where(x > 0, x + self.beta * x * x, self.alpha * torch.expm1(x.clamp(max=0)))

class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient

def named(x, name="tanh"):
    return getattr(torch, name)(x)

def broken(x):
    return x.missing
"""
QELU = 'torch("secret/mine.py:QELU", alpha=0.5)'
UNTUNED = ("tune.learning_rates=", "budget.tolerance=0.1")
WITHOUT_PYTORCH = """import sys
sys.modules["torch"] = None
import actbench
from actbench.executors.worker import ClusterTask, perform
from actbench import api

out, copy, again, lost = sys.argv[1:]
ending = perform(ClusterTask(out, "train", (lost,)))
assert ending.cause is None, ending
results = actbench.run(out, out)
assert results.model(lost)(__import__("numpy").ones((1, 6), "f")).shape == (1, 3)
api.look(out)
actbench.run(copy, again, overrides=[f"data.source={out}/../data.npz"])
"""


@pytest.fixture
def mine(small, monkeypatch):
    monkeypatch.setattr(ACTIVATIONS, "own", {})
    (small.root / "secret").mkdir()
    (file := small.root / "secret" / "mine.py").write_text(MINE)
    return file


def losses(results):
    return {run_id: record.final_loss for run_id, record in results.study.runs.items()}


def test_a_study_goes_on_without_pytorch_and_without_the_file(small, mine):
    text = small.config.read_text().replace("import actbench", "import actbench, torch")
    small.config.write_text(text.replace('"tanh"', f"{QELU!r}, actbench.from_torch(torch.nn.GLU(), name='halved')"))
    results = small.run(*UNTUNED, "decision.margin=0.5")
    _, arm, halved = results.study.manifest.arms
    lost, folder = arm.swap.run_id(5), StudyFolder(small.out)
    knobs = {name.rpartition("/")[2]: value for name, value in folder.weights(lost).items() if "/knobs/" in name}
    assert (knobs["alpha"].shape, knobs["beta"].shape) == ((arm.width,), ())
    assert np.ptp(knobs["alpha"]) > 0
    assert knobs["beta"] != np.float32(0.1)
    assert halved.width < results.study.manifest.arms[0].width

    publish(small.out, copy := small.root / "copy")
    assert not [file for file in copy.rglob("*.*") if re.search(b"secret|mine", file.read_bytes())]
    with pytest.raises(actbench.InputError, match="A published copy has no weights"):
        actbench.load(copy).to_torch(lost)
    mine.unlink()
    (small.out / "runs" / lost / "record.json").unlink()
    assert ClusterTask(str(small.out), "train", (lost,)).due(folder.manifest())
    command = [sys.executable, "-c", WITHOUT_PYTORCH, small.out, copy, small.root / "again", lost]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ, check=False)
    assert ended.returncode == 0, ended.stderr
    assert losses(actbench.load(small.out)) == losses(actbench.load(small.root / "again")) == losses(results)


@pytest.mark.usefixtures("quick_compilation")
def test_runs_are_reused_by_behaviour_and_never_after_a_change(small, mine):
    arm = (f"activations={QELU}", *UNTUNED)
    first = losses(small.run(*arm))
    mine.write_text("# A comment.\n" + MINE.replace("x.clamp(max=0)", "torch.clamp(x, None, 0.0)"))
    assert losses(small.run(*arm)) == first

    mine.write_text(MINE.replace("x * x", "x * x * x"))
    continued = actbench.run(small.out, small.out)
    assert losses(continued) == first
    assert "goes on with the earlier code" in " ".join(continued.study.manifest.warnings)
    changed = small.run(*arm)
    assert not losses(changed).keys() & first.keys()
    assert "so those are not reused" in " ".join(changed.study.manifest.warnings)


def test_an_imported_silu_scores_as_the_built_in(small):
    both = 'activations=silu,torch("torch.nn:SiLU"),swiglu,gated(torch("torch.nn.functional:silu"))'
    study = small.run(both, *UNTUNED, "execution.packing=stacked").study
    curves = [study.runs[arm.swap.run_id(5)].curves.train_loss for arm in study.manifest.arms]
    np.testing.assert_allclose(curves[1::2], curves[::2], rtol=1e-5)
    assert len({(arm.flops, arm.params) for arm in study.manifest.arms}) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_imported_silu_compiles_to_the_operations_of_the_built_in(dtype):
    def operations(spelling):
        activation, x = resolve(spelling), np.ones((32, 32), jax.numpy.dtype(dtype))
        step = jax.jit(jax.value_and_grad(lambda w, x: (activation(activation(x @ w) @ w) ** 2).sum()))
        return collections.Counter(
            re.findall(r"= (\w+\[[\d,]*\])\S* ([a-z-]+)\(", step.lower(x, x).compile().as_text())
        )

    built_in = operations("silu")
    assert built_in["f32[32,32]", "exponential"]
    assert operations('torch("torch.nn:SiLU")') == built_in


@pytest.mark.usefixtures("quick_compilation")
def test_a_straight_through_backward_trains_the_layers_before_it(small, mine):
    arms = 'activations=torch("secret/mine.py:Sign"),torch("torch:sign")'
    study = small.run(arms, *UNTUNED, "train.dtype=bfloat16", "init=he").study
    biases = []
    for arm in study.manifest.arms:
        weights = StudyFolder(small.out).weights(arm.swap.run_id(5))
        biases.append([np.abs(array).max() for name, array in weights.items() if name.endswith("gate/bias")])
    assert min(biases[0]) > 1e-3
    assert max(biases[1]) == 0


@pytest.mark.usefixtures("quick_compilation")
def test_check_and_inspect_take_an_import(small, mine, monkeypatch):
    monkeypatch.chdir(small.root)
    assert actbench.check('torch("torch.nn:Mish")').passed
    (row,) = json.loads(actbench.inspect(QELU).rows.to_json(orient="records"))
    assert row["activation"] == QELU


def test_spellings(small, mine, monkeypatch):
    monkeypatch.chdir(mine.parent)
    assert resolve('torch("mine:QELU", 8, 0.5, name="Q")').identity == resolve(QELU.replace("secret/", "")).identity
    assert resolve('gated(torch("mine.py:QELU"), name="Q")').name == "Q"
    assert not resolve('torch("torch.nn:PReLU", learn=False)').learned
    assert resolve('torch("torch.nn:PReLU", per_channel=True)').knob_shape("weight", 5) == (5,)
    own_name = resolve('torch("mine.py:named", name="sin")')
    assert (own_name.name, float(own_name(1.0))) == (None, pytest.approx(np.sin(1)))
    moved = with_files_moved('gated(torch("mine:QELU", alpha=2))', mine.parent, "../{}".format)
    assert moved == "gated(torch('../mine.py:QELU', alpha=2))"

    torch.save(torch.nn.ReLU(), "saved.pt")
    for spelling, cause in {
        'torch("mine.py:QELO")': "Choose from: QELU, Sign",
        'torch("yours.py:QELU")': "yours.py: no such file",
        'torch("absent.package:QELU")': "No module named 'absent'",
        'torch("saved.pt:ReLU")': "nothing is unpickled",
        'torch("mine.py:QELU", channels=4, alfa=2)': "unexpected keyword argument 'alfa'",
        'torch("mine.py:QELU", alfa=2)': "unexpected keyword argument 'alfa'",
        'torch("mine.py:broken")': r"mine.py, line 26\) raised AttributeError",
        'gated(torch("torch.nn:GLU"))': "already a gated unit",
    }.items():
        with pytest.raises(actbench.InputError, match=cause):
            resolve(spelling)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("is_marked", [True, False], ids=["with __init__", "without"])
@pytest.mark.parametrize("source", ["..", "lab_code"])
def test_a_file_imports_from_its_own_package_and_follows_an_edit_there(tmp_path, is_marked, source):
    (layers := tmp_path / ("src" * is_marked) / "lab_code" / "layers").mkdir(parents=True)
    for folder in (layers, layers.parent) if is_marked else ():
        (folder / "__init__.py").touch()
    (layers / "acts.py").write_text(f"from {source} import constants\n\ndef f(x):\n    return constants.K * x\n")
    for value in (2, 3):
        (layers.parent / "constants.py").write_text(f"K = {value}")
        activation = resolve(f'torch("{layers.relative_to(tmp_path)}/acts.py:f")', Imports(tmp_path))
        assert activation(1.0) == value
    assert any(file.endswith("constants.py") for file in activation.definition.translation.files)
