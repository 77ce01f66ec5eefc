"""What the probes share: names for the sites that a call visits, and batches that fit in memory."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import get_opaque_trace_state

from actbench.models.sites import Visit
from actbench.training.program import Program

MOST_SITES = 2048
_USUAL_WORK_BYTES = 2**27
_MOST_WORK_BYTES = 2**31
"""A probe's batch grows beyond a training batch only up to the first limit, and shrinks below one to fit the second."""


class VisitedSites:
    """The sites of one call of a module, in the order of the forward pass. It is made in the trace of that call."""

    def __init__(self, module: nnx.Module) -> None:
        self._paths = {id(node): path for path, node in nnx.iter_graph(module)}
        self._trace = get_opaque_trace_state()
        self._names: list[str] = []
        self.missed = False

    def add(self, visit: Visit) -> int | None:
        """The visit's number, or None if it is out of sight and must be left alone.

        No array can leave a transformation of the model's own, such as `nnx.scan` or `nnx.remat`. JAX also keeps the
        trace of one for later calls, which would inherit any change.
        """
        if get_opaque_trace_state() != self._trace or len(self._names) == MOST_SITES:
            self.missed = True
            return None
        path = self._paths.get(id(visit.site), ())
        self._names.append("/".join(str(part) for part in path if part != "site") or "site")
        return len(self._names) - 1

    @property
    def names(self) -> list[str]:
        names = self._names
        return [f"{n}#{names[: i + 1].count(n)}" if names.count(n) > 1 else n for i, n in enumerate(names)]


def equal_batches(program: Program, examples: int) -> list[slice]:
    """Batches of one size, so that one program serves them. If no count near enough divides, a few examples go."""
    train, work_bytes = program.workload.train, program.workload.counts.work_bytes
    usual, most = (limit * train.batch_size // work_bytes for limit in (_USUAL_WORK_BYTES, _MOST_WORK_BYTES))
    # Batch normalisation must see batches as large as those of training.
    size = max(1, usual, train.micro_batch if program.has_batch_statistics else min(train.micro_batch, most))
    fewest = -(-examples // size)
    count = next((count for count in range(fewest, 2 * fewest + 1) if examples % count == 0), fewest)
    return [slice(first, examples // count * count, count) for first in range(count)]


def column_sums(parts: Sequence[jax.Array]) -> list[jax.Array]:
    """In one pass. Compiling is nearly all that a probe costs, and separate sums would compile several kernels each."""
    zeros = [np.float32(0)] * len(parts)
    return jax.lax.reduce(list(map(jax.lax.stop_gradient, parts)), zeros, lambda a, b: list(map(jnp.add, a, b)), [0])
