"""Named arrays that Python and compiled code share.

Passing a tuple of fifty arrays to compiled code costs more than a filter step, and so does counting references
to them. A record is passed as one pointer, and its arrays are only borrowed: compiled code must not return them.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, ClassVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import NativeValue, infer_getattr, lower_getattr_generic, models, register_model, unbox

_ALIGNMENT = 64  # bytes in a cache line


class Record:
    """A base class whose annotated attributes compiled code reads through `handle`.

    They are arrays, numbers, or tuples of these. Arrays are shared, so change them in place. Numbers are fixed
    once the handle exists.

    Attributes:
        memory: All the arrays that `allocate` made, to clear or copy them at once.
    """

    _local: ClassVar[tuple[str, ...]] = ("handle",)
    _places: tuple[tuple[str, tuple[int, ...], Any, int], ...] = ()

    def allocate(self, *shapes: Mapping[type, Mapping[str, Any]]) -> None:
        """Make zeroed arrays, given their shapes by type and by names that spaces separate."""
        places, end = [], 0
        for kind, group in (item for part in shapes for item in part.items()):
            for names, shape in group.items():
                shape = shape if isinstance(shape, tuple) else (shape,)
                size = padded(int(math.prod(shape)) * np.dtype(kind).itemsize, _ALIGNMENT)
                for name in names.split():
                    places.append((name, shape, kind, end))
                    end += size
        self._places = tuple(places)
        self._lay_out(end)

    def _lay_out(self, size: int) -> None:
        space = np.zeros(size + _ALIGNMENT, np.uint8)
        self.memory = space[-space.ctypes.data % _ALIGNMENT :][:size]
        for name, shape, kind, start in self._places:
            setattr(self, name, np.ndarray(shape, kind, self.memory, start))

    def words_before(self, name: str | None = None) -> np.ndarray:
        """The part of `memory` that was allocated before the array ``name``, or all of it, as 64-bit words."""
        end = next((start for array, _, _, start in self._places if array == name), len(self.memory))
        return self.memory[:end].view(np.int64)

    def _bind(self) -> None:
        """Set the attributes that are valid in this process only."""

    @cached_property
    def handle(self) -> Any:
        self._bind()
        return _Handle({name: getattr(self, name) for name in type(self).__annotations__})

    def __getstate__(self) -> dict[str, Any]:
        left_out = {*self._local, *(place[0] for place in self._places)}
        return {name: value for name, value in self.__dict__.items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._places:
            self._lay_out(len(state["memory"]))
            self.memory[:] = state["memory"]


def padded(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def entry_point(function: Any, *arguments: Any) -> Callable[..., Any]:
    """A compiled function for exactly these types of argument, without the cost of checking them."""
    return _compiled(function, tuple(map(_type_of, arguments)))


@cache
def _compiled(function: Any, kinds: tuple[Any, ...]) -> Callable[..., Any]:
    return function.compile(kinds)


class _Handle:
    """A table of 64-bit words that describes some values, and keeps them alive."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._table = np.array([word for value in values.values() for word in _words(value)], np.int64)
        self.address = self._table.ctypes.data
        self._numba_type_ = _record_type(tuple(values), tuple(map(_type_of, values.values())))


def _words(value: Any) -> Iterator[int]:
    if isinstance(value, np.ndarray):
        yield from (value.ctypes.data, *value.shape, *value.strides)
    elif isinstance(value, tuple):
        for part in value:
            yield from _words(part)
    else:
        yield int(np.float64(value).view(np.int64) if isinstance(value, float | np.floating) else value)


def _width(kind: Any) -> int:
    """How many words `_words` gives for a value of this type."""
    if isinstance(kind, types.Array):
        return 1 + 2 * kind.ndim
    return sum(map(_width, kind)) if isinstance(kind, types.BaseTuple) else 1


def _type_of(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.flags.carray:
        return _array_type(value.dtype, value.ndim)
    return value._numba_type_ if isinstance(value, _Handle) else numba.typeof(value)


@cache
def _array_type(dtype: np.dtype, dimensions: int) -> Any:
    return types.Array(numba.from_dtype(dtype), dimensions, "C")


class _RecordType(types.Type):
    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(
            f"Record_{hashlib.sha256(str(list(map(str, fields.items()))).encode()).hexdigest()[:16]}"
        )


@cache
def _record_type(names: tuple[str, ...], kinds: tuple[Any, ...]) -> _RecordType:
    return _RecordType(dict(zip(names, kinds, strict=True)))


register_model(_RecordType)(models.OpaqueModel)


@unbox(_RecordType)
def _unbox(kind: Any, handle: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(handle, "address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, record: _RecordType, name: str) -> Any:
        return record.fields.get(name)


@lower_getattr_generic(_RecordType)
def _read(context: Any, builder: Any, record: _RecordType, table: Any, name: str) -> Any:
    word = ir.IntType(64)
    place = sum(map(_width, list(record.fields.values())[: list(record.fields).index(name)]))

    def take(kind: Any = word) -> Any:
        nonlocal place
        pointer = builder.gep(builder.bitcast(table, word.as_pointer()), [word(place)])
        value, place = builder.load(builder.bitcast(pointer, kind.as_pointer())), place + 1
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    def build(kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, [build(part) for part in kind])
        if not isinstance(kind, types.Array):
            stored = types.float64 if isinstance(kind, types.Float) else types.int64
            return context.cast(builder, take(context.get_value_type(stored)), stored, kind)
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        data = take(item.as_pointer())
        shape, strides = (cgutils.pack_array(builder, [take() for _ in range(kind.ndim)]) for _ in range(2))
        size = context.get_abi_sizeof(item)
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()

    return build(record.fields[name])
