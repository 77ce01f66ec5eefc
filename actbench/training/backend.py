"""The places where one kind of device may run a program in a faster way, with the choices that suit an accelerator."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from actbench.models.kernels import Kernels
from actbench.target import Target
from actbench.training.step import Learner, TrainState, train_step
from actbench.training.workload import Workload

Step = Callable[[TrainState, jax.Array, jax.Array, jax.Array], TrainState]
"""Takes the state, the number of the step and a batch."""
Loop = Callable[[Step, TrainState], TrainState]
"""Applies a step to each batch of a chunk."""

_DETERMINISTIC_OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
"""These forbid a GPU's atomic sums, and its choice of kernels by timing them."""


@dataclass(frozen=True)
class Backend:
    """A subclass may change speed and rounding, and nothing else: not the state's tree, a checkpoint or a run ID."""

    target: Target
    deterministic: bool = False

    def compiler_options(
        self, single_threaded: bool = False, minor: bool = False, remat: bool = False
    ) -> dict[str, Any] | None:
        """XLA's options. `single_threaded` says that other runs keep the rest of the CPU's cores busy.

        A `minor` program, such as initialisation, takes far longer to compile than it will ever run. One with
        `remat` must keep its barriers on a CPU, where XLA would otherwise recompute all blocks at once.
        """
        if remat and self.target.is_cpu:
            return {"xla_disable_hlo_passes": "cse_barrier_expander"}
        return _DETERMINISTIC_OPTIONS if self.deterministic and self.target.platform == "gpu" else None

    def kernels(self, workload: Workload) -> Kernels:
        """A user's loss or optimiser may take a second derivative of the model, which cuDNN's attention lacks."""
        capability, is_plain = self.target.compute_capability, not (workload.objective.plugin or workload.own_optimizer)
        cudnn = capability is not None and is_plain and not self.deterministic
        return Kernels(fused_attention=True, compute_capability=capability, cudnn=cudnn, recompute=True)

    def forward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of arrays that calls the model, in the form in which it is to be run or differentiated."""
        return function

    def run_steps(self, learner: Learner, state: TrainState, loop: Loop, solo: bool) -> TrainState:
        """The state after a chunk of steps. `solo` says that the run is neither stacked nor sharded."""
        return loop(functools.partial(train_step, learner), state)
