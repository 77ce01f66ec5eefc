"""What the export to PyTorch prints and writes, and what it refuses. None of it needs PyTorch."""

import ast
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import actbench
from actbench import InputError
from actbench.cli.app import app
from actbench.models import Network
from actbench.plugins import load_plugins
from actbench.torch_export import llama
from tests.models.building import small_model_config
from tests.torch_export.speeches import trained_llama

pytestmark = pytest.mark.usefixtures("quick_compilation")
PLUGIN = Path(__file__).with_name("plugin.py")


@pytest.fixture(autouse=True)
def without_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    yield
    load_plugins([])


def to_torch(*arguments):
    return CliRunner().invoke(app, ["to-torch", *map(str, arguments)], catch_exceptions=False)


def test_a_function_that_pytorch_has_is_one_call():
    assert to_torch("swiglu").stdout.endswith("    def forward(self, g, u):\n        return F.silu(g) * u\n")


def test_the_code_keeps_the_names_of_its_source_and_has_a_backward_pass_only_if_it_needs_one():
    assert "    capped = torch.minimum(" in to_torch("corners", "--plugin", PLUGIN).stdout
    assert "autograd" not in to_torch('formula("z * sigmoid(2 * z) + max(z, 0)^2")').stdout
    assert "def backward" in to_torch('formula("z * tanh(exp(z))")').stdout


@pytest.mark.parametrize("name", ['"""; raise SystemExit #', "a\\", '\\N{x} "', '"', "import", "\N{SNOWMAN} 1"])
def test_a_name_stays_text(name):
    tree = ast.parse(to_torch(f'formula("z * tanh(z)", name={name!r})').stdout)
    assert ast.get_docstring(tree).startswith(f"{name} for PyTorch")
    assert [type(part) for part in tree.body[1:]] == [ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef]


def test_a_docstring_stays_text():
    module = ast.parse(to_torch("awkward", "--plugin", PLUGIN).stdout).body[-1]
    assert ast.get_docstring(module).startswith('"""); raise SystemExit  # \\N{x} \\   \x00 "".')
    assert [type(part) for part in module.body] == [ast.Expr, ast.FunctionDef]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["looping"], "looping cannot be written in PyTorch: it has a loop"),
        (["noisy"], "random numbers"),
        (["second_axis"], "another axis than the last"),
        (["paired"], "depends on the number of channels. Give that number: --channels N"),
        (["relu", "--channels", "0"], "channels must be a whole number"),
        (["relu", "--site", "hidden/0"], "Name its folder with --from"),
        (["relu", "--out", PLUGIN], "nothing is overwritten"),
    ],
)
def test_what_cannot_go_out_is_refused_with_the_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        to_torch(*arguments, "--plugin", PLUGIN)


def test_a_module_asks_for_pytorch_and_for_its_channels():
    with pytest.raises(InputError, match="needs the `torch` extra"):
        actbench.to_torch("relu")
    with pytest.raises(InputError, match="channels=N"):
        actbench.to_torch("prelu(per_channel=True)")


def described(model_config):
    network = Network(model_config)
    return llama.Llama(network, network.from_named({leaf.path: np.ones(leaf.shape) for leaf in network.leaves}))


def test_another_model_than_a_known_llama_is_refused(monkeypatch):
    with pytest.raises(InputError, match="this model is transformer"):
        described(small_model_config("transformer"))
    with pytest.raises(InputError, match="norm=batch"):
        described(small_model_config("llama", "norm=batch"))
    # An argument that the export has never heard of counts if it changes the forward pass.
    monkeypatch.setattr(llama, "_ARGUMENTS", [name for name in llama._ARGUMENTS if name != "rope_base"])
    with pytest.raises(InputError, match=r"rope_base=50\.0 makes it differ"):
        described(small_model_config("llama", "rope_base=50"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A Llama with xIELU, trained on a file of tokens that has no tokenizer."""
    root = tmp_path_factory.mktemp("private")
    np.save(root / "tokens.npy", np.random.default_rng(0).integers(30, size=4000))
    return root, *trained_llama(root, "xielu", "tokens.npy", None)


@pytest.mark.slow
def test_a_study_says_which_run_and_site_it_gives(trained):
    root, results, run = trained
    found = to_torch("xielu", "--from", root / "out")
    assert f"the site blocks/0/feed_forward/up of run {run} (the swap stage, seed 5)" in found.stderr
    assert "--site chooses another site: blocks/1/feed_forward/up\n--run chooses another run: " in found.stderr
    raw = results.model(run).blocks[0].feed_forward.up.site.knobs["p"][...]
    assert f"self.raw_p = nn.Parameter(torch.tensor({np.float32(raw)!s}))" in found.stdout
    for arguments, cause in [
        (["relu"], "It has: xielu"),
        (["xielu", "--site", "blocks/2/feed_forward/up"], "unknown site"),
        (["xielu", "--run", "0"], "has no run '0'"),
    ]:
        with pytest.raises(InputError, match=cause):
            to_torch(*arguments, "--from", root / "out")


@pytest.mark.slow
def test_a_folder_holds_no_path_and_replaces_nothing(trained, tmp_path):
    root, results, run = trained
    with pytest.warns(UserWarning, match="gets no tokenizer"):
        results.save_pretrained(run, tmp_path)
    files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert set(files) == {"README.md", "activation.py", "config.json", "model.safetensors", "modeling_actbench.py"}
    assert not any(root.name.encode() in content for content in files.values())
    assert json.loads(files["config.json"])["model_type"] == "actbench_llama"
    assert (
        sum(array.size for array in load_file(tmp_path / "model.safetensors").values())
        == results.study.manifest.arms[0].params
    )
    with pytest.raises(InputError, match="nothing is overwritten"):
        results.save_pretrained(run, tmp_path)
    assert files == {file.name: file.read_bytes() for file in tmp_path.iterdir()}


@pytest.mark.slow
def test_without_the_data_the_model_can_be_written_alone(trained, tmp_path):
    root, _, run = trained
    (root / "tokens.npy").rename(root / "moved")
    try:
        with pytest.raises(InputError, match="tokenizer=False"):
            actbench.load(root / "out").save_pretrained(run, tmp_path / "saved")
        assert not (tmp_path / "saved").exists()
        actbench.load(root / "out").save_pretrained(run, tmp_path / "saved", tokenizer=False)
        assert (tmp_path / "saved" / "config.json").exists()
    finally:
        (root / "moved").rename(root / "tokens.npy")
