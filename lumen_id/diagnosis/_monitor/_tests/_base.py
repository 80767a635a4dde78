"""What a residual test is. Compiled code calls it by address, and so is compiled once for any set of tests."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import numba
from llvmlite import ir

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
        """Where `call_update` finds the code and this record, in this process."""
        signature = numba.float64(numba.typeof(self), numba.typeof(residuals))
        return _compiled(self.update, signature).address, self._address


@numba.extending.intrinsic
def call_update(typing: Any, code: Any, test: Any, residuals: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, *records = values
        kind = ir.FunctionType(ir.DoubleType(), [record.type for record in records])
        return builder.call(builder.inttoptr(address, kind.as_pointer()), records)

    return numba.float64(code, test, residuals), generate
