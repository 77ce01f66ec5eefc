"""Follows a page of the manual as a reader would, with every study made small.

| Block | What is done with it |
|---|---|
| `python` that opens with `# NAME.py` | It is saved under that name. |
| `python` that sets keys of `c` | It is applied to a default config, which is planned. |
| `python` with `>>>` | It is a doctest. |
| any other `python` | It is executed. |
| `csv` | It is saved under the name of the page's CSV file. |
| `sh` | Each command must exit 0, unless it ends in `# exits N`. |
| `text` after `check`, `inspect` or `design` | Its lines must stand in that command's output. |
"""

import contextlib
import doctest
import re
import shlex
import shutil
import string
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import actbench
from actbench.api import plan
from actbench.cli.app import app
from actbench.config import Settings, load_config, loading
from actbench.plugins import load_plugins

ROOT = Path(__file__).parents[2]
TOO_MUCH = {
    r"ACTBENCH_EXTRAS=|pip install|scripts/setup|hf download|fashion_mnist": "installs or downloads",
    r"\.venv/bin/python|scripts/(isolated|reproduce|test)|bench mish elu": "measures for minutes, or runs these tests",
}
"""Commands that a test cannot run. The files that they name must exist, and their configs must load."""
NEEDS_EXTRAS = ("gpu", "pytorch", "tracking")
"""The pages whose examples tests/extras follows."""
TINY_LLAMA = "llama(width=16, depth=1, heads=2, hidden=48, context=16)"


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)


def commands(block):
    return re.findall(r"^[^#\s].*", block.replace("\\\n", " "), re.M)


def made_small(settings):
    """Two arms, a few steps and two seeds. A Llama is tiny, has one arm and one rung, and reads a short text."""
    small = settings.model_dump()
    small["activations"] = list(dict.fromkeys([settings.activations[0], settings.activations[-1]]))
    # A model with a width for each layer keeps its depth.
    small["models"] = [text if "width=(" in text else re.sub(r"depth=\d+", "depth=2", text) for text in settings.models]
    small["train"] |= {"steps": 30, "epochs": None, "tokens_per_param": None, "eval_every": 30, "warmup_steps": 2}
    small["train"]["warmup_fraction"], small["tune"]["recipe"] = None, {}
    small["tune"] |= {"learning_rates": settings.tune.learning_rates[:2], "seeds": [0], "extend": 0, "max_seeds": None}
    small["tune"]["revision"] = 1  # A look would otherwise raise the limits above, which would be made small again.
    small["decision"]["settle_at"] = []
    small["search"] |= {"runs": 8, "rungs": 1, "finalists": 1, "seeds": [1000], "units": 1, "strategies": ["random"]}
    small |= {"baselines": [], "seeds": [100, 101], "profile": {"enabled": False}, "probes": {"enabled": False}}
    if settings.models[0].startswith("llama"):
        small |= {"models": [TINY_LLAMA], "activations": small["activations"][:1]}
        small["ladder"] = {name: {} for name in list(settings.ladder)[:1]}
        small["data"] |= {"source": str(Path("speeches").resolve()), "val_fraction": 0.2, "test_fraction": 0.2}
    return Settings.model_validate(small)


@contextlib.contextmanager
def shrinking():
    """A config is validated as it is written, and only then made small."""
    as_written = loading.validate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "validate", lambda *arguments: made_small(as_written(*arguments)))
        yield


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The configs and results of a checkout, beside the files of a reader's own that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    Path("results").symlink_to(ROOT / "results")
    Path("speeches").mkdir()
    for name in sorted(topics)[:40]:
        Path(f"speeches/{name}.txt").write_text(topics[name][:3000], encoding="utf-8")
    rng = np.random.default_rng(0)
    table = {"mass": rng.normal(size=600), "year": rng.integers(2007, 2010, 600), "species": ["a", "b", "c"] * 200}
    for name in ("measurements.csv", "penguins.csv"):
        pd.DataFrame(table).to_csv(name, index=False)
    scores = {"activation": ["relu", "mine"] * 3, "seed": [0, 0, 1, 1, 2, 2], "score": rng.uniform(size=6)}
    pd.DataFrame(scores).to_csv("scores.csv", index=False)
    yield
    load_plugins([])


class Reader:
    def __init__(self, page):
        self.text = page.read_text(encoding="utf-8")
        self.names, self.variables = {"actbench": actbench}, {}
        self.ran, self.output = [], ""

    def follow(self):
        for language, block in blocks(self.text):
            getattr(self, f"read_{language}")(block)

    def read_python(self, block):
        if name := re.match(r"# (\S+\.py)\n", block):
            Path(name[1]).write_text(block, encoding="utf-8")
        elif block.startswith("c."):
            self.plan(block)
        elif block.startswith(">>>"):
            example = doctest.DocTestParser().get_doctest(block, {}, "example", None, 0)
            assert not doctest.DocTestRunner().run(example).failed
        else:
            Path("example.py").write_text(block, encoding="utf-8")
            with shrinking():
                exec(compile(block, str(Path("example.py").resolve()), "exec"), self.names)

    def plan(self, block):
        config = actbench.default_config()
        exec(block, {"c": config})
        if "llama(" in block and "data.source" not in block:
            config.data.source = "speeches"
        if "pretrained=" in block:  # A download. tests/models/test_llama.py trains from such a model.
            assert load_config(config).settings.models == tuple(config.models)
        else:
            assert plan(config, "runs/planned")[1].runs

    def read_csv(self, block):
        Path(re.search(r"`(\w+\.csv)`", self.text)[1]).write_text(block, encoding="utf-8")

    def read_sh(self, block):
        for command in commands(block):
            words = [string.Template(word).safe_substitute(self.variables) for word in shlex.split(command, True)]
            if any(re.search(pattern, command) for pattern in TOO_MUCH):
                self.check_files(words)
            elif len(words) == 1:
                self.variables.update([words[0].split("=", 1)])
            else:
                self.run(words, int((re.findall(r"# exits (\d+)$", command) or [0])[0]))

    def check_files(self, words):
        for word in words:
            if word.startswith("scripts."):
                word = word.replace(".", "/") + ".py"
            if word.startswith(("scripts/", "configs/")):
                assert (ROOT / word).exists(), word
            if word.startswith("configs/"):
                load_config(word)

    def run(self, words, code):
        """A cluster's command runs on this machine here, and on real Ray and Slurm in tests/test_faults.py."""
        assert words[0] in ("actbench", "scripts/actbench"), words
        arguments = ["local" if word in ("ray", "slurm") else word for word in words[1:]]
        if arguments[0] == "bench":  # tests/standard runs the other tasks.
            arguments += ["--tasks", "regression"]
        with shrinking():
            result = CliRunner(env={"COLUMNS": "120"}).invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == code, f"{words}\n{result.output}"
        self.ran.append(words[1])
        self.output = result.output

    def read_text(self, block):
        if self.ran and self.ran[-1] in ("check", "inspect", "design"):
            for line in block.splitlines():
                assert " ".join(line.strip(". ").split()) in " ".join(self.output.split()), self.output
