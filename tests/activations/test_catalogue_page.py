"""The plugins in docs/activations.md are sound."""

import re
from pathlib import Path

from actbench.lab import check, vet
from actbench.plugins import load_plugins
from actbench.resolve import resolve

PAGE = (Path(__file__).parents[2] / "docs" / "activations.md").read_text()


def test_the_example_plugins_pass(tmp_path, request):
    request.addfinalizer(lambda: load_plugins([]))
    blocks = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "@actbench.activation" in block]
    (file := tmp_path / "example.py").write_text("import jax\n" + "\n".join(blocks))
    load_plugins([file])
    assert check(resolve("softsign")).passed
    assert vet(resolve("clamped")) == []
