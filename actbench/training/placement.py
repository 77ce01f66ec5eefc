"""Where the arrays of a pack live, and how a function of one run is compiled for it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from actbench.training.backend import Backend
from actbench.training.compiling import LaneFunction


@dataclass(frozen=True)
class Placement:
    """With several devices, a stack divides its lanes among them, and a single run divides its batch.

    With one device, every sharding is None.
    """

    backend: Backend
    stacked: bool
    devices: int
    shards_state: bool = False
    """Whether a single run also divides each of its matrices, in the parameters and in the optimiser's state."""

    @functools.cached_property
    def divided(self) -> NamedSharding | None:
        """Splits the first axis over the devices."""
        return self._sharding(PartitionSpec("devices"))

    @functools.cached_property
    def shared(self) -> NamedSharding | None:
        """Gives every device a copy."""
        return self._sharding(PartitionSpec())

    @property
    def lanes(self) -> NamedSharding | None:
        """For an array with one row per lane."""
        return self.divided if self.stacked else self.shared

    def of(self, tree: Any) -> Any:
        """The shardings of arrays that have one row per lane, as `jax.device_put` takes them."""
        return jax.tree.map(self._by_shape, tree) if self._divides_matrices else self.lanes

    def function(
        self, function: Callable[..., Any], per_run: int = 1, donate: bool = False, **kind: bool
    ) -> LaneFunction:
        """`kind` is as for the backend's `compiler_options`."""
        options = self.backend.compiler_options(**kind)
        sharding = self._by_shape if self._divides_matrices else self.lanes
        return LaneFunction(function, per_run, self.stacked, donate=donate, sharding=sharding, options=options)

    @property
    def _divides_matrices(self) -> bool:
        return self.shards_state and not self.stacked and self.devices > 1

    def _by_shape(self, array: Any) -> NamedSharding | None:
        """Splits the longest axis that divides. The shape alone decides, so a matrix and its moments lie alike."""
        axes = [axis for axis in range(1, array.ndim) if array.shape[axis] % self.devices == 0]
        if array.ndim < 3 or not axes:
            return self.shared
        return self._sharding(PartitionSpec(*[None] * max(axes, key=lambda axis: array.shape[axis]), "devices"))

    def _sharding(self, spec: PartitionSpec) -> NamedSharding | None:
        mesh = Mesh(np.array(jax.local_devices()[: self.devices]), "devices")
        return NamedSharding(mesh, spec) if self.devices > 1 else None
