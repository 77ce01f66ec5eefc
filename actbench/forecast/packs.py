"""Compiles a pack's training and evaluation for a card, and works out its time and the memory that it holds."""

import contextlib
import functools
import hashlib
import inspect
import os
import time
from dataclasses import dataclass
from typing import Any

import jaxlib
from pydantic import ValidationError

from actbench import cards
from actbench.forecast import hlo, kernels
from actbench.forecast.kernels import held_bytes, read_kernels, total_seconds
from actbench.records import Record, digest
from actbench.store import cache_folder, write_bytes
from actbench.target import Target, compiler_versions
from actbench.training import packing
from actbench.training.compiling import LaneFunction
from actbench.training.cost import device_bytes
from actbench.training.evaluation import evaluation_batch_size
from actbench.training.pace import Pace
from actbench.training.program import Program
from actbench.training.workload import Job


class Reading(Record):
    """What one compiled program takes on one card. Times are those of one step, or of one call if it has no steps."""

    held_bytes: int
    seconds: float
    communication_seconds: float
    compile_seconds: float


@dataclass(frozen=True)
class PackCost:
    """The estimated cost of a single run or a stack. Memory is that on one card, without resident data.

    Attributes:
        pace: The times of its steps, of scoring and of compiling.
        communication_seconds: The part of a step that the cards spend waiting for each other.
        kept_bytes: The state and the best weights, which it holds from its first step to its last.
        working_bytes: The most that it holds beside them, while it initialises, trains or evaluates.
    """

    pace: Pace
    communication_seconds: float
    kept_bytes: int
    working_bytes: int


def pack_cost(program: Program, job: Job) -> PackCost:
    """Compile a program's training and evaluation for its target, unless the cache has their readings."""
    workload, target = program.workload, program.target
    state, batches, _, *resident = arguments = program.chunk_arguments(job)
    training = _reading(program.full_chunk, arguments, target, program.chunk_steps)
    scoring = _reading(*program.evaluate.scoring(state.weights), target)
    weights, pretrained = device_bytes(state.weights), workload.model_config.model.pretrained
    working = max(
        # The batches of the chunks that are queued and read ahead are on the card too.
        training.held_bytes - device_bytes((state, resident)) + (program.chunks_ahead + 1) * device_bytes(batches),
        scoring.held_bytes - weights,
        device_bytes(pretrained.abstract) if pretrained else 0,
    )
    compiling = training.compile_seconds + scoring.compile_seconds
    pace = Pace(training.seconds, scoring.seconds / evaluation_batch_size(workload), 0, compiling, compiling)
    kept = device_bytes(state) + weights * (workload.train.select == "best")
    return PackCost(pace, training.communication_seconds, kept, working)


def card_bytes(program: Program, cost: PackCost, packs_at_once: int, data_bytes: int) -> int:
    """Return the most memory in use on one card, while so many of these packs train on resident data of this size."""
    # `run` refuses a model by this bound before it compiles anything, so nothing above the bound may count as fitting.
    bound = packing.least_bytes(program.workload) // (program.devices if program.stack_size is None else 1)
    held = data_bytes + packs_at_once * (cost.kept_bytes + cost.working_bytes)
    return max(held, bound) if bound > program.target.memory_bytes else held


def _reading(function: LaneFunction, arguments: tuple[Any, ...], target: Target, steps: int = 1) -> Reading:
    assert target.card
    lowered, options = function.lower(*arguments), function.options
    text = hashlib.sha256(lowered.as_text().encode()).hexdigest()
    file = cache_folder("forecasts") / digest([text, steps, options, repr(target.card), _method()])
    with contextlib.suppress(OSError, ValidationError):
        return Reading.model_validate_json(file.read_bytes())
    began = time.perf_counter()
    compiled = lowered.compile(options)
    seconds, launched = time.perf_counter() - began, read_kernels(compiled.as_text() or "", target.card, steps)
    found = Reading(
        held_bytes=held_bytes(compiled),
        seconds=total_seconds(launched),
        communication_seconds=total_seconds(kernel for kernel in launched if kernel.kind == "collective"),
        compile_seconds=seconds,
    )
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        write_bytes(file, found.model_dump_json().encode())
    return found


def _method() -> list[Any]:
    """Return all that decides a reading beside the program and the card: the compiler, its flags and the reader."""
    return [jaxlib.__version__, compiler_versions(), os.environ.get("XLA_FLAGS"), _reader()]


@functools.cache
def _reader() -> str:
    """Return a digest of the code that describes a card to the compiler, and that costs its kernels."""
    sources = (inspect.getsource(module).encode() for module in (cards, hlo, kernels))
    return hashlib.sha256(b"".join(sources)).hexdigest()
