"""docs/activations.md says what the registry holds, and its plugins are sound."""

import re
import runpy
from pathlib import Path

from actbench.activations import ACTIVATIONS
from actbench.lab import check, vet
from actbench.plugins import load_plugins
from actbench.resolve import resolve

WRITER = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "write_catalogue.py"))
PAGE = WRITER["PAGE"].read_text()


def test_the_table_is_current():
    assert WRITER["current"](PAGE) == PAGE, "run scripts/write_catalogue.py"
    assert all(f"\n| `{name}` | " in PAGE and entry.formula for name, entry in ACTIVATIONS.builtin.items())


def test_the_example_plugins_pass(tmp_path, request):
    request.addfinalizer(lambda: load_plugins([]))
    blocks = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "@actbench.activation" in block]
    (file := tmp_path / "example.py").write_text("import jax\n" + "\n".join(blocks))
    load_plugins([file])
    assert check(resolve("softsign")).passed
    assert vet(resolve("clamped")) == []
