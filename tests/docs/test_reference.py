"""docs/reference/ is what its script writes, covers the whole interface, and agrees with the code. So does `--help`."""

import json
import re

import pytest
import typer
from typer.testing import CliRunner

import actbench
from actbench.activations import ACTIVATIONS
from actbench.cli import help as layout
from actbench.cli.app import app
from actbench.config import load_config
from actbench.config.defaults import KEYS
from actbench.models import MODELS
from actbench.report.document import Document
from actbench.report.rows import Rows
from actbench.study.names import known_names
from scripts import write_reference as reference
from tests.models.building import small_model_config

ROOT = reference.FOLDER.parents[1]
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(scope="module")
def pages():
    return {path.stem: text for path, text in reference.pages().items()}


def test_the_pages_are_current(pages):
    written = {path.stem: path.read_text(encoding="utf-8") for path in reference.FOLDER.iterdir()}
    stale = sorted(name for name in {*pages, *written} if pages.get(name) != written.get(name))
    assert not stale, "run .venv/bin/python scripts/write_reference.py"


def test_everything_has_a_description(pages):
    sections = [section for text in pages.values() for section in text.split("\n#")]
    lacking = [(own[0], line) for own in map(str.splitlines, sections) for line in own if reference.MISSING in line]
    assert not lacking, "give these a docstring, an entry in its Args or Fields, or a help string"


def test_a_missing_description_is_noticed():
    def scaled(x, factor, shift):
        """Multiply `x`.

        Args:
            factor: What it is
                multiplied by.
        """

    *_, arguments = reference.function("scaled", scaled)
    assert arguments.splitlines()[2:] == [
        "| `factor` | What it is multiplied by. |",
        f"| `shift` | {reference.MISSING} |",
    ]


def test_nothing_is_left_out(pages):
    assert [key for key in KEYS if f"\n| `{key}` | " not in pages["config"]] == []
    assert [
        name for name in actbench.__all__ if not re.search(rf"### actbench\.{name}\n|errors\.{name}`", pages["python"])
    ] == []
    for name, command in COMMANDS.items():
        assert f"\n## {name}\n" in pages["commands"], f"name {name} in GROUPS of actbench/cli/help.py"
        own = pages["commands"].partition(f"\n## {name}\n")[2].partition("\n## ")[0]
        flags = [flag for param in command.params for flag in param.opts if flag.startswith("--") and not param.hidden]
        assert [flag for flag in flags if not re.search(rf"^\| `[^`]*{flag}\b", own, re.M)] == []
    listed = known_names()
    names = [*ACTIVATIONS.builtin, *listed["init"], *listed["optimizers"], *listed["metrics"]]
    assert [name for name in names if f"\n| `{name}` | " not in pages["catalogue"]] == []
    sources = [*ROOT.glob("actbench/**/*.py"), ROOT / "scripts/actbench", ROOT / "scripts/setup"]
    variables = {name for file in sources for name in re.findall(r"ACTBENCH_[A-Z]+", file.read_text(encoding="utf-8"))}
    assert [name for name in variables if f"`{name}`" not in pages["commands"]] == []


def test_the_pages_hold_nothing_of_this_machine(pages):
    assert not re.search(rf" at 0x|{re.escape(str(ROOT))}/|site-packages", "".join(pages.values()))


def test_the_types_show_the_limits_that_are_enforced(pages):
    assert "| `tune.extend` | int ≥ 0, ≤ 20 | `4` |" in pages["config"]
    assert load_config(actbench.default_config(), ["tune.extend=20"]).settings.tune.extend == 20
    with pytest.raises(actbench.InputError, match=r"tune\.extend"):
        load_config(actbench.default_config(), ["tune.extend=21"])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(MODELS.builtin))
def test_a_family_has_the_sites_and_arguments_that_its_docstring_names(name):
    family = MODELS.builtin[name]
    assert reference.entries(family.build, "Args").keys() <= family.parameters.keys()
    _, structure = small_model_config(name, "norm=layer" + ", experts=2" * (name == "llama")).abstract_model
    named = re.search(r"Sites: (.*)\.", family.build.__doc__)
    assert set(named[1].split(", ")) == {site.name for site in structure.sites} if named else not family.has_sites


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["quickstart", "ladder"])
def test_a_report_has_the_fields_that_are_described(folder):
    def described(*sources):
        return {name for each in sources for names in reference.entries(each, "Fields") for name in names.split(", ")}

    document = Document(actbench.load(ROOT / "results" / folder).study)
    assert document.summary().keys() == described(Document.summary) - {"forecast"}
    for kind in reference.members(Rows).keys() - {"all", "curves"}:
        own = described(getattr(Rows, kind), *[Rows.effects] * (kind == "comparisons"))
        if found := {name for row in document.data(kind) for name in row}:
            assert found - described(Rows) == own - {"fault"}, kind


@pytest.mark.slow
def test_a_plan_has_the_fields_that_are_described(small):
    fields = {name for names in reference.entries(reference.plan_json, "Fields") for name in names.split(", ")}
    found = json.loads(actbench.plan(small.config).report("json"))
    assert found.keys() == fields - {"forecast", "hours", "forecast_details", "tasks"}


def help_of(*words):
    return CliRunner().invoke(app, [*words, "--help"], env={"COLUMNS": "80"}, prog_name="actbench").output


def test_the_help_leads_with_the_usual_commands_and_gives_each_one_line():
    sections = [section.splitlines() for section in help_of().split("\n\n")[2:-1]]
    assert [heading for heading, *_ in sections] == [f"{heading}:" for heading in layout.GROUPS]
    listed = [[line.split()[0] for line in lines] for _, *lines in sections]
    assert {"run", "plan", "check", "report", "judge"} <= set(listed[0])
    assert len(listed[0]) <= 6
    assert sorted(name for own in listed for name in own) == sorted(COMMANDS), "shorten the summary that wraps"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_s_help_fits_80_columns_in_short_lists(name):
    text = help_of(name)
    assert text.startswith(f"Usage: actbench {name}")
    assert max(map(len, text.splitlines())) <= 80
    assert max(map(len, layout.entries(COMMANDS[name]).values())) <= 8, "group its options with rich_help_panel"
