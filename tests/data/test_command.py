import json

import pytest
from typer.testing import CliRunner

from actbench.cli.app import app

CONFIG = """
import actbench

def get_config():
    c = actbench.default_config()
    c.data.source = "pets.csv"
    c.data.target = "pet"
    return c
"""


@pytest.fixture
def data(tmp_path):
    rows = (f"{n},{n % 7 + n / 100},{'town' if n % 3 else 'farm'},{'cat' if n < 10 else 'dog'}\n" for n in range(50))
    (tmp_path / "pets.csv").write_text("id,age,home,pet\n" + "".join(rows))
    (tmp_path / "tale.txt").write_text("to be\n" * 50)
    (tmp_path / "study.py").write_text(CONFIG)
    arguments = ["data", str(tmp_path / "study.py")]
    return lambda *more: CliRunner().invoke(app, [*arguments, *more], catch_exceptions=False).stdout


def test_splits_classes_and_columns_are_shown(data):
    lines = [" ".join(line.split()) for line in data("--set", "data.task=binary").splitlines()]
    assert {"val 10 drawn with seed 0, stratified", "cat 6 2", "dog 24 8", "home category 2: farm, town"} <= set(lines)
    assert "The positive class is 'dog'." in lines
    assert any(line.startswith("warning: Column 'id' looks like an identifier") for line in lines)


def test_json_gives_a_regressions_target_in_its_own_units(data):
    whole = ["--set", "data.val_fraction=0", "--set", "data.test_fraction=0"]
    found = json.loads(data("--json", "--set", "data.target=id", "--set", "data.task=regression", *whole))
    assert found["targets"] == [pytest.approx({"min": 0, "mean": 24.5, "max": 49}, abs=1e-4)]
    assert [column["kind"] for column in found["columns"]] == ["target", "number", "category", "category"]


def test_text_shows_its_vocabulary(data):
    text = ["--set", "data.source=tale.txt", "--set", "data.target=none"]
    assert "Tokenizer: bytes" in data(*text)
    assert "Vocabulary: '\\n beot'" in data(*text, "--set", "data.tokenizer=None")
