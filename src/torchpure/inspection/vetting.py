"""Refuses a saved graph that could make torch's loader run code.

The loader evaluates size expressions, writes names into Python source, looks operators up by any dotted path, and
imports the modules that containers name. So each string is held to a rule for its field, and a field without a rule
is refused.
"""

import ast
import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from torchpure._torch import OpOverload, archive

_NAMESPACES = frozenset({"aten", "prims", "quantized_decomposed"})
_READS_FILES = "from_file"
_CALLS_ON_COPIES = re.compile(r"torch\.ops\.torchpure\.call_on_copies\.[a-z]+")
"""These run the operator that their recipe names."""
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_REGION_PREFIX = "torch.ops.higher_order."
_REGIONS = re.compile(
    "associative_scan|auto_functionalized|auto_functionalized_v2|cond|flex_attention|invoke_subgraph|map_impl|"
    "out_dtype|scan|while_loop|with_effects|wrap_with_autocast|wrap_with_set_grad_enabled"
)
_SIZE_FUNCTIONS = re.compile(
    "Abs|Add|And|CeilDiv|CeilToInt|CleanDiv|Eq|Equality|ExprCondPair|Float|FloatPow|FloatTrueDiv|FloorDiv|"
    "FloorToInt|GreaterThan|Identity|IntTrueDiv|Integer|IsNonOverlappingAndDenseIndicator|LShift|LessThan|Max|Min|"
    "Mod|ModularIndexing|Mul|Ne|Not|Or|Piecewise|Pow|PowByNatural|PythonMod|RShift|Rational|RoundDecimal|RoundToInt|"
    "StrictGreaterThan|StrictLessThan|Symbol|ToFloat|TruncToFloat|TruncToInt|Unequality|Where"
)
_SYMBOL_OR_NUMBER = re.compile(r"[a-z]{1,3}\d+|true|false|oo|-?\d+\.?\d*(e[-+]?\d+)?", re.ASCII)
_ARITHMETIC = (ast.Expression, ast.Load, ast.keyword, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
_COMPARISONS = (ast.Compare, ast.cmpop)


class Untrusted(Exception):
    """Names the part of a file that could run code."""


class Unregistered(Exception):
    """Names a container that no imported module has registered."""


def vet(record: Any, field: str = "") -> None:
    """Also drops the metadata, which nothing needs. Guard code stays, and the caller must not run it."""
    if isinstance(record, str):
        description, allows = _RULES.get(field, (f"the field {field} with", lambda text: False))
        if not allows(record):
            raise Untrusted(f"{description} {record[:80]!r}")
    elif isinstance(record, list):
        for item in record:
            vet(item, field)
    elif isinstance(record, dict):
        if field == "metadata":
            record.clear()
        for key, item in record.items():
            vet(key, "fqn")
            vet(item, field)
    elif not isinstance(record, int | float | None):
        has_recipe = isinstance(record, archive.SavedNode) and _CALLS_ON_COPIES.fullmatch(record.target)
        for name, member in archive.members_of(record):
            if not (has_recipe and name == "target"):
                vet(member, name)
        for given in record.inputs if has_recipe else ():
            if given.name == "recipe" and not (given.arg.type == "as_string" and _is_recipe(given.arg.value)):
                raise Untrusted(f"the recipe {str(given.arg.value)[:80]!r}")


def _is_name(text: str) -> bool:
    return not text or text.isidentifier()


def _is_text(text: str) -> bool:
    """Whether it stays text between quotes, and leads to none of Python's own attributes."""
    return text.isprintable() and not re.search(r"""["'\\]|(^|\.)__\w+__($|\.)""", text)


@lru_cache(maxsize=1024)
def _is_operator(text: str) -> bool:
    if text in archive.SIZE_FUNCTIONS:
        return True
    if text.startswith(_REGION_PREFIX):
        return bool(_REGIONS.fullmatch(text.removeprefix(_REGION_PREFIX)))
    match = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", text)
    if match is None or match[1] not in _NAMESPACES or match[2] == _READS_FILES:
        return False
    op = getattr(getattr(getattr(torch.ops, match[1]), match[2], None), match[3], None)
    return isinstance(op, OpOverload) and archive.has_kernel(op)


def _is_recipe(text: str) -> bool:
    def holds_only_constants(item: Any) -> bool:
        if isinstance(item, dict) and "torch" in item and not isinstance(vars(torch).get(item["torch"]), _NAMED):
            return False
        parts = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        return all(map(holds_only_constants, parts))

    recipe = json.loads(text)
    return holds_only_constants(recipe) and _is_operator(f"torch.ops.{recipe['op']}")


@lru_cache(maxsize=1024)
def _is_size(text: str) -> bool:
    if not re.fullmatch(r"[\w ()',.=<>!+\-*/%]+", text, re.ASCII):
        return False
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except SyntaxError:
        return False

    def allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return isinstance(node.func, ast.Name) and bool(_SIZE_FUNCTIONS.fullmatch(node.func.id))
        if isinstance(node, ast.Name):
            return bool(_SIZE_FUNCTIONS.fullmatch(node.id) or _SYMBOL_OR_NUMBER.fullmatch(node.id))
        if isinstance(node, ast.Constant):  # Sympy evaluates a string that is an argument.
            return isinstance(node.value, int | float) or bool(_SYMBOL_OR_NUMBER.fullmatch(str(node.value)))
        return isinstance(node, _ARITHMETIC + _COMPARISONS)

    return all(map(allowed, nodes))


def _is_structure(text: str) -> bool:
    pending = [json.loads(text)[1]]
    while pending:
        node = pending.pop()
        pending += node["children_spec"]
        kind, context = node["type"], node["context"]
        if kind is not None and not archive.is_registered_container(kind):
            raise Unregistered(kind)
        if kind == "collections.namedtuple":
            if not archive.is_registered_container(context):
                raise Unregistered(context)
        elif kind == "collections.defaultdict" or not _is_plain(json.loads(context or "null")):
            return False
    return True


def _is_plain(context: Any) -> bool:
    """A dictionary here is an enumeration's member, whose module the loader imports."""
    if isinstance(context, list):
        return all(map(_is_plain, context))
    return _is_text(context) if isinstance(context, str) else not isinstance(context, dict)


def _is_arguments(text: str) -> bool:
    """The keywords become the names of parameters."""
    parts = json.loads(text)[1]["children_spec"]
    return _is_structure(text) and all(map(_is_name, json.loads(parts[1]["context"]) if len(parts) == 2 else ()))


_RULES: dict[str, tuple[str, Callable[[str], bool]]] = {
    field: (description, allows)
    for fields, description, allows in (
        ("name as_name forward_arg_names field_names type verifiers", "the name", _is_name),
        ("fqn parameter_name buffer_name tensor_constant_name user_input_name torch_version", "the name", _is_text),
        ("as_string as_strings guards_code", "", lambda text: True),
        ("target as_operator", "the operator", _is_operator),
        ("expr_str", "the size expression", _is_size),
        ("in_spec", "a container of arguments that names code:", _is_arguments),
        ("out_spec", "a container of results that names code:", _is_structure),
    )
    for field in fields.split()
}
