import json

import pytest
from PIL import Image
from typer.testing import CliRunner

from actbench import InputError
from actbench.cli.app import app
from tests.activations.conftest import plugin  # noqa: F401


def invoke(*arguments):
    return CliRunner(env={"COLUMNS": "80"}).invoke(app, [*map(str, arguments)], catch_exceptions=False)


def test_check_exits_1_on_a_fault_and_says_what_it_is_no_evidence_of(plugin):  # noqa: F811
    passed, failed = invoke("check", "relu", "--json"), invoke("check", "hiding", "--plugin", plugin)
    assert (passed.exit_code, json.loads(passed.stdout)["passed"], failed.exit_code) == (0, True, 1)
    text = " ".join(failed.stdout.split())
    assert "fault: the input NaN gives 0" in text
    assert "hiding FAILS: 1 fault. These are mathematical checks" in text


def test_inspect_as_json():
    gelu, tanh = json.loads(invoke("inspect", "gelu", "tanh", "--json").stdout)
    assert gelu["minimum"] == pytest.approx({"z": -0.751792, "value": -0.169971}, abs=1e-6)
    assert (tanh["activation"], tanh["minimum"]) == ("tanh", None)
    assert tanh["gaussian"]["gain"] == pytest.approx(1.592537, abs=1e-6)


def test_inspect_fits_a_terminal_and_draws_whatever_the_functions(plugin, tmp_path):  # noqa: F811
    names = "step", "softmax", "logarithm"
    lines = invoke("inspect", *names, "--plugin", plugin, "--plot", tmp_path / "new" / "a.png").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert any(line.split()[:7] == ["jumps", "(values)", "at", "0:", "0", "to", "1"] for line in lines)
    assert "numerical evidence" in " ".join(lines)
    assert Image.open(tmp_path / "new" / "a.png").width > 1000


@pytest.mark.usefixtures("quick_compilation")
def test_probe_prints_and_draws(small, tmp_path):
    text = invoke("probe", small.config, "--set", "activations=step", "--plot", tmp_path / "sites.svg").stdout
    assert [line.split()[0] for line in text.splitlines() if "100%" in line] == ["hidden/0", "hidden/1"]
    assert "no gradient passes" in text
    assert "<svg" in (tmp_path / "sites.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "relu", "--plot", "figure.txt"], "must end in .png"),
        (["inspect", "relu", "--bias-variance", "-1"], "at least 0"),
        (["check", "relu", "--plugin", "missing.py"], "no such file"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        invoke(*arguments)
