"""The tutorial is followed as it is written, with every study made small.

A `python` block that opens with `# NAME.py` is saved under that name. Each line of an `sh` block is a command, which
must exit 0 unless it ends in `# exits N`. A `text` block after `check`, `inspect` or `design` quotes their output.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import actbench
from actbench.cli.app import app
from actbench.plugins import load_plugins

ROOT = Path(__file__).parents[1]
SHRINK = """
as_written = get_config

def get_config():
    c = as_written()
    c.activations, c.baselines = list(dict.fromkeys([c.activations[0], c.activations[-1]])), []
    c.train.steps = c.train.eval_every = 30
    c.tune.learning_rates, c.tune.seeds, c.seeds = c.tune.learning_rates[:2], [0], [100, 101]
    c.tune.extend, c.tune.max_seeds, c.decision.settle_at = 0, None, []
    c.profile.enabled = c.probes.enabled = False
    return c
"""


def save(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(source + SHRINK * ("def get_config(" in source))


def execute(command):
    """The exit code and the output. A plain actbench command stays in this process, which spares importing JAX."""
    words = shlex.split(command, comments=True)
    if words[0] == "actbench" and not re.search(r"[|&;<>$]", re.sub(r"'[^']*'", "", command)):
        result = CliRunner(env={"COLUMNS": "120"}).invoke(app, words[1:], catch_exceptions=False)
        return result.exit_code, result.output
    script = f'set -o pipefail; actbench() {{ {shlex.quote(sys.executable)} -m actbench "$@"; }}; {command}'
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=os.environ | {"COLUMNS": "120"})
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation")
def test_the_tutorial_works(tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: load_plugins([]))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    for config in Path("configs").glob("*.py"):
        save(config, config.read_text())
    commands, output = [], ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S):
        if language == "python" and (name := re.match(r"# (\S+\.py)\n", block)):
            save(Path(name[1]), block)
        elif language == "sh":
            for command in re.findall(r"^[^#\s].*", block.replace("\\\n", " "), re.M):
                code, output = execute(re.sub(r"depth=\d+", "depth=2", command))
                assert code == int((re.findall(r"# exits (\d+)$", command) or [0])[0]), f"{command}\n{output}"
                commands.append(" ".join(command.split()[:2]))
        elif language == "text" and commands[-1] in ("actbench check", "actbench inspect", "actbench design"):
            for line in block.splitlines():
                assert " ".join(line.strip(". ").split()) in " ".join(output.split()), output
    assert {f"actbench {name}" for name in ("check", "inspect", "probe", "design", "run", "test")} <= set(commands)
    assert "test" in set(actbench.load("runs/quickstart").comparisons.split)
