"""Named arrays that Python and compiled code share.

Passing a tuple of fifty arrays to compiled code costs more than a filter step. A record is passed as one
pointer.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numba
from numba import types
from numba.core import cgutils
from numba.experimental import structref
from numba.extending import intrinsic

from lumen_id._jit import jit


@structref.register
class _RecordType(types.StructRef):
    pass


class _Handle(structref.StructRefProxy):
    pass


structref.define_boxing(_RecordType, _Handle)


@intrinsic
def _fill(typing: Any, record: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = cgutils.unpack_tuple(builder, arguments[1])
        for name, kind, value in zip(record.field_dict, values, fields, strict=True):
            setter = context.get_setattr(name, types.void(record, kind))
            setter(builder, (arguments[0], value))
        return context.get_dummy_value()

    return types.void(record, values), generate


@jit
def _make(kind: Any, values: Any) -> Any:
    record = structref.new(kind)
    _fill(record, values)
    return record


class Record:
    """A base class whose annotated attributes compiled code reads through `handle`.

    Arrays are shared, so change them in place. Numbers are fixed once the handle exists.
    """

    _local: ClassVar[tuple[str, ...]] = ("handle",)

    def _bind(self) -> None:
        """Set the attributes that are valid in this process only."""

    @cached_property
    def handle(self) -> Any:
        self._bind()
        names = list(type(self).__annotations__)
        values = tuple(getattr(self, name) for name in names)
        return _make(_RecordType(list(zip(names, map(numba.typeof, values), strict=True))), values)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in self._local}


def entry_point(function: Any, *arguments: Any) -> Callable[..., Any]:
    """A compiled function for exactly these types of argument, without the cost of checking them."""
    return function.compile(tuple(map(numba.typeof, arguments)))
