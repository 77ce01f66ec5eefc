"""Faults on one machine. Each returns what it did."""

import contextlib
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable

from actbench import cli
from fault_cases.harness import ALWAYS_SAVE, HELD_STEP, Subject, require_isolation

_ONE_ARM = ("--set", "activations=fragile", "--set", "execution.workers=2")


def sigkills(fresh: Callable[[], Subject], kills: int, seed: int) -> str:
    """Each kill hits a study of its own, after a random one of its chunks.

    The delay is log-uniform from 4 to 400 ms, so that kills fall inside chunks and saves on fast and slow machines.
    """
    draw, landed, in_saves, resumed, with_runs = random.Random(seed), 0, 0, 0, 0
    while landed < kills:
        subject = fresh()
        subject.expected = {run: result for run, result in subject.expected.items() if result["activation"] != "relu"}
        if not _kill(subject, draw.randint(1, 3 * len(subject.expected)), 0.4 / 100 ** draw.random()):
            continue
        landed += 1
        in_saves += any([*subject.out.glob("checkpoints/*/*tmp*"), *subject.out.rglob("*.partial")])
        resumed += bool(subject.saved().keys() - subject.finished())
        with_runs += subject.finished() != subject.expected.keys()
        subject.recovers(options=_ONE_ARM)
    return (
        f"{landed} of {kills} bit-identical; {with_runs} had runs left to train, "
        f"{in_saves} left a half-written save, and {resumed} continued a run from its checkpoint"
    )


def _kill(subject: Subject, chunks: int, seconds: float) -> bool:
    """False if the study ended first."""
    command = subject.start(*_ONE_ARM, *ALWAYS_SAVE)
    command.reaches(lambda: len(subject.journal()) >= chunks, every=0.01)
    time.sleep(seconds)
    command.process.kill()
    command.process.join()
    command.ends(command.process.exitcode and -signal.SIGKILL)
    return command.process.exitcode != 0


def truncated_checkpoint(subject: Subject) -> str:
    command = subject.held(*ALWAYS_SAVE)
    command.send(signal.SIGINT)
    command.ends(cli.INTERRUPTED, "same command continues")
    files = [file for file in subject.out.glob(f"checkpoints/*/{HELD_STEP}/**/*") if file.is_file()]
    for file in files:
        os.truncate(file, file.stat().st_size // 2)
    earlier = dict.fromkeys(subject.saved(), HELD_STEP // 2)
    subject.recovers(f"step {HELD_STEP} is incomplete. Continuing from before it", saved=earlier)
    return f"{len(files)} files cut in half, and the run continued from the checkpoint before"


def damaged_files(subject: Subject) -> str:
    subject.start().ends(0)
    weights, other = sorted(subject.out.glob("runs/*/weights.npz"))[:2]
    os.truncate(weights, weights.stat().st_size // 2)
    os.truncate(other.with_name("record.json"), 100)
    subject.recovers()
    return "the runs with cut weights and a cut record were trained again"


def two_commands(subject: Subject) -> str:
    first = subject.held()
    subject.start().ends(2, "another actbench process", "Wait for it")
    subject.hold.unlink()
    first.ends(0)
    subject.is_whole()
    subject.trained_nothing_twice()
    return "the second was refused, and the first finished"


def raising_plugin(subject: Subject) -> str:
    (subject.root / "broken").touch()
    subject.start().ends(1, "fragile", "RuntimeError: out of order", "same command tries these again")
    spared = {run for run, result in subject.expected.items() if result["activation"] == "relu"}
    assert subject.finished() == spared
    (subject.root / "broken").unlink()
    subject.recovers()
    return f"the other arm's {len(spared)} runs finished"


def full_disk(subject: Subject) -> str:
    """A small disk of its own really fills up."""
    require_isolation()
    disk = subject.root / "disk"
    disk.mkdir()
    subject.out, ballast = disk / "out", disk / "ballast"
    message = ("No space left on device", "same command continues")

    def fill() -> None:
        with contextlib.suppress(OSError):
            ballast.write_bytes(bytes(2**23))

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    try:
        fill()
        subject.start().ends(1, *message)
        for options, place in ((ALWAYS_SAVE, "checkpoints:"), ((), "out:")):
            ballast.unlink()
            command = subject.held(*options)
            fill()
            subject.hold.unlink()
            command.ends(1, place, *message)
            assert not command.said("memory")
        ballast.unlink()
        subject.recovers()
        fill()
        subject.start().ends(1, *message)
        subject.is_whole()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    return "full at the start, under a checkpoint, under a run's weights, and under a finished study"
