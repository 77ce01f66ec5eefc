"""Finds a shape of input that a module accepts, and says where that shape has its channels and its examples."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from actbench.records.translation import Halves
from actbench.translation.expressions import Untranslatable
from actbench.translation.original import Original

LAYOUTS = ("bc", "bchw", "btc", "bct", "bhwc")
"""The orders of axes in which a module may expect its input. `c` is the channels, and the others count examples."""
_WIDTHS = (14, 22, 26, 34, 38)
"""Even widths that are unlikely to be a constant of an activation."""
_MOST_CHANNELS = 2**16


@dataclass(frozen=True)
class Shape:
    """The shape of an original's input.

    Attributes:
        layout: One of `LAYOUTS`.
        examples: The sizes of the axes other than the channels.
        width: The channels of the output.
        gate: Which of the input's channels are g, if it has twice as many as the output.
    """

    layout: str
    examples: tuple[int, ...]
    width: int
    gate: Halves | None = None

    @property
    def input_width(self) -> int:
        return self.width * (2 if self.gate else 1)

    def of(self, channels: int) -> tuple[int, ...]:
        axis = self.layout.index("c")
        return (*self.examples[:axis], channels, *self.examples[axis:])

    def tensor(self, rows: np.ndarray) -> torch.Tensor:
        """Lay out an array of shape (examples, channels) as the original takes it."""
        laid_out = np.moveaxis(rows.reshape(*self.examples, -1), -1, self.layout.index("c"))
        return torch.tensor(np.ascontiguousarray(laid_out), dtype=torch.float32)

    def rows(self, array: np.ndarray) -> np.ndarray:
        """The inverse of `tensor`."""
        return np.moveaxis(array, self.layout.index("c"), -1).reshape(math.prod(self.examples), -1)

    def parts(self) -> list[np.ndarray]:
        """Return the input's channels that are g and those that are u, or all as one part if it is not halved."""
        channels = np.arange(self.input_width)
        if not self.gate:
            return [channels]
        halves = list(channels.reshape(2, -1) if self.gate in ("first", "second") else channels.reshape(-1, 2).T)
        return halves if self.gate in ("first", "even") else halves[::-1]

    def sample(self, channels: int) -> torch.Tensor:
        """Return a tensor of distinct numbers."""
        return self.tensor(np.random.default_rng(0).normal(size=(math.prod(self.examples), channels)))

    def larger(self, width: int) -> "Shape":
        """Return the shape with more examples, and with this width."""
        return replace(self, examples=(self.examples[0] + 1, *self.examples[1:]), width=width)


def free_widths(original: Original) -> list[int]:
    """Return two widths that are not easily mistaken for the size of one of the module's tensors."""
    sizes = sizes_in(original)
    return sorted(_WIDTHS, key=lambda width: not sizes.isdisjoint({width, width // 2}))[:2]


def sizes_in(original: Original) -> set[int]:
    return {size for tensor in original.tensors.values() for size in tensor.shape if size > 1}


def accepted_shape(original: Original, widths: Iterable[int]) -> Shape:
    """Return the first shape, with one of these numbers of input channels, that the original keeps or halves."""
    failures: list[Exception] = []
    taken = sizes_in(original)  # An axis of examples must not broadcast against one of the module's.
    for channels in (width for width in widths if width <= _MOST_CHANNELS):
        sizes = [size for size in range(2, 5 + len(taken)) if size not in (*taken, channels)]
        for layout in LAYOUTS:
            shape = Shape(layout, (sizes[0], sizes[1], sizes[0])[: len(layout) - 1], channels)
            try:
                with original.borrowed():
                    found: Any = tuple(original(*[shape.sample(channels).requires_grad_()] * original.inputs).shape)
            except Untranslatable:
                raise
            except Exception as error:
                failures.append(error)
                continue
            if found == shape.of(channels):
                return shape
            if original.inputs == 1 and channels % 2 == 0 and found == shape.of(channels // 2):
                return replace(shape, width=channels // 2, gate="first")
            failures.append(
                Untranslatable(
                    f"changes the shape, from {shape.of(channels)} to {found}. An activation keeps it, or halves the "
                    "channels as a gate does"
                )
            )
    raise next((each for each in failures if isinstance(each, Untranslatable)), failures[0])
