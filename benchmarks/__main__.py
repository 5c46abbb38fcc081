"""`python -m benchmarks [area ...]` prints each area's tables."""

import importlib
import pkgutil
import sys

import benchmarks

if __name__ == "__main__":
    modules = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name != "__main__"]
    for name in sys.argv[1:] or modules:
        area = importlib.import_module(f"benchmarks.{name}")
        if hasattr(area, "main"):
            area.main()
