"""What a residual test is."""

from collections.abc import Callable
from typing import ClassVar

from lumen_id._compiled import Record
from lumen_id.diagnosis._diagnoser._limits import Limits


class ResidualTest(Record):
    """A subclass declares its settings and state as a `Record` does. Its arrays may have the size ``"sensors"``.

    ``update(test, residuals)`` is a compiled static method. It takes in one sample's `Residuals` and returns the
    statistic: a sum of squares with a healthy mean of about 0 and a variance of about 1, which a fault raises.
    """

    update: ClassVar[Callable[..., float]]

    def __init__(self, limits: Limits, **settings: float) -> None:
        super().__init__(sensors=len(limits.residual_covariance))
        vars(self).update(settings)

    def restart(self) -> None:
        """Forget the evidence so far, in the midst of a run."""
        self.clear()
