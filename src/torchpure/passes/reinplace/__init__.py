"""Turns a pure graph's scatters, joins and pure twins back into writes, wherever no value can tell.

1. `homes` walks backwards and says where each value should end up: in a written input, or in a join's result.
2. `rewriter` walks forwards and writes wherever it can, while `buffers` notes which reads those writes would spoil.
3. `rounds` forbids the writes at fault, and runs step 2 again until none is.

Regions are compared by the views that lead to them, never by strides, so the result holds on any back end.
"""

from torchpure.passes.reinplace.eager import Eager
from torchpure.passes.reinplace.placement import Copy
from torchpure.passes.reinplace.rounds import Reinplaced, reinplace

__all__ = ["Copy", "Eager", "Reinplaced", "reinplace"]
