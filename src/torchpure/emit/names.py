"""Python identifiers for a graph's values."""

import re
from typing import Any

from torchpure._torch.fx import is_reserved


class Names:
    """Users' text is reduced to letters, digits and underscores, so it cannot become code."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._counts: dict[str, int] = {}
        self._stems: dict[Any, str] = {}

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"[^0-9a-zA-Z_]+", "_", wanted) or "value"
        return self._unique(f"_{stem}" if stem[0].isdigit() else stem)

    def for_call(self, op: Any) -> str:
        stem = self._stems.get(op)
        if stem is None:
            name = getattr(op, "__name__", type(op).__name__).partition(".")[0]
            stem = self._stems[op] = re.sub(r"\W", "_", name.strip("_") if name.startswith("__") else name)
        return self._unique(stem)

    def _unique(self, stem: str) -> str:
        name, count = stem, self._counts.get(stem, 0)
        if count:
            name = f"{stem}_{count}"
        while name in self._used or (not count and is_reserved(name)):
            count += 1
            name = f"{stem}_{count}"
        self._counts[stem] = count + 1
        self._used.add(name)
        return name
