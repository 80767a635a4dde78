"""Applying a channel map: names, scales, units, valid ranges and derived channels."""

import ast
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._notes import as_missing
from lumen_id.datasets._recording import Column, Recording
from lumen_id.datasets._run import decode_labels, matching, pick
from lumen_id.datasets._settings import ChannelRule, Settings
from lumen_id.datasets._units import convert, linear_map, normalise, split_header

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "sqrt": np.sqrt,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "min": np.minimum,
    "max": np.maximum,
}
_KEEP_THE_UNIT = (np.add, np.subtract, np.minimum, np.maximum, np.negative, np.positive, np.abs)


def rules_by_column(names: list[str], settings: Settings) -> dict[str, list[tuple[str, ChannelRule | None]]]:
    """For each column that the map uses, the name and the rule of every channel that is made from it."""
    rules: dict[str, list[tuple[str, ChannelRule | None]]] = {}
    for name, rule in settings.channels.items():
        source = rule.source or name
        source = source if matching(source, names) else split_header(source)[0]
        if rule.formula is None and (matching(source, names) or not rule.drop):
            rules.setdefault(pick(source, names, "it", "column"), []).append((name, rule))
    return rules


def apply_map(recording: Recording, settings: Settings) -> None:
    """Apply the rules of the recorded channels. Those that are dropped stay until `derive` has used them."""
    rules = rules_by_column(recording.names, settings)
    for _, column in recording.columns():
        given = [rule for _, rule in rules.get(column.name, ()) if rule]
        handled = all(rule.drop or rule.unit is not None for rule in given) if given else settings.only_mapped
        if column.unapplied and not handled:
            raise LumenError(
                f"'{column.name}' has {column.unapplied}, which cannot be applied, so its values are raw. Save the "
                "scaled values. Or in a channel map, drop it, or give its 'unit' and any 'scale' and 'offset'."
            )
    for table in recording.tables:
        table.columns = [
            _apply(column, name, rule, recording.notes) if rule else column
            for column in table.columns
            for name, rule in rules.get(column.name) or [(column.name, None)]
        ]
    names = ["time", *recording.names, *(name for name, rule in settings.channels.items() if rule.formula)]
    if twice := next((name for name in settings.channels if names.count(name) > 1), None):
        raise LumenError(f"The channel map makes a second '{twice}'. Give one of the two another name.")


def _apply(column: Column, name: str, rule: ChannelRule, notes: list[str]) -> Column:
    values, unit = column.values, column.unit if rule.unit is None else normalise(rule.unit)
    if column.name != name:
        notes.append(f"renamed '{column.name}' to '{name}'")
    if column.text:
        numeric = replace(rule, source=None, drop=False, role=None, unit=None) != ChannelRule()
        if numeric or rule.role not in (None, "label"):
            raise LumenError(f"'{column.name}' holds text, so the channel map can only rename or drop it.")
        return Column(name, values, "", "label")
    unusable = np.isin(values, rule.missing or [])
    if (rule.scale, rule.offset) != (1, 0):
        values = values * rule.scale + rule.offset
        notes.append(f"scaled '{name}' by {rule.scale:g} and added {rule.offset:g}")
    if rule.to:
        if not unit:
            raise LumenError(
                f"The unit of '{name}' is unknown, so it cannot be converted. Add 'unit' to its map."
            )
        values = convert(values, unit, rule.to, f"'{name}'")
        notes += [f"converted '{name}' from {unit} to {rule.to}"] * (unit != normalise(rule.to))
        unit = normalise(rule.to)
    if rule.valid:
        unusable |= (values < rule.valid[0]) | (values > rule.valid[1])
    values = as_missing(values, unusable, "invalid value", f"'{name}'", notes)
    if rule.role == "label":
        levels, codes = np.unique(values, return_inverse=True)
        values = decode_labels(codes, ["" if np.isnan(level) else f"{level:.15g}" for level in levels])
    return Column(name, values, unit, rule.role or column.declared_role)


def derive(columns: list[Column], settings: Settings, notes: list[str]) -> list[Column]:
    """Add the derived channels to columns that share a clock."""
    columns = list(columns)
    for name, rule in settings.channels.items():
        if rule.formula is None:
            continue
        try:
            with np.errstate(all="ignore"):
                formula = ast.parse(rule.formula.strip(), mode="eval").body
                unscaled = rule.scale == 1 and rule.unit is None
                values, _ = _evaluate(formula, {c.name: c for c in columns}, ratio=unscaled)
        except (SyntaxError, RecursionError, OverflowError) as error:
            raise LumenError(
                f"Cannot use the formula of '{name}', {rule.formula[:80]!r}. It may hold channels "
                f"(in quotes if they have spaces), numbers, + - * / ** and {', '.join(_FUNCTIONS)}."
            ) from error
        values = np.broadcast_to(np.where(np.isfinite(values), values, np.nan), len(columns[0].values)).copy()
        notes.append(f"derived '{name}' as {rule.formula}")
        columns.append(_apply(Column(name, values), name, rule, notes))
    return columns


def is_kept(column: Column, settings: Settings) -> bool:
    rule = settings.channels.get(column.name)
    return not rule.drop if rule else not settings.only_mapped


def _evaluate(node: ast.expr, columns: dict[str, Column], *, ratio: bool = False) -> tuple[Any, str]:
    """The values, and their unit if that is a channel's. Arithmetic only: a map never runs code.

    With ``ratio``, a quotient of like quantities is a pure number. Deeper in a formula, its author may have
    allowed for the units with a factor.
    """
    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            column = columns[pick(name, list(columns), "it")]
            if column.text:
                raise LumenError(f"'{name}' holds text, so a formula cannot use it.")
            return column.values, column.unit
        case ast.Constant(value=int(number) | float(number)):
            return float(number), ""
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            function, given = _OPERATORS[type(operator)], [left, right]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            function, given = _OPERATORS[type(sign)], [operand]
        case ast.Call(ast.Name(id=name), given, []) if (
            name in _FUNCTIONS and len(given) == _FUNCTIONS[name].nin
        ):
            function = _FUNCTIONS[name]
        case _:
            raise SyntaxError
    values, units = map(list, zip(*(_evaluate(operand, columns) for operand in given), strict=True))
    compared = function in _KEEP_THE_UNIT or (ratio and function is np.divide)
    if compared and all(units) and len(set(units)) > 1 and (linear := linear_map(units[1], units[0])):
        if linear[1]:  # a temperature in K may be a level or a difference
            raise LumenError(
                f"The formula {ast.unparse(node)!r} mixes {units[0]} and {units[1]}, which have different "
                "zeros. Give both channels the same unit with 'to' or 'unit' in the map."
            )
        values[1] = values[1] * linear[0]
    return function(*values), units[0] if function in _KEEP_THE_UNIT and all(units) else ""
