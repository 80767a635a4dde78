"""What a residual test is. Compiled code calls it by address, and so is compiled once for any set of tests."""

from collections.abc import Callable
from functools import cache
from typing import ClassVar

import numba

from lumen_id._compiled import Record, callback
from lumen_id.diagnosis._diagnoser._limits import Limits
from lumen_id.diagnosis._monitor._residuals import Residuals

_compiled = cache(callback)


class ResidualTest(Record):
    """A subclass declares its settings and state as a `Record` does. Its arrays may have the size ``"sensors"``.

    ``update(test, residuals)`` is a static method, which numba compiles. It takes in one sample and returns the
    statistic: a sum of squares with a healthy mean of about 0 and a variance of about 1, which a fault raises.
    """

    update: ClassVar[Callable[..., float]]

    def __init__(self, limits: Limits, **settings: float) -> None:
        super().__init__(sensors=len(limits.residual_covariance))
        vars(self).update(settings)

    def restart(self) -> None:
        """Forget the evidence so far, in the midst of a run."""
        self.clear()

    def addresses(self, residuals: Residuals) -> tuple[int, int]:
        """Where compiled code finds the code and this record, in this process."""
        signature = numba.float64(numba.typeof(self), numba.typeof(residuals))
        return _compiled(self.update, signature).address, self._address
