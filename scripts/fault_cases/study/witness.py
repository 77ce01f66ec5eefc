"""Watches training from inside whichever process does it, and changes no number.

Each chunk adds `PID RUN STEP` to the file `journal`. Equal scores alone could not tell a run that continued from one
that started again. While the file `hold` exists, runs wait at step 2000, so that a fault lands where it is meant to.
"""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from actbench.executors import local as executor
from actbench.training import loop


def witnessed(pack: Any, checkpoints: Any, stop: threading.Event, on_step: Callable[[int], None], *rest: Any) -> Any:
    def note(step: int) -> None:
        on_step(step)
        checkpoints.wait()  # A line in the journal then means that every earlier checkpoint is on disk.
        with Path(__file__).with_name("journal").open("a") as journal:
            journal.write(f"{os.getpid()} {pack.jobs[0].id} {step}\n")
        while step == 2000 and Path(__file__).with_name("hold").exists() and not stop.wait(0.1):
            pass

    return loop.train(pack, checkpoints, stop, note, *rest)


executor.train = witnessed
