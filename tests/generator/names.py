"""What a generated program may name."""

import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from tests import DEVICE


def ramp(*shape, dtype=torch.float32):
    numbers = (torch.arange(torch.Size(shape).numel(), device=DEVICE) * 5 % 13 - 4).view(shape)
    return torch.complex(numbers + 0.0, 1.0 - numbers) if dtype.is_complex else numbers.to(dtype, copy=True)


class Scale(torch.autograd.Function):
    """Its derivatives are not those of its forward pass, so that a program which drops them shows."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor):
        return tensor * 2

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return gradient * 3

    @staticmethod
    def jvp(context, tangent):
        return tangent * 3


class ScaleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        context.mark_dirty(tensor)
        return tensor.mul_(2)

    backward = Scale.backward


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, first, second):
        context.save_for_backward(first, second)
        return first * second

    @staticmethod
    def backward(context, gradient):
        first, second = context.saved_tensors
        return gradient * second.conj(), (gradient * first.conj() * 2).sum_to_size(second.shape)


@torch.library.custom_op("generator::fold", mutates_args=("target",))
def fold(target: torch.Tensor, source: torch.Tensor) -> None:
    target.add_(1)
    target.add_(source.sum().real.to(target.dtype))


@torch.library.custom_op("generator::spread", mutates_args=("targets", "extra"))
def spread(targets: list[torch.Tensor], extra: torch.Tensor | None) -> torch.Tensor:
    for factor, target in enumerate([*targets, *([] if extra is None else [extra])], 2):
        target.mul_(factor)
    return targets[0].sum()


spread.register_fake(lambda targets, extra: targets[0].sum())


@torch.library.custom_op("generator::scaled", mutates_args=("total",))
def scaled(total: torch.Tensor | None, source: torch.Tensor) -> torch.Tensor:
    if total is not None:
        total.add_(source.sum().real.to(total.dtype))
    return source * 2


scaled.register_fake(lambda total, source: source * 2)


def hook(tensor):
    """It is not linear, so it shows which gradients it gets together."""
    if not tensor.is_leaf:  # Asking also renews a stale view's history, without which eager crashes.
        tensor.register_hook(lambda gradient: None if gradient is None else gradient * gradient.abs().clamp(max=2))


def gradient_of(result, source, create_graph):
    return torch.autograd.grad((result * result).sum().real, source, retain_graph=True, create_graph=create_graph)[0]


def block(tensor):
    """For a checkpoint: it saves a tensor, and writes a temporary through a view."""
    result = tensor * tensor
    result[..., :1].add_(1)
    return result


def fused_sgd(weight, gradient, momentum):
    options = {"weight_decay": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_([weight], [gradient], [momentum], momentum=2.0, lr=1.0, **options)


def fused_adam(weight, gradient, mean):
    options = {"beta1": 0.5, "beta2": 0.5, "weight_decay": 0.0, "eps": 1.0, "amsgrad": False, "maximize": False}
    steps = torch.ones((), device=DEVICE)
    torch._fused_adam_([weight], [gradient], [mean], [torch.ones_like(mean)], [], [steps], lr=1.0, **options)


def unscale(gradient):
    found = torch.zeros(1, device=DEVICE)
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, torch.full((1,), 2.0, device=DEVICE))
    return found


_HELPERS = (ramp, TwoTensor, Scale, ScaleInPlace, Product, checkpoint, hook, block, fused_sgd, fused_adam, unscale)
NAMES = {
    "torch": torch,
    "F": F,
    "fold": fold,
    "gradient_of": gradient_of,
    "spread": spread,
    "scaled": scaled,
    **{item.__name__: item for item in _HELPERS},
}
