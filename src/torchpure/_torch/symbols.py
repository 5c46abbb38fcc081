"""Symbolic sizes. Sympy is imported only once a symbol is met."""

from collections.abc import Hashable
from typing import Any, cast

import torch

Size = int | torch.SymInt
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def key_of(number: Any) -> Hashable:
    """Stands for a number in a dictionary. Comparing symbols themselves would add guards."""
    if not isinstance(number, SYMBOLIC):
        key: Hashable = number
        return key
    node: Any = number.node
    if node.is_nested_int():
        return "nested", node.nested_int(), node.nested_int_coeff()
    return id(node.shape_env), node._expr


def expression_of(number: Any) -> Any:
    """The sympy expression, after every replacement that the trace has learnt."""
    return number.node.expr


def environment_of(number: Any) -> Any:
    return getattr(number.node, "shape_env", None)


def simplified(number: Any) -> Any:
    """A Python number if the symbol has turned out to be one."""
    node: Any = number.node if isinstance(number, torch.SymInt) else None
    if node is not None and not node.is_nested_int() and node._expr.is_Integer:
        return int(node._expr)
    return number


def example_of(size: Size) -> int | None:
    """The value in the example, or None for a size that depends on data."""
    return size if isinstance(size, int) else cast("int | None", size.node.hint)


def surely(condition: bool | torch.SymBool) -> bool:
    """True if the condition holds at every size. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def guarded(condition: bool | torch.SymBool, unknown: bool = False) -> bool:
    """What the example says, checked again on each call. `unknown` answers where that depends on data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

    return guard_or_true(condition) if unknown else guard_or_false(condition)


def surely_equal(first: Size, second: Size) -> bool:
    if type(first) is int and type(second) is int:
        return first == second
    if key_of(first) == key_of(second):
        return True
    examples = example_of(first), example_of(second)
    return (None in examples or examples[0] == examples[1]) and surely(first == second)


def surely_same_shape(first: tuple[Size, ...], second: tuple[Size, ...]) -> bool:
    return len(first) == len(second) and all(map(surely_equal, first, second, strict=True))


def new_environment() -> Any:
    from torchpure._torch.environment import Environment

    return Environment()


def generic_example_of(size: Size) -> float:
    """For ranking strides, where a size of 1 would hide a difference. One that depends on data counts as large."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    examples, expression = node.shape_env.backed_var_to_val, node._expr
    return int(expression.xreplace({symbol: max(examples.get(symbol, 64), 2) for symbol in expression.free_symbols}))


def take_new_symbols(environment: Any, result: Any) -> dict[Any, tuple[Any, ...]]:
    """The data-dependent symbols that the last operator made, each with its path in the result."""
    if environment is None or not environment.pending_fresh_unbacked_symbols:
        return {}
    from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

    return dict(compute_unbacked_bindings(environment, result) or {})


def is_data_dependent_branch(error: BaseException) -> bool:
    return type(error).__name__ == "GuardOnDataDependentSymNode"


def give_examples(environment: Any, bindings: dict[Any, tuple[Any, ...]], result: Any) -> None:
    """With an example's value for a data-dependent symbol, a branch on it follows that and is asserted."""
    for symbol, path in bindings.items():
        value = result
        for step in path:
            value = value[step.idx] if hasattr(step, "idx") else _take_step(step, value)
        environment.set_real_tensor_prop_unbacked_vals(symbol, value)


def _take_step(step: Any, value: Any) -> Any:
    return int(value) if type(step).__name__ == "ConvertIntKey" else step.get(value)


def value_in_example(number: Any) -> Any:
    environment = number.node.shape_env
    value = number.node.expr.xreplace(environment.backed_var_to_val).xreplace(
        environment.real_tensor_prop_unbacked_vals
    )
    return number.node.pytype(value)
