"""Turns PyTorch's databases of operators and modules into small programs, and has the judge compare each with eager.

python -m tests.opinfo [operator ...] prints the misses.
"""

import contextlib
import copy
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import torchpure
from tests import DEVICE
from tests.conformance import judge
from torchpure.ir.graph import Value, items_in, map_nest
from torchpure.layout.layout import Layout
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.ops.results import NeedsValues, Result

OTHER_SUBJECTS = ("pure-no-views", "export", "functionalize", "truthful", "decomposed")
OTHER_DTYPES = (torch.int32, torch.bool, torch.complex64, torch.bfloat16)
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNINITIALISED |= {"resize_", "resize_as_"}
# Their kernels ignore the strides of `out`, and write outside it.
UNSAFE_OUTS = {"tril", "triu", "narrow_copy", "nn.functional.avg_pool3d", "nn.functional.linear"}
# Its kernel takes the last stride for 1, and else reads outside its operands.
UNSAFE_STRIDES = {"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"}


class Trial(NamedTuple):
    label: str
    function: Callable[..., Any]
    tensors: list[torch.Tensor]
    subject: str = "capture"
    gradients: bool = False


@cache
def operators() -> dict[str, Any]:
    # Importing the database freezes `torch.backends` flags and seeds the generator, for every later test.
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng():
        from torch.testing._internal import common_methods_invocations as database

    # Random operators come wrapped in a call that seeds, and the judge seeds for itself.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    lists = [found for name, found in vars(database).items() if name.startswith("foreach_") and name.endswith("_db")]
    infos = itertools.chain(database.op_db, *lists)
    return {info.full_name: info for info in infos if info.supported_dtypes(DEVICE) and "jiterator" not in info.name}


@cache
def modules() -> dict[str, Any]:
    operators()
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db}


# Tensors


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def copies(tensors: list[torch.Tensor], gradients: bool) -> tuple[torch.Tensor, ...]:
    """With the same strides, offsets and sharing."""
    made = copy.deepcopy([tensor.detach() for tensor in tensors])
    return tuple(new.requires_grad_(gradients and old.requires_grad) for new, old in zip(made, tensors))


def rearranged(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The same values, with dimensions laid out in this order."""
    return tensor.permute(order).contiguous().permute(sorted(range(tensor.dim()), key=order.__getitem__))


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return rearranged(tensor, list(reversed(range(tensor.dim()))))


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return rearranged(tensor, [0, *range(2, tensor.dim()), 1]) if tensor.dim() > 2 else transposed(tensor)


def padded(tensor: torch.Tensor) -> torch.Tensor:
    """A larger tensor, whose `window` has these values."""
    return transposed(torch.stack([torch.ones_like(tensor), tensor.detach()])).requires_grad_(tensor.requires_grad)


def window(base: torch.Tensor) -> torch.Tensor:
    return base[1]


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    return window(padded(tensor))


def with_layouts(result: Any) -> Any:
    """What the program itself can see of each tensor, since a graph's own kernels would hide a wrong inference."""
    seen = [
        (str(tensor.dtype), tensor.is_conj(), [s for s, n in zip(tensor.stride(), tensor.shape) if n > 1])
        for tensor in judge.tensors(result)
        if all(type(size) is int and size for size in tensor.shape)
    ]
    return result, repr(seen)


def spoil(result: Any) -> Any:
    for tensor in judge.tensors(result):
        tensor.fill_(1)
    return result


# Trials


class Sample:
    """A call, as a function of its tensors."""

    def __init__(self, *call: Any) -> None:
        leaves, self.structure = pytree.tree_flatten(call, is_leaf=lambda item: isinstance(item, torch.Size))
        self.tensors = judge.tensors(leaves)
        self.leaves = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self.first_count = len(judge.tensors(call[0]))

    def filled(self, tensors: Any) -> Any:
        given = iter(tensors)
        leaves = [next(given) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)

    def call(self, op: Any, *tensors: torch.Tensor, **more: Any) -> Any:
        first, args, kwargs = self.filled(tensors)
        return op(first, *args, **kwargs, **more)


def spread(items: list[Any], count: int) -> list[Any]:
    """Samples run from the simplest to the richest, so the last one always takes part."""
    return items[:: -max(1, -(-len(items) // count))][:count]


def samples_of(info: Any, dtype: torch.dtype, count: int, gradients: bool = False) -> list[Sample]:
    if dtype not in info.supported_dtypes(DEVICE):
        return []
    torch.manual_seed(0)
    options = {"num_input_tensors": [3]} if info.name.startswith("_foreach") else {}
    made = itertools.islice(info.sample_inputs_func(info, DEVICE, dtype, gradients, **options), 60)
    samples = [Sample(sample.input, sample.args, sample.kwargs) for sample in made]
    small = [s for s in samples if all(is_plain(tensor) and tensor.numel() < 20_000 for tensor in s.tensors)]
    return spread(small, count)


def main_dtype(info: Any) -> torch.dtype:
    supported = info.supported_dtypes(DEVICE)
    return next((d for d in (torch.float32, torch.int64, torch.complex64) if d in supported), min(supported, key=str))


def eagerly(sample: Sample, op: Any) -> Any:
    try:
        return sample.call(op, *copies(sample.tensors, False))
    except Exception:
        return None


def plain_trials(info: Any, count: int) -> Iterator[Trial]:
    finish = spoil if info.name in UNINITIALISED else lambda result: result
    sized_by_values = any(map(depends_on_values, samples_of(info, main_dtype(info), 2), itertools.repeat(info.op)))

    def program(sample: Sample) -> Any:
        if sized_by_values:
            return lambda *tensors: sample.call(info.op, *tensors)
        return lambda *tensors: with_layouts(finish(sample.call(info.op, *tensors)))

    for index, sample in enumerate(samples_of(info, main_dtype(info), count)):
        if not all(map(is_plain, judge.tensors(eagerly(sample, info.op)))):
            return
        yield Trial(f"plain {index}", program(sample), sample.tensors)
        if info.name in UNSAFE_STRIDES:
            yield from (Trial(f"{other} {index}", program(sample), sample.tensors, other) for other in OTHER_SUBJECTS)
            continue
        if any(tensor.dim() > 1 for tensor in sample.tensors):
            yield Trial(f"transposed {index}", program(sample), list(map(transposed, sample.tensors)))
        if any(tensor.dim() > 2 for tensor in sample.tensors):
            yield Trial(f"channels_last {index}", program(sample), list(map(channels_last, sample.tensors)))
        for subject in OTHER_SUBJECTS[index % 2 :: 2] if index < 2 else ():
            yield Trial(f"{subject} {index}", program(sample), list(map(transposed, sample.tensors)), subject)
    for dtype in OTHER_DTYPES:
        for sample in samples_of(info, dtype, 1):
            yield Trial(f"plain {dtype}", program(sample), sample.tensors)


def depends_on_values(sample: Sample, op: Any) -> bool:
    tags = set()

    class Tags(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is not torch.ops.aten.index.Tensor or any(i is not None and i.dtype == torch.bool for i in args[1]):
                tags.update(op.tags)
            return op(*args, **(kwargs or {}))

    with Tags():
        eagerly(sample, op)
    return torch.Tag.dynamic_output_shape in tags


def in_place_trials(info: Any, count: int) -> Iterator[Trial]:
    def trial(label: str, sample: Sample, subject: str = "capture", gradients: bool = False) -> Trial:
        split = sample.first_count

        def program(*tensors: torch.Tensor) -> Any:
            bases = [base * 1 if gradients else base for base in tensors[:split]]
            result = sample.call(info.inplace_variant, *map(window, bases), *tensors[split:])
            return spoil(result) if info.name in UNINITIALISED else result, bases

        tensors = [*map(padded, sample.tensors[:split]), *sample.tensors[split:]]
        return Trial(f"in place {label}", program, tensors, subject, gradients)

    if info.inplace_variant is None:
        return
    for index, sample in enumerate(samples_of(info, main_dtype(info), count)):
        yield trial(str(index), sample, ("capture", "pure-no-views", "export", "decomposed")[index % 4])
        if index == 0:
            yield trial("functionalize", sample, "functionalize")
    for dtype in OTHER_DTYPES:
        for sample in samples_of(info, dtype, 1):
            yield trial(str(dtype), sample)
    for index, sample in enumerate(samples_of(info, torch.float64, 2, True) if info.supports_autograd else ()):
        yield trial(f"gradients {index}", sample, gradients=True)


def out_trials(info: Any, count: int) -> Iterator[Trial]:
    def trial(label: str, sample: Sample, result: Any, make: Any, view: Any, subject: str = "capture") -> Trial:
        outs = [make(tensor) for tensor in judge.tensors(result)]

        def program(*tensors: torch.Tensor) -> Any:
            given = [view(tensor) for tensor in tensors[: len(outs)]]
            out = given[0] if isinstance(result, torch.Tensor) else tuple(given)
            returned = sample.call(info.op, *tensors[len(outs) :], out=out)
            return spoil(returned) if info.name in UNINITIALISED else returned

        return Trial(f"out {label}", program, [*outs, *sample.tensors], subject)

    def converted(dtype: torch.dtype) -> Any:
        return lambda tensor: tensor.new_zeros(
            tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype
        )

    if not info.supports_out or info.name.startswith("_foreach") or info.name in UNSAFE_OUTS:
        return
    for index, sample in enumerate(samples_of(info, main_dtype(info), max(1, count // 2))):
        result = eagerly(sample, info.op)
        if not judge.tensors(result) or not all(map(is_plain, judge.tensors(result))):
            continue
        strided = partial(trial, sample=sample, result=result, make=lambda t: padded(torch.ones_like(t)), view=window)
        yield strided(f"strided {index}", subject=("capture", "pure-no-views", "export")[index % 3])
        if index == 0:
            yield strided("functionalize", subject="functionalize")
            yield trial("resized", sample, result, lambda tensor: tensor.new_zeros(0), lambda tensor: tensor)
            yield trial("wider", sample, result, converted(torch.float64), lambda tensor: tensor)
            yield trial("narrower", sample, result, converted(torch.float16), lambda tensor: tensor)
            yield trial("integer", sample, result, converted(torch.int64), lambda tensor: tensor)


def alias_trials(info: Any, count: int) -> Iterator[Trial]:
    for index, sample in enumerate(samples_of(info, main_dtype(info), count)):
        for tensors in (sample.tensors, list(map(transposed, sample.tensors))):
            given = copies(tensors, False)
            try:
                results = judge.tensors(sample.call(info.op, *given))
            except Exception:
                continue
            if any(torch._C._is_alias_of(a, b) for a in results if is_plain(a) for b in given):
                program = partial(lambda sample, *tensors: spoil(sample.call(info.op, *tensors)), sample)
                yield Trial(f"alias {index}", program, tensors, ("capture", "pure-no-views")[index % 2])


def error_trials(info: Any, count: int) -> Iterator[Trial]:
    errors = list(info.error_inputs_func(info, DEVICE)) if info.error_inputs_func else []
    for index, error in enumerate(spread(errors, 4 * count)):
        sample = Sample(error.sample_input.input, error.sample_input.args, error.sample_input.kwargs)
        if all(is_plain(tensor) and tensor.numel() < 20_000 for tensor in sample.tensors):
            yield Trial(f"error {index}", partial(sample.call, info.op), sample.tensors)
            yield Trial(f"unused error {index}", partial(_unused, sample, info.op), sample.tensors)


def _unused(sample: Sample, op: Any, *tensors: torch.Tensor) -> None:
    sample.call(op, *tensors)


def autocast_trials(info: Any, count: int) -> Iterator[Trial]:
    """Autocast takes composites apart, and some of their bodies ask whether a gradient is needed."""
    wanted = info.supports_autograd and info.name not in UNINITIALISED
    for sample in samples_of(info, torch.float32, 1, True) if wanted else ():
        if all(map(is_plain, judge.tensors(eagerly(sample, info.op)))):
            yield Trial(
                "autocast", partial(torch.autocast(DEVICE)(sample.call), info.op), sample.tensors, "capture", True
            )


def operator_trials(name: str, count: int) -> Iterator[Trial]:
    for trials in (plain_trials, in_place_trials, out_trials, alias_trials, error_trials, autocast_trials):
        yield from trials(operators()[name], count)


class Caller(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, sample: Sample) -> None:
        super().__init__()
        self.module, self.filled = module, lambda tensors: sample.filled(tensors)

    def forward(self, *tensors: torch.Tensor) -> Any:
        args, kwargs = self.filled(tensors)
        return with_layouts(self.module(*args, **kwargs))


def module_trials(name: str, count: int) -> Iterator[Trial]:
    info = modules()[name]
    for training in (True, False):
        torch.manual_seed(0)
        inputs = info.module_inputs_func(info, DEVICE, torch.float32, training, training)
        for index, given in enumerate(spread([given for given in inputs if given.forward_input], count)):
            module = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs).to(DEVICE)
            sample = Sample(given.forward_input.args, given.forward_input.kwargs)
            caller = Caller(module, sample).train(training)
            if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                caller(*sample.tensors)
            caller.requires_grad_(training)
            subject = ("capture", "pure-no-views", "export")[index % 3]
            tensors = [channels_last(t.detach()).requires_grad_(t.requires_grad) for t in sample.tensors]
            label = f"{'train' if training else 'eval'} {subject} {index}"
            yield Trial(label, caller, tensors if index % 2 else sample.tensors, subject, training)


class Audit(TorchDispatchMode):
    """Compares the layouts that torchpure infers with those that each kernel returns."""

    def __init__(self) -> None:
        super().__init__()
        self.misses: dict[str, str] = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        facts, result = facts_of(op), op(*args, **(kwargs or {}))
        if facts.written or facts.view or not all(map(is_plain, judge.tensors([args, kwargs, result]))):
            return result
        given, named = (map_nest(nest, torch.Tensor, as_value) for nest in (args, kwargs or {}))
        try:
            inference = Shapes().infer(facts, given, named)
        except NeedsValues:
            return result
        except Exception as error:
            self.misses[str(op)] = judge.brief(error)
            return result
        inferred = inference.result if len(facts.returns) > 1 else [inference.result]
        for ours, real in zip(inferred, result if len(facts.returns) > 1 else [result]) if inference.whole else ():
            for one, other in zip(items_in([ours], Result), map(Layout.of, judge.tensors(real))):
                if not same_layout(one.layout, other):
                    operands = [(value.layout, value.layout.strides) for value in items_in(given, Value)]
                    self.misses[str(op)] = f"{one.layout}{one.layout.strides}, not {other}{other.strides}: {operands}"
        return result


def as_value(tensor: torch.Tensor) -> Value:
    return Value(Layout.of(tensor))


def same_layout(one: Layout, other: Layout) -> bool:
    described = [(layout.dtype, layout.shape, layout.conjugate, layout.negative) for layout in (one, other)]
    return described[0] == described[1] and one.has_strides_of(other)


def wrong_inferences(name: str, count: int) -> dict[str, str]:
    """By operator, over whole composites, their bodies and their backward passes, with operands in several layouts."""
    audit = Audit()
    if name in modules():
        calls = [(trial.function, trial.tensors) for trial in module_trials(name, count)]
    else:
        info = operators()[name]
        samples = samples_of(
            info, main_dtype(info), count, info.supports_autograd and main_dtype(info).is_floating_point
        )
        samples += [s for dtype in OTHER_DTYPES for s in samples_of(info, dtype, 2)]
        calls = [(partial(sample.call, info.op), sample.tensors) for sample in samples]
    for function, tensors in calls:
        arrangements = [tensors, *([arrange(t) for t in tensors] for arrange in (transposed, channels_last, with_gaps))]
        arrangements += [[arrange(tensors[0]), *tensors[1:]] for arrange in (transposed, channels_last) if tensors]
        for given in {tuple(tensor.stride() for tensor in given): given for given in arrangements}.values():
            with contextlib.suppress(RuntimeError, ValueError, IndexError, TypeError):  # Eager rejects some.
                whole, apart = copies(given, False), copies(given, True)
                with torch.inference_mode(), audit:
                    function(*whole)
                with audit:
                    roots = [tensor for tensor in judge.tensors(function(*apart)) if tensor.grad_fn is not None]
                    torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    return audit.misses


class Truthful(torch.fx.Interpreter):
    """Fails where a result shares an operand's memory, or is not as its node's `val` says."""

    def run_node(self, node: torch.fx.Node) -> Any:
        result = super().run_node(node)
        if isinstance(node.target, torch._ops.OpOverload):
            operands = judge.tensors([self.env[operand] for operand in node.all_input_nodes])
            for real in filter(torch.numel, judge.tensors(result)):
                if any(torch._C._is_alias_of(real, operand) for operand in operands):
                    raise judge.Impure(f"{node.target} returned an alias")
            for real, fake in zip(judge.tensors(result)[:1], judge.tensors(node.meta["val"])):
                if not Layout.of(fake).symbolic and not same_layout(Layout.of(real), Layout.of(fake)):
                    raise judge.Impure(f"{node.target} returned {real.shape} {real.stride()}, not {fake}")
        return result


def captured(compiler: Any = None, **options: Any) -> Any:
    def run(function: Any, *args: Any) -> Any:
        program = torchpure.capture(function, args, **options)
        return (program.compile(compiler) if compiler else program)(*args)

    return lambda function: partial(run, function), True, True


judge.SUBJECTS |= {
    "truthful": captured(lambda module, _: Truthful(module).run, remove="mutations_and_views"),
    "decomposed": captured(decompositions=torch.export.default_decompositions()),
    "assuming": captured(assume_branches=True),
}


def verdict_of(trial: Trial) -> tuple[str, str]:
    def build() -> Any:
        is_module = isinstance(trial.function, torch.nn.Module)
        return copy.deepcopy(trial.function) if is_module else trial.function, [copies(trial.tensors, trial.gradients)]

    verdict, why = judge.judge(build, trial.subject, may_raise=True)
    if verdict == "declined" and "Python needs to know" in why:  # It branches on values, and has a remedy.
        return judge.judge(build, "assuming", may_raise=True)
    return verdict, why


def misses(name: str, count: int) -> dict[str, str]:
    """By the trial's label. `count` is the number of samples for each kind of trial."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trials = list((module_trials if name in modules() else operator_trials)(name, count))
        verdicts = {trial.label: verdict_of(trial) for trial in trials}
    return {label: f"{verdict}: {why}" for label, (verdict, why) in verdicts.items() if verdict != "ok"}


if __name__ == "__main__":
    for chosen in sys.argv[1:] or [*operators(), *modules()]:
        for label, why in misses(chosen, 6).items():
            print(f"{chosen} | {label} | {why}", flush=True)
