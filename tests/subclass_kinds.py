"""Small tensor subclasses, and one way to compare each entry point with eager."""

import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

from tests.conformance import judge

aten = torch.ops.aten


def ramp(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape).clone()


def pair(*shape, view=lambda tensor: tensor):
    return TwoTensor(view(ramp(*shape)), view(ramp(*shape) * -3))


class Boxed(torch.Tensor):
    """One inner tensor and a label. Its `__tensor_unflatten__` ignores the outer sizes, as many do."""

    corrects_aliasing = True

    @staticmethod
    def __new__(cls, inner, label="box"):
        options = {"dtype": inner.dtype, "device": inner.device, "storage_offset": inner.storage_offset()}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), **options)

    def __init__(self, inner, label="box"):
        self.inner, self.label = inner, label

    def __repr__(self):
        return f"{type(self).__name__}({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], {"label": self.label}

    @classmethod
    def __tensor_unflatten__(cls, parts, context, shape, strides):
        return cls(parts["inner"], context["label"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        label = next(item.label for item in pytree.tree_leaves((args, kwargs)) if isinstance(item, cls))
        given, named = pytree.tree_map_only(cls, lambda item: item.inner, (args, kwargs))
        result = pytree.tree_map_only(torch.Tensor, lambda item: cls(item, label), op(*given, **named))
        if cls.corrects_aliasing:
            return return_and_correct_aliasing(op, args, kwargs, result)
        return args[0] if op._schema.is_mutable else result


class Careless(Boxed):
    corrects_aliasing = False


class Rebinding(Boxed):
    """Its `copy_` takes a new inner tensor, as quantized tensors' often does."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten.copy_.default:
            args[0].inner = args[1].round()
            return args[0]
        return super().__torch_dispatch__(op, types, args, kwargs)


class Tagged(torch.Tensor):
    """Has PyTorch's default `__torch_function__`."""


class Metres(torch.Tensor):
    """Adds one to each sum, and hands its attributes on."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if getattr(function, "__name__", "").startswith("add") and isinstance(result, cls):
            result = torch.sub(result, -1)
        source = next((item for item in args if isinstance(item, cls)), None)
        if isinstance(result, cls) and source is not None:
            vars(result).update(vars(source))
        return result


def metres(tensor, **attributes):
    tensor = tensor.as_subclass(Metres)
    vars(tensor).update(attributes)
    return tensor


def outside_of(tensor):
    """What the judge does not compare: the outer geometry and the attributes."""
    attributes = {name: repr(value) for name, value in vars(tensor).items() if name in ("label", "unit", "scale")}
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), attributes


def assert_like_eager(build, subject, verdict="ok"):
    found, why = judge.judge(build, subject, may_raise=build.__name__.endswith("_raises"))
    assert found == verdict, why


def cases_in(namespace):
    return {name.removeprefix("case_"): build for name, build in namespace.items() if name.startswith("case_")}
