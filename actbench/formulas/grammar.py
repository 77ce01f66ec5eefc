"""This module defines the formulas that a search may propose, and one function that computes any of them.

A candidate is a chain of units. Starting from u = z, each unit does u = binary(unary(u), unary(z)). Its *genes* are the
index of each of those operations. They are knobs of the shared function, so all candidates run in one program.

That function computes every operation, so each step is slower. In a small MLP this stops paying at a few thousand steps
a candidate (`python -m scripts.benchmarks.design sharing`). It has not been measured on an accelerator.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from actbench.activations.definition import Activation, Definition, Knob
from actbench.errors import InputError, concerning
from actbench.formulas.define import differentiable, prepared, revision_of
from actbench.formulas.evaluation import Dual, Leaves, evaluate
from actbench.formulas.parser import parse
from actbench.formulas.tree import Node, Z, call, has, number, rebuild, substitute, to_text
from actbench.records import digest

Genes = tuple[int, ...]
Pair = tuple[Array, Array]
"""A value and its derivative."""


@dataclass(frozen=True)
class Grammar:
    """The operations that a search combines. Number 0 of either kind returns z, so a unit of zeros does nothing."""

    units: int
    unary: tuple[Node, ...]
    binary: tuple[Node, ...]

    @classmethod
    def of(cls, units: int, unary: Sequence[str], binary: Sequence[str]) -> "Grammar":
        """Parse a grammar's operations. The unary ones are formulas in z, and the binary ones in z and y."""
        return cls(units, _operations("search.unary", unary, ()), _operations("search.binary", binary, ("y",)))

    @property
    def choices(self) -> tuple[int, ...]:
        """The number of values that each gene can take."""
        return (len(self.unary), len(self.unary), len(self.binary)) * self.units

    def tree(self, genes: Genes) -> Node:
        """Return the formula of the candidate with these genes."""
        result = Z
        for left, right, join in zip(genes[::3], genes[1::3], genes[2::3], strict=True):
            operands = {"z": substitute(self.unary[left], {"z": result}), "y": self.unary[right]}
            result = substitute(self.binary[join], operands)
        return rebuild(result, _tidy)

    def knobs(self, genes: Genes) -> dict[str, float]:
        """Return the genes as knobs of the shared function."""
        return {f"gene{index:02d}": float(gene) for index, gene in enumerate(genes)}

    def activation(self, genes: Genes = ()) -> Activation:
        """Return the activation that computes the candidate with these genes. All candidates share its function."""
        return Activation(_definition(self), self.knobs(genes or (0,) * len(self.choices)))


def _operations(key: str, texts: Sequence[str], knobs: Sequence[str]) -> tuple[Node, ...]:
    trees = [Z]
    for text in texts:
        with concerning(key):
            trees.append(parse(text, knobs))
            if has(trees[-1], "integral"):
                raise InputError("an operation cannot hold an integral")
    return tuple(dict.fromkeys(trees))


@functools.lru_cache(maxsize=8)
def _definition(grammar: Grammar) -> Definition:
    unary, binary = ([prepared(tree) for tree in trees] for trees in (grammar.unary, grammar.binary))
    knobs = dict.fromkeys(grammar.knobs(grammar.choices), Knob(0.0))
    branches = [[_branch(tree) for tree in trees] for trees in (unary, binary)]

    # Loops keep one copy of each operation in the program, and `jit` traces it once for all sites.
    @jax.jit
    def chain(z: Array, genes: Array) -> Pair:
        start = z, jnp.ones_like(z)

        def unit(so_far: Pair, three: Array) -> tuple[Pair, None]:
            left, right = (jax.lax.switch(three[side], branches[0], u) for side, u in enumerate((so_far, start)))
            return jax.lax.switch(three[2], branches[1], left, right), None

        return jax.lax.scan(unit, start, genes.reshape(-1, 3))[0]

    def rule(leaves: Leaves) -> Dual:
        genes = jnp.stack([leaves[name].value for name in knobs]).astype(jnp.int32)
        value, derivative = chain(leaves["z"].value, genes)
        return Dual(value, {"z": derivative})

    texts = [[*map(to_text, trees)] for trees in (grammar.unary, grammar.binary)]
    revision = digest([revision_of(*unary, *binary), texts])
    return Definition("candidate", differentiable(rule, list(knobs)), knobs, revision=revision)


def _branch(tree: Node) -> Callable[..., Pair]:
    def branch(*operands: Pair) -> Pair:
        like = operands[0][0]
        found = evaluate(tree, {name: Dual(u, {"z": du}) for name, (u, du) in zip("zy", operands, strict=False)})
        return jnp.broadcast_to(found.value, like.shape), jnp.full_like(like, found.derivatives.get("z", 0.0))

    return branch


def _tidy(node: Node) -> Node:
    """Drop the signs and factors of 1 that composing leaves behind."""
    one = number(1)
    match node.op, node.args:
        case "neg", (Node(op="neg", args=(inner,)),):
            return inner
        case "+" | "-", (left, Node(op="neg", args=(right,))):
            return call("-" if node.op == "+" else "+", left, right)
        case "*" | "/", (left, right) if right == one:
            return left
        case "*", (left, right) if left == one:
            return right
    return node
