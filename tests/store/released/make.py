"""Write a release's fixtures. Run it with that release's actbench, in a folder with study.py and cases.json.

The case `finished` runs to the end and is tested. Every other case is killed during its third chunk of steps, and is
also run to the end in a scratch folder. CASE.json holds the report of the whole study.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import actbench
from actbench.study.progress import Progress

CASES = json.loads(Path("cases.json").read_text())


class Killing(Progress):
    chunks = 0

    def advance(self, runs, steps):
        self.chunks += 1
        if self.chunks == 3:
            os.kill(os.getpid(), signal.SIGKILL)


if sys.argv[1:]:
    actbench.run("study.py", sys.argv[1], overrides=CASES[sys.argv[1]], progress=Killing())
for case, overrides in CASES.items():
    with tempfile.TemporaryDirectory() as scratch:
        results = actbench.run("study.py", case if case == "finished" else scratch, True, overrides=overrides)
        Path(f"{case}.json").write_text(results.report("json"))
    if case != "finished":
        subprocess.run([sys.executable, __file__, case])
    for name in ("origin.json", ".lock", ".claims", "report.html", "report.md"):
        Path(case, name).unlink(missing_ok=True)
    for marker in Path(case).rglob("commit_success.txt"):
        marker.write_text("")  # Like origin.json, it holds an absolute path.
