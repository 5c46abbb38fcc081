"""The steps of `torch.export.load` one by one, so that each part of a file can be examined before it is used."""

import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, BinaryIO

import torch
from torch._export.serde import schema, serialize
from torch._export.serde.union import _Union
from torch.export.pt2_archive import _package, constants
from torch.utils import _pytree as pytree

_MODEL = "model"
SavedNode = schema.Node
SIZE_FUNCTIONS = frozenset(f"{function.__module__}.{function.__name__}" for function in serialize._SYM_OPS)
"""As a saved graph names them."""


class Archive:
    def __init__(self, file: BinaryIO) -> None:
        self._reader = _package.PT2ArchiveReader(file)
        self._names = set(self._reader.get_file_names())

    @property
    def has_graph(self) -> bool:
        return constants.MODELS_FILENAME_FORMAT.format(_MODEL) in self._names

    @property
    def has_binaries(self) -> bool:
        return any(name.startswith(constants.AOTINDUCTOR_DIR) for name in self._names)

    def graph(self) -> Any:
        """Plain data: nothing in it has been evaluated."""
        text = self._reader.read_bytes(constants.MODELS_FILENAME_FORMAT.format(_MODEL))
        return serialize._dict_to_dataclass(schema.ExportedProgram, json.loads(text))

    def sample_inputs(self) -> bytes:
        return self._reader.read_bytes(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(_MODEL))

    def pickled(self) -> Iterator[str]:
        """The weights and constants that `program` would unpickle."""
        for folder, index, prefix in (
            (constants.WEIGHTS_DIR, constants.WEIGHTS_CONFIG_FILENAME_FORMAT, ""),
            (
                constants.CONSTANTS_DIR,
                constants.CONSTANTS_CONFIG_FILENAME_FORMAT,
                constants.TENSOR_CONSTANT_FILENAME_PREFIX,
            ),
        ):
            if (legacy := f"{folder}{_MODEL}.pt") in self._names:
                yield legacy
                continue
            for name, payload in _package._load_payload_config(self._reader, index.format(_MODEL)).config.items():
                if payload.use_pickle or not payload.path_name.startswith(prefix):
                    yield name

    def program(self, graph: Any, sample_inputs: Any) -> torch.export.ExportedProgram:
        """Evaluates the graph's text. Compiled models in the archive are never loaded."""
        weights, others = (load(self._reader, _MODEL) for load in (_package._load_state_dict, _package._load_constants))
        return serialize.ExportedProgramDeserializer().deserialize(graph, weights, others, sample_inputs)


def members_of(record: Any) -> list[tuple[str, Any]]:
    """The fields of a part of a saved graph. Anything else has none."""
    if isinstance(record, _Union):
        return [(record.type, record.value)]
    return [(field.name, getattr(record, field.name)) for field in fields(record)] if is_dataclass(record) else []


def is_registered_container(name: str) -> bool:
    return name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def has_kernel(op: torch._ops.OpOverload) -> bool:
    """False for TorchScript's own operators, which save files and call Python."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def has_guard_code(program: torch.export.ExportedProgram) -> bool:
    return bool(program._guards_code)
