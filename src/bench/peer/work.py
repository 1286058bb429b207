"""The work as gcnn describes it: its own tape of operations, and what is to be done with them."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Matrix(NamedTuple):
    """The weights of one product. Its outputs are `parts` groups of `width`, such as a gate's two halves."""

    parts: int
    width: int
    taps: int
    inputs: int
    normalized: bool
    biased: bool
    is_multiplied: bool
    is_table: bool


class Op(NamedTuple):
    """One operation. `input` and `skip` are the indices of earlier ones, and `weights` are those of matrices."""

    kind: str
    input: int = -1
    skip: int = -1
    weights: tuple[int, ...] = ()
    gate: str = "linear"
    scale: float = 1.0


class Tail(NamedTuple):
    """A cluster of the words from `start` to `end`. A tied one has no projection."""

    start: int
    end: int
    projection: int | None
    words: int


class Step(NamedTuple):
    """gcnn's `Step`, and the constants of its optimisers."""

    optimizer: str
    lr: float
    momentum: float
    betas: list[float]
    table_lr_scale: float
    clip: float
    weight_decay: float
    dropout: float
    epsilon: float
    newton_schulz: list[float]
    iterations: int


class Kernel(NamedTuple):
    """The part of a network that is timed alone."""

    name: str
    direction: str
    matrices: list[int]


@dataclass(frozen=True)
class Work:
    ops: tuple[Op, ...]
    # For each operation, the last one that reads its result.
    last_readers: dict[int, int]
    matrices: tuple[Matrix, ...]
    head: int
    head_words: int
    tails: tuple[Tail, ...]
    vocab_size: int
    # Sequences, and the tokens in each.
    size: tuple[int, int]
    generates: bool
    step: Step | None
    kernel: Kernel | None

    @staticmethod
    def parse(fields: dict[str, Any]) -> "Work":
        ops = tuple(Op(**op | {"weights": tuple(op.get("weights", ()))}) for op in fields["ops"])
        nested: dict[str, Any] = {
            "ops": ops,
            "last_readers": {source: index for index, op in enumerate(ops) for source in (op.input, op.skip)},
            "matrices": tuple(Matrix(**matrix) for matrix in fields["matrices"]),
            "tails": tuple(Tail(**tail) for tail in fields["tails"]),
            "size": tuple(fields["size"]),
            "step": fields["step"] and Step(**fields["step"]),
            "kernel": fields["kernel"] and Kernel(**fields["kernel"]),
        }
        return Work(**fields | nested)

    @property
    def clusters(self) -> list[int]:
        """The matrices that score words: the head's, and then each tail's."""
        return [self.head, *(tail.words for tail in self.tails)]

    def has(self, kind: str) -> bool:
        return any(op.kind == kind for op in self.ops)
