"""docs/activations.md says what the registry holds, and its plugin is sound."""

import re
import runpy
from pathlib import Path

from actbench.activations import ACTIVATIONS
from actbench.lab import check
from actbench.plugins import load_plugins
from actbench.resolve import resolve

WRITER = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "write_catalogue.py"))
PAGE = WRITER["PAGE"].read_text()


def test_the_table_is_current():
    assert WRITER["current"](PAGE) == PAGE, "run scripts/write_catalogue.py"
    assert all(f"\n| `{name}` | " in PAGE and entry.formula for name, entry in ACTIVATIONS.builtin.items())


def test_the_example_plugin_passes(tmp_path, request):
    request.addfinalizer(lambda: load_plugins([]))
    (file := tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.S)[1])
    load_plugins([file])
    assert check(resolve("softsign")).passed
