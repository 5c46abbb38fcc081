"""The sympy expressions behind symbols: taken apart, printed, and checked."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Abs": operator.abs,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "floor": math.floor,
    "ceiling": math.ceil,
    "RoundToInt": round,
    "RoundDecimal": round,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.sym_not,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor,
}


def evaluate(expression: Any, of_part: Callable[[Any], Any], apply: Callable[..., Any]) -> Any:
    """Computes an expression from its parts, by calls of `apply(function, *arguments)`."""
    name = type(expression).__name__
    if name == "Piecewise":
        (first, condition), *rest = expression.args
        other = rest[0][0] if len(rest) == 1 else type(expression)(*rest)
        return apply(torch.sym_ite, of_part(condition), of_part(first), of_part(other))
    if name == "Mul" and expression.args[0].is_Rational and expression.args[0].q != 1:
        return apply(operator.floordiv, of_part(expression * expression.args[0].q), int(expression.args[0].q))
    parts = [of_part(part) for part in expression.args]
    if name == "Identity":
        return parts[0]
    if name == "TruncToFloat":
        return apply(torch.sym_float, apply(math.trunc, *parts))
    if name.startswith("OpaqueUnaryFn_"):
        return apply(getattr(torch, f"_sym_{name.removeprefix('OpaqueUnaryFn_')}"), *parts)
    function = _OPERATORS[name]
    return apply(function, *parts) if len(parts) == 1 else reduce(lambda a, b: apply(function, a, b), parts)


def as_number(expression: Any) -> int | float | bool:
    if expression.is_Boolean or expression.is_Relational:
        return bool(expression)
    return int(expression) if expression.is_integer else float(expression)


def as_line(expression: Any) -> tuple[Any, int, int] | None:
    """The symbol, slope and constant of `slope * symbol + constant`."""
    if len(expression.free_symbols) != 1 or not hasattr(expression, "as_coeff_Add"):
        return None
    constant, rest = expression.as_coeff_Add()
    slope, symbol = rest.as_coeff_Mul()
    return (symbol, int(slope), int(constant)) if symbol.is_Symbol and slope.is_Integer else None


def forms_of(number: Any) -> list[Any]:
    """A symbol's expression after the replacements that the trace has learnt, then as it was made."""
    return [number.node.expr, number.node._expr]


def wrap(environment: Any, expression: Any) -> Any:
    return environment.create_symintnode(expression, hint=None)


def deferred_assertions(environment: Any) -> list[Any]:
    """What the program has claimed of data-dependent symbols, with `torch._check` or by assuming a branch."""
    claims = (claim.expr for claims in environment.deferred_runtime_asserts.values() for claim in claims)
    return list(dict.fromkeys(claims))


def as_python(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def assumptions(environment: Any, known: set[str]) -> list[tuple[Any, str]]:
    """All that the trace assumed of these symbols, each with a sentence that says where, if that is known."""
    import sympy

    lines = getattr(environment, "lines", {})
    found = {
        guard.expr: f" The trace assumed so at {frame.filename}:{frame.line}: {frame.text}." if frame else ""
        for guard in environment.guards
        for frame in [lines.get(guard.expr)]
    }
    others = [sympy.Eq(symbol, value, evaluate=False) for symbol, value in environment.replacements.items()]
    for symbol in environment.var_to_range:
        bounds = bounds_of(environment, symbol)
        if bounds.is_int:
            others += [sympy.Ge(symbol, bounds.lower, evaluate=False)] if bounds.lower.is_Integer else []
            others += [sympy.Le(symbol, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
    found = dict.fromkeys([*found, *others, *deferred_assertions(environment)], "") | found
    return [(condition, line) for condition, line in found.items() if set(map(str, condition.free_symbols)) <= known]


def bounds_of(environment: Any, symbol: Any) -> Any:
    """The range in which a trace serves a symbol, with the sizes 0 and 1 if it has been shown to."""
    bounds = environment.var_to_range[symbol]
    smallest = getattr(environment, "smallest", {}).get(symbol)
    return bounds if smallest is None else type(bounds)(smallest, bounds.upper)


def range_constraints(environment: Any, numbers: list[Any]) -> dict[Any, Any]:
    """The bounds of these symbols' expressions, and of the symbols in them."""
    from torch.utils._sympy.value_ranges import bound_sympy

    found: dict[Any, Any] = {}
    for number in numbers:
        expression = number.node.expr
        found |= {symbol: bounds_of(environment, symbol) for symbol in expression.free_symbols}
        if as_line(expression):
            found[expression] = bound_sympy(expression, found)
    return found | {
        symbol: bounds for symbol, bounds in environment.var_to_range.items() if str(symbol).startswith(("u", "zuf"))
    }


def factors_of(number: Any) -> tuple[int, list[Any]] | None:
    """The constant and the symbols of a product of sizes that are each at least 2."""
    constant, product = number.node.expr.as_coeff_Mul()
    powers = {} if product.is_Number else product.as_powers_dict()
    ranges = number.node.shape_env.var_to_range
    if not all(base.is_Symbol and power.is_Integer and ranges[base].lower >= 2 for base, power in powers.items()):
        return None
    return (
        (int(constant), [base for base, power in powers.items() for _ in range(power)]) if constant.is_Integer else None
    )


def size_for(number: Any, symbol: Any) -> Any:
    """A symbol of this number's environment, as a size."""
    environment = number.node.shape_env
    return environment.create_symintnode(symbol, hint=int(environment.backed_var_to_val[symbol]))
