"""What a model declares about itself while it is built: its sites, blocks and head, and its parameters' roles.

A model declares these by making its layers from `act`.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from flax import linen, nnx

from actbench.models.experts import RoutedDense, RoutedSite
from actbench.models.layers import Dense, Embedding, Site


class DeclaredSite(NamedTuple):
    name: str
    channels: int
    block: int | None
    """The number of the declared block that the site lies in, or None if it lies in none."""
    is_unordered: bool = False
    """Whether its place in the depth is unknown, as when it stands for several copies that are stacked under `vmap`."""


class Role(NamedTuple):
    """What a model uses one of its arrays for.

    Muon updates the hidden matrices, and weight decay spares the vectors, which are gains and biases. A matrix maps its
    `inputs` axes to its `outputs` axes, both counted back from the last. Other axes number the matrices of a stack.
    """

    kind: Literal["hidden", "head", "embedding", "vector", "other"]
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    is_routed: bool = False
    """Whether the input chooses which matrices of the stack it meets, as in a mixture of experts."""
    active_share: float = 1.0
    """The share of the array that one token meets. It is known only for the experts of `act.experts`."""

    @classmethod
    def of_kernel(cls, kind: Literal["hidden", "head"], inputs: int = 1, outputs: int = 1) -> "Role":
        """Return the role of a kernel that ends with so many axes of inputs and then of outputs, as Flax's do."""
        return cls(kind, tuple(range(-inputs - outputs, -outputs)), tuple(range(-outputs, 0)))


@dataclass
class Structure:
    """The declarations of one model. `act` fills them in while the model is built.

    Attributes:
        sites: The sites in the order of making, whether or not the arm puts a function there. Copies of a layer that
            are stacked under `vmap` or `scan` are one entry.
        placed: The arm's function at each of them, by the parts of the path under which its knobs are kept.
        blocks: The number of blocks that were made with `act.blocks`.
        has_head: Whether the output layer was made with `act.head` or `act.embedding(..., head=True)`.
        roles: By path, the role of each matrix and table that belongs to a layer of `act` or of Flax.
        projections: The number of projections made with `act`, which follow the study's initialisation rule.
        consumed_widths: The widths of the sites whose outputs a projection takes as its input.
        alpha_dropout: Whether any dropout follows a self-normalising activation's recipe.
    """

    sites: list[DeclaredSite] = field(default_factory=list)
    placed: dict[tuple[str, ...], Site] = field(default_factory=dict)
    blocks: int = 0
    has_head: bool = False
    roles: dict[str, Role] = field(default_factory=dict)
    projections: int = 0
    consumed_widths: set[int] = field(default_factory=set)
    alpha_dropout: bool = False


def path_names(*path: object) -> list[str]:
    """The parts of a path. In a Linen model, a layer from `act` joins its own parts with dots."""
    return [name for part in path for name in re.split("[/.]", str(part))]


def sites_in(module: nnx.Module, *prefix: str) -> dict[tuple[str, ...], Site]:
    """The sites within an NNX module, by the parts of each one's path."""
    return {
        tuple(path_names(*prefix, *path)): layer for path, layer in nnx.iter_modules(module) if isinstance(layer, Site)
    }


def roles_in(module: nnx.Module, separator: str = "/") -> dict[str, Role]:
    """The roles that the layers within an NNX module know, by the path of each array."""
    return {
        separator.join(map(str, (*path, *name.split("/")))): role
        for path, layer in nnx.iter_modules(module)
        for name, role in own_roles(layer).items()
    }


def own_roles(layer: Any) -> dict[str, Role]:
    """The roles of one layer's own arrays, by name. A layer that is neither `act`'s nor Flax's gives none."""
    match layer:
        case Dense():
            return {"kernel": Role.of_kernel("head" if layer.is_head else "hidden", layer.input_axes)}
        case RoutedDense(mixture=mixture):
            vector = Role("vector", is_routed=True, active_share=mixture.active_share)
            return {"kernel": vector._replace(kind="hidden", inputs=(-2,), outputs=(-1,)), "bias": vector}
        case RoutedSite(mixture=mixture):
            vector = Role("vector", is_routed=True, active_share=mixture.active_share)
            return {f"knobs/{name}": vector for name in layer.activation.learned}
        case Embedding():
            return {"table": Role("embedding")}
        case nnx.Embed() | linen.Embed():
            return {"embedding": Role("embedding")}
        case nnx.Linear() | linen.Dense():
            return {"kernel": Role.of_kernel("hidden")}
        case nnx.Conv() | linen.Conv():
            return {"kernel": Role.of_kernel("hidden", np.size(layer.kernel_size) + 1)}
        case nnx.LinearGeneral(out_features=outputs) | linen.DenseGeneral(features=outputs):
            return {"kernel": Role.of_kernel("hidden", np.size(layer.axis), np.size(outputs))}
    return {}
