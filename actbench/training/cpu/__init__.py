"""Optimisations for the CPU. With `execution.cpu_optimizations` off, nothing in this package is imported.

They change speed and rounding only. docs/performance.md gives the reason for each.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from actbench.models.kernels import Kernels
from actbench.training.backend import Backend, Loop
from actbench.training.cpu.convolution import TO_PATCHES
from actbench.training.cpu.flattening import Flattening
from actbench.training.cpu.products import TRANSPOSING
from actbench.training.step import Learner, TrainState, train_step
from actbench.training.workload import Workload

_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
"""By default XLA uses vectors of at most 256 bits, even where the processor has wider ones."""
_SPLITTING_PASS = "cpu-parallel-task-assigner"
"""Without it each elementwise operation stays on one thread. Splitting one only costs time when no core is free."""


@functools.cache
def _minor_options() -> dict[str, Any]:
    """These halve the time of compiling. XLA is retiring its older code generator, so a later one may refuse them."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
    try:
        jax.jit(lambda: ()).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def dispatch_synchronously() -> None:
    """Let each run compute on its own thread, which spares a hand-over between threads for every chunk.

    JAX reads this setting when it first uses the CPU, so in a process that already has, it changes nothing.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


class CpuBackend(Backend):
    def compiler_options(
        self, single_threaded: bool = False, minor: bool = False, remat: bool = False
    ) -> dict[str, Any]:
        options = _OPTIONS | (super().compiler_options(remat=remat) or {}) | (_minor_options() if minor else {})
        if single_threaded:
            disabled = options.get("xla_disable_hlo_passes")
            options["xla_disable_hlo_passes"] = f"{disabled},{_SPLITTING_PASS}" if disabled else _SPLITTING_PASS
        return options

    def kernels(self, workload: Workload) -> Kernels:
        """XLA fuses no attention on a CPU, where the layout of the unfused form is the faster one."""
        return Kernels()

    def forward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(TO_PATCHES.call, function)

    def run_steps(self, learner: Learner, state: TrainState, loop: Loop, solo: bool) -> TrainState:
        def run(learner: Learner, state: TrainState) -> TrainState:
            step = functools.partial(train_step, learner)
            return loop(functools.partial(TRANSPOSING.call, step) if solo else step, state)

        # The whole loss is rewritten, so that its own derivatives of the model are taken first, in whatever mode.
        learner = dataclasses.replace(learner, loss=self.forward(learner.loss))
        if not learner.optimizer.is_elementwise:
            return run(learner, state)
        flattening = Flattening(learner, state)
        return flattening.unpack(run(flattening.learner, flattening.pack(state)))
