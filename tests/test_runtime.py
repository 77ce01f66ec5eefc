"""JAX's settings: the compilation cache across processes, and the use of private modules."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import actbench

SCRIPT = """
import jax, numpy as np
from actbench.runtime import keep_compiled_programs

keep_compiled_programs()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
values = [float(jax.jit(lambda x: x**power)(np.float32(2))) for power in (2, 3, 4)]
print(values, events.count("/jax/compilation_cache/cache_hits"))
"""


@pytest.mark.slow
def test_half_written_entries_are_compiled_once_more_and_then_found(tmp_path):
    def hits():
        environment = os.environ | {"ACTBENCH_CACHE": str(tmp_path / "cache[1]")}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
        assert (done.stdout.rpartition(" ")[0], "cache" in done.stderr) == ("[4.0, 8.0, 16.0]", False), done.stderr
        return int(done.stdout.split()[-1])

    assert hits() == 0
    cut, empty, _ = (tmp_path / "cache[1]" / "compiled").glob("*-cache")
    os.truncate(cut, cut.stat().st_size // 2)
    os.truncate(empty, 0)
    assert [hits(), hits()] == [1, 3]


def test_only_one_module_imports_jaxs_private_ones():
    root = Path(actbench.__file__).parent
    assert [file.name for file in root.rglob("*.py") if "jax._src" in file.read_text()] == ["runtime.py"]
