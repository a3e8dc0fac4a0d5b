"""The base class of objectives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from lit_ft.common.batch import Batch
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import LogitSum
from lit_ft.compute.output import ModelOutput
from lit_ft.models.builder import ModelBuilder

if TYPE_CHECKING:
    from lit_ft.data.base import PlannedData

Term = tuple[Tensor | LogitSum, str]
"""Values to sum, and the name of the step's total that divides the sum, such as `tokens` or `pairs`."""
Terms = dict[str, Term | list[Term]]
"""`loss` is minimised, and the others are reported. The terms of a list are added."""


class Objective:
    """What a run minimises. A subclass defines `__call__`, and says in `rows` what data it takes.

    It is called on parts of a step, in any division. So it returns sums, and never compares one row with another.
    """

    rows: Literal["examples", "pairs", "verdicts"] = "examples"
    columns: Sequence[str] = ()
    """The columns whose cells are kept in `Encoded.columns`. `*` stands for all that don't become tokens."""
    dropout = True
    """Whether the model's dropout is on in training."""
    default_lrs: tuple[float, float] | None = None
    """The default learning rates under LoRA and otherwise, if they are not those of supervised training."""

    def other_models(self, builder: ModelBuilder) -> list[ModelBuilder]:
        """Models that it runs besides. This is called before any weights load, and may refuse them."""
        return []

    def setup(self, engine: Engine, data: "PlannedData", is_new_fit: bool) -> None:
        """Called on all ranks before each run, while the model has the weights that it started with."""

    def begin_step(self, engine: Engine, batch: Batch) -> None:
        """Called on all ranks with the first micro-batch of each step."""

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        raise NotImplementedError

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """What validation and testing report."""
        return self(output, batch)
