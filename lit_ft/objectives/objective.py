"""The base class of objectives."""

from typing import Literal

from torch import Tensor

from lit_ft.common.batch import Batch
from lit_ft.compute.head import LogitSum
from lit_ft.compute.output import ModelOutput

Term = tuple[Tensor | LogitSum, str]
"""Values to sum, and the name of the step's total that divides the sum, such as `tokens` or `pairs`."""
Terms = dict[str, Term | list[Term]]
"""`loss` is minimised, and the others are reported. The terms of a list are added."""


class Objective:
    """What a run minimises. A subclass defines `__call__`, and says in `rows` what data it takes.

    It is called on parts of a step, in any division. So it returns sums, and never compares one row with another.
    """

    rows: Literal["examples", "pairs"] = "examples"

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        raise NotImplementedError

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """What validation and testing report."""
        return self(output, batch)
