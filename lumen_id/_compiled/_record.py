"""Named arrays and numbers that Python and compiled code share.

Passing a tuple of fifty arrays to compiled code costs more than a filter step, and so does counting references
to them. A record is passed as one pointer, and its arrays are only borrowed: compiled code must not return them.
"""

import hashlib
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)

_ALIGNMENT = 64  # bytes in a cache line

Number = TypeVar("Number", bool, int, float)


@dataclass(frozen=True)
class _Array:
    shape: tuple[str | int, ...]
    dtype: type
    initial: float


def array(*shape: str | int, dtype: type = np.float64, initial: float = 0) -> Any:
    """Declare an array in a record's `memory`. Each dimension is a number, or the name of one of its sizes."""
    return _Array(shape, dtype, initial)


class _Variable:
    def __init__(self, initial: float) -> None:
        self.initial, self.dtype = initial, np.dtype(type(initial))

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, record: "Record | None", owner: type | None = None) -> Any:
        return self if record is None else record._cells[self.name][0]

    def __set__(self, record: "Record", value: Any) -> None:
        record._cells[self.name][0] = value


def variable(initial: Number) -> Number:
    """Declare a number in a record's `memory`, which Python and compiled code may both change."""
    return cast(Number, _Variable(initial))


class Record:
    """A base class whose instances compiled code takes as arguments, and whose annotated attributes it reads::

        class State(Record):
            mean: np.ndarray = array("order")
            samples: int = variable(0)

        State(order=3)

    Other fields are set in ``__init__`` or `_bind`: arrays, numbers, tuples of these, or records. They are fixed
    once compiled code has seen the record, so change arrays in place.

    Attributes:
        memory: Every `array` and `variable` as 64-bit words, to copy them at once. Compiled code can read it too.
    """

    _local: ClassVar[tuple[str, ...]] = ()  # what `_bind` sets. A copy or a pickle leaves it out

    def __init__(self, **sizes: int) -> None:
        """Make the declared arrays and variables."""
        variables = _declared(type(self), _Variable)
        wanted = {name: _Array((1,), v.dtype.type, v.initial) for name, v in variables.items()}
        wanted |= _declared(type(self), _Array)
        self._places, end = {}, 0
        for name, field in wanted.items():
            shape = tuple(int(sizes[size] if isinstance(size, str) else size) for size in field.shape)
            self._places[name] = shape, field.dtype, end
            end += padded(math.prod(shape) * np.dtype(field.dtype).itemsize, _ALIGNMENT)
        for name, values in self._lay_out(end).items():
            values.fill(wanted[name].initial)
        self._initial = self.memory.copy()

    def _lay_out(self, size: int) -> dict[str, np.ndarray]:
        space = np.zeros(size + _ALIGNMENT, np.uint8)
        self.memory = space[-space.ctypes.data % _ALIGNMENT :][:size].view(np.int64)
        arrays = {
            name: np.ndarray(shape, kind, self.memory, at) for name, (shape, kind, at) in self._places.items()
        }
        self._cells = {name: arrays[name].data for name in _declared(type(self), _Variable)}
        vars(self).update({name: values for name, values in arrays.items() if name not in self._cells})
        return arrays

    def clear(self) -> None:
        """Give every `array` and `variable` its initial value."""
        self.memory[:] = self._initial

    def _bind(self) -> None:
        """Set the fields that are valid in this process only."""

    @cached_property
    def _table(self) -> "_Table":
        if "memory" not in vars(self):
            Record.__init__(self)
        self._bind()
        names = [name for name in inspect.get_annotations(type(self)) if not name.startswith("_")]
        table = _Table({name: self._cells.get(name) or getattr(self, name) for name in (*names, "memory")})
        return vars(self).setdefault("_table", table)  # of two threads that come here at once, the first wins

    @cached_property
    def _address(self) -> int:
        return self._table.words.ctypes.data

    @cached_property
    def _numba_type_(self) -> Any:
        return self._table.kind

    def __getstate__(self) -> dict[str, Any]:
        left_out = {
            "_table",
            "_address",
            "_numba_type_",
            "_cells",
            *self._local,
            *vars(self).get("_places", ()),
        }
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "memory" in state:
            self._lay_out(state["memory"].nbytes)
            self.memory[:] = state["memory"]


def _declared(record: type, kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if isinstance(value, kind)}


def padded(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def entry_point(function: Any, *arguments: Any) -> Callable[..., Any]:
    """A compiled function for exactly these types of argument, without the cost of checking them."""
    return _compiled(function, tuple(map(_type_of, arguments)))


@cache
def _compiled(function: Any, kinds: tuple[Any, ...]) -> Callable[..., Any]:
    return function.compile(kinds)


class _Table:
    """64-bit words that describe a record's fields. It keeps their values alive."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self.words = np.array([word for value in values.values() for word in _words(value)], np.int64)
        self.kind = _record_type(tuple(values), tuple(map(_type_of, values.values())))


def _words(value: Any) -> Iterator[int]:
    if isinstance(value, np.ndarray):
        yield from (value.ctypes.data, *value.shape, *value.strides)
    elif isinstance(value, memoryview):
        yield np.asarray(value).ctypes.data
    elif isinstance(value, Record):
        yield value._address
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
    if isinstance(value, memoryview):  # a variable
        return types.CPointer(numba.typeof(value[0]))
    return value._numba_type_ if isinstance(value, Record) else numba.typeof(value)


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
def _unbox(kind: Any, record: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(record, "_address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, record: _RecordType, name: str) -> Any:
        kind = record.fields.get(name)
        return kind.dtype if isinstance(kind, types.CPointer) else kind


@lower_getattr_generic(_RecordType)
def _read(context: Any, builder: Any, record: _RecordType, table: Any, name: str) -> Any:
    kind, value = record.fields[name], _field(context, builder, record, table, name)
    return context.unpack_value(builder, kind.dtype, value) if isinstance(kind, types.CPointer) else value


@lower_setattr_generic(_RecordType)
def _write(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    record, given = signature.args
    if not isinstance(kind := record.fields[name], types.CPointer):
        raise TypeError(f"Compiled code can assign only to a record's variables, and '{name}' is not one.")
    value = context.cast(builder, values[1], given, kind.dtype)
    context.pack_value(builder, kind.dtype, value, _field(context, builder, record, values[0], name))


def _field(context: Any, builder: Any, record: _RecordType, table: Any, name: str) -> Any:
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
        if isinstance(kind, _RecordType | types.CPointer):
            return take(context.get_value_type(kind))
        if not isinstance(kind, types.Array):
            stored = types.float64 if isinstance(kind, types.Float) else types.int64
            return context.cast(builder, take(context.get_value_type(stored)), stored, kind)
        view, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        data = take(item.as_pointer())
        shape, strides = (cgutils.pack_array(builder, [take() for _ in range(kind.ndim)]) for _ in range(2))
        size = context.get_abi_sizeof(item)
        context.populate_array(view, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
        return view._getvalue()

    return build(record.fields[name])
