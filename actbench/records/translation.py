"""`Translation`: a PyTorch activation as a graph of named operators. It is plain data, and holds no code."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from actbench.records.base import Record

MOST_NODES = 20_000
MOST_PARAMETERS = 256
COTANGENT = "cotangent"
"""The input that stands for the gradient which arrives at the activation's output."""
LEAVES = ("input", "knob", "const", "profile")
"""The operators whose arguments are a name or numbers. Those of all others are the indices of earlier nodes."""

Name = Annotated[str, Field(pattern=r"^[^\W\d]\w*$", max_length=200)]
Node = tuple[Name | int | float, ...]
"""An operator's name, followed by its arguments, as in ("mul", 0, 3), ("const", 0.5) or ("knob", "alpha")."""
Halves = Literal["first", "second", "even", "odd"]


class Parameter(Record):
    start: float
    per_channel: bool = False


class Translation(Record):
    """What a PyTorch module or function computes for one element, forwards and backwards.

    Attributes:
        name: The name of the original's class or function.
        spelling: The `torch(...)`, or the registered name, that stands for it in a config.
        inputs: ("z",), or ("g", "u") for a gated unit.
        nodes: The operations, each after those that it uses.
        value: The index of the result.
        gradients: For each input and parameter, the index of the gradient that PyTorch's backward pass gives it.
        parameters: The learned parameters, by their names as knobs.
        gate: Which channels are g, if the original takes both projections in one tensor.
        has_random_start: Whether the constructor draws the parameters, which then start from one such draw.
        settings: Those of `name`, `shared`, `learn` and `per_channel` that the original took as its own arguments.
        files: A digest of each of the user's files that the import ran, by its path from the config's folder.
    """

    name: Name
    spelling: str = ""
    inputs: tuple[Literal["z"]] | tuple[Literal["g"], Literal["u"]]
    nodes: Annotated[tuple[Node, ...], Field(max_length=MOST_NODES)]
    value: int
    gradients: dict[Name, int]
    parameters: Annotated[dict[Name, Parameter], Field(max_length=MOST_PARAMETERS)] = Field(default_factory=dict)
    gate: Halves | None = None
    has_random_start: bool = False
    settings: tuple[Literal["name", "shared", "learn", "per_channel"], ...] = ()
    files: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        for index, node in enumerate(self.nodes):
            if not self._is_sound(node, index):
                raise ValueError(f"node {index} of the translation of {self.name} is malformed")
        if sorted(self.gradients) != sorted([*self.inputs, *self.parameters]):
            raise ValueError(f"the translation of {self.name} needs one gradient for each input and parameter")
        if not all(0 <= index < len(self.nodes) for index in (self.value, *self.gradients.values())):
            raise ValueError(f"the translation of {self.name} lacks the node of a result")
        return self

    def _is_sound(self, node: Node, index: int) -> bool:
        match node:
            case ("input", name):
                return name in (*self.inputs, COTANGENT)
            case ("knob", name):
                return name in self.parameters
            case ("const", int() | float()):
                return True
            case ("profile", *values):
                return bool(values) and not any(isinstance(value, str) for value in values)
            case (str() as operator, *operands):
                return operator not in LEAVES and all(type(each) is int and 0 <= each < index for each in operands)
        return False
