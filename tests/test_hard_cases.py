"""Short programs, in the generator's language, each of which takes a rule that few programs need."""

import pytest

from tests.generator.programs import Features, Sample, source_of
from tests.generator.transforms import TRANSFORMS
from tests.generator.trials import run
from tests.generator.verdicts import SAME

POOL, HISTORY = "ramp(n, m)", "ramp(n, m).requires_grad_() * 1"
COMPLEX = "ramp(n, m, dtype=torch.complex64)"
NO_GRAD = "with torch.no_grad(): "


def case(pool, windows, *lines, dynamic=False):
    """`windows` are the pool's views that are passed in."""
    given = [f"x{index} = pool0{window}" for index, window in enumerate(windows)]
    return Sample(source_of([f"pool0 = {pool}"], given, lines), (4, 3), Features(True, dynamic=dynamic))


LEAF = ".detach().requires_grad_()"
HARD_CASES = {
    "first history from a write that follows others": case(
        POOL, ["", "[0].clone()" + LEAF], "x0[0].add_(1)", "x0[:, 1:2].copy_(x1.sum())"
    ),
    "copy of a window on an argument that is then written": case(
        POOL, ["[1]"], "y = torch.empty(2).copy_(x0.as_strided([2], [1], 2))", "x0.add_(1)", "return y"
    ),
    "copy of a window on overlapping windows that are then written": case(
        POOL,
        [".view(-1).unfold(0, 3, 2)"],
        "y = torch.empty(1).copy_(x0.as_strided([1], [3], 1))",
        "x0.fill_(9)",
        "return y",
    ),
    "new leaf whose memory is written through .data of another argument": case(
        POOL, ["[:, 1]", ""], "x1.detach().requires_grad_()", "x1.data.add_(1)"
    ),
    **{
        f"comparison in place, {write}": case(HISTORY, ["", ".detach() * 2"], f"return {write}")
        for write in ("x0[0].gt_(0)", "x0.clone().eq_(1)", "x1.less_(x0[0])")
    },
    **{
        f"write to a reshape of {call}": case(
            "ramp(2, n, m)", [""], f"y = {call}", "y.reshape(-1).add_(10)", "y.contiguous().add_(1)", "return y"
        )
        for call in ("x0.unique(dim=2)", "x0.unique_consecutive(dim=-2)", "x0.unique(dim=0)", "F.rrelu(x0.mT)")
    },
    **{
        f"foreach with a number from data, {write}": case(HISTORY, ["", "[0, 1].detach() * 1"], write)
        for write in ("torch._foreach_add_([x0], x1)", "torch._foreach_mul_([x0], x1.item())")
    },
    "shape as a tensor": case(POOL, [""], "return torch._shape_as_tensor(x0) * 2", dynamic=True),
    "place among a node's results": case(HISTORY, [""], "return x0 * x0.unbind()[1].output_nr"),
    "write through lift": case(POOL, [""], "torch.ops.aten.lift(x0).add_(1)"),
    "new leaf in integer memory that is then written": case(
        "ramp(n, m).view(torch.int32)",
        [""],
        "t = x0.view(torch.float32)" + LEAF,
        "x0.view(torch.uint8).mul_(1)",
        "return t * 2",
    ),
    "inference tensor that a Function saves": case(
        HISTORY, [""], "with torch.inference_mode(): y = x0 * 2", "return Product.apply(y, x0)"
    ),
    "two writes with a history through .data of a view": case(
        HISTORY, ["[1]"], "t = x0.data", "t.add_(x0 + 1)", "t.add_(t[0] * 2)", "return t * 1"
    ),
    "write to a dynamic slice that is empty in the example": case(
        "ramp(4, 4).requires_grad_() * 1",
        [""],
        "t = x0.unfold(1, 2, 3)",
        "t[2:, : t.shape[1] // 2].neg_()",
        dynamic=True,
    ),
    "augmented assignment to .data of what a view has saved": case(
        HISTORY, ["", ".detach().clone()"], "y = F.linear(x0, x1)", "x1.data -= 10", "return y"
    ),
    **{
        f"history kept through {write}": case(HISTORY, [""], "y = x0 * 2", write, "return y * x0")
        for write in ("y.logical_and_(x0)", "y.logical_not_()", "torch.ge(x0, 1, out=y)")
    },
    "statistics that a later call updates": case(
        HISTORY,
        ["", "[0].detach().clone()", "[1].detach().abs() + 1"],
        "y = F.batch_norm(x0, x1, x2)",
        "F.batch_norm(x0, x1, x2, training=True)",
        "return y",
    ),
    "statistics updated by themselves": case(
        POOL, ["", "[0].clone()"], "y = torch.ones(3)", "torch.batch_norm_update_stats(x0, x1, y, 0.5)", "return y"
    ),
    "random integers like a tensor with a history": case(HISTORY, [""], "return torch.randint_like(x0, 5) * 2"),
    "shallow copies": case(
        POOL + LEAF, ["", " * 2"], "from copy import copy", "copy(x1.detach()).add_(1)", "return copy(x0) * x1"
    ),
    "view under no_grad that a write has spoilt": case(
        POOL + LEAF, ["[1, 1]"], NO_GRAD + "t = x0[...]", NO_GRAD + "t.zero_()", "return t"
    ),
    "view under no_grad that a change of metadata has spoilt": case(
        POOL + LEAF, [""], NO_GRAD + "t = x0.view(-1)", "x0[:-1].detach().squeeze_()", "return t * 1"
    ),
    "checkpoint that needs the size of a written argument": case(
        HISTORY,
        ["[:, 1:]", ".view(-1)[1:-1]"],
        "checkpoint(block, x1.view(-1), use_reentrant=True)",
        "x0.as_strided([2, 2], [3, 3]).clamp_(-1, 3)",
        dynamic=True,
    ),
    **{
        f"windows of {dtype}": case(f"ramp(n * m).abs().to(torch.{dtype})", [""], "x0.unfold(0, 2, 3).zero_()")
        for dtype in ("uint16", "uint32", "uint64")
    },
    "piece that is written before its base gets a history": case(
        POOL, ["", ".unbind()[1]", ".clone()" + LEAF], "x1.add_(1)", "x0.sub_(x2)"
    ),
    "piece that is written before another part of its base gets a history": case(
        POOL, ["[0]", ".unbind()[1]", "[0].clone()" + LEAF], "x1.add_(1)", "x0.sub_(x2)"
    ),
    "write through .data of an inference tensor": case(
        HISTORY, [""], "with torch.inference_mode(): y = x0 * 2", "y.data.add_(1)", "return y + 1"
    ),
    "negated storage of another dtype": case(
        COMPLEX, [".conj().imag", ".neg(); x1 = torch._neg_view(x1)"], "x0.set_(x1.untyped_storage(), 1, [2], [2])"
    ),
    "window transposed in place after a write through another argument": case(
        HISTORY, [".view(-1)[1:-1]", ""], "x1.fill_(7)", "return x0.as_strided([2, 1], [4, 1], 2).transpose_(0, -1)"
    ),
    "expanded windows copied onto themselves": case(
        "ramp(2, n, 2, m).contiguous(memory_format=torch.channels_last).requires_grad_() * 1",
        ["[:1].expand(2, 4, 2, 3)"],
        "t = x0.unfold(2, 2, 2)",
        "t.copy_(t)",
    ),
    "copy onto itself from fewer dimensions": case(POOL, ["[0]"], "x0[None].copy_(x0)", dynamic=True),
    "saved through .data, then written": case(HISTORY, [""], "y = x0 * x0.data", "return x0.add_(y)"),
    "saved and written through one .data": case(HISTORY, [""], "t = x0.data", "y = x0 * t", "t.add_(1)", "return y"),
    "custom write to a copy of a negated tensor": case(
        POOL, [""], "y = torch.empty(4, 3).copy_(torch._neg_view(x0))", "fold(y, x0)", "return y"
    ),
    "dynamic size of 1 beside a written view": case(
        POOL, ["[:1]", "[:2, 1]"], "x1[:2] += 1", "return x0 * 1", dynamic=True
    ),
    "history for a detached argument": case(HISTORY, [".detach().clone()", ""], "x0.detach_()", "x0.add_(x1)"),
    "reshaped, then detached": case(HISTORY, [""], "y = x0 * 2", "t = y * y", "y.unsqueeze_(0).detach_()", "return y"),
    "hook on a written window outside its argument": case(
        HISTORY, ["[0]"], "t = x0.as_strided([3], [4], 0)", "t.mul_(2)", "hook(t)"
    ),
    "write to a window that was taken under no_grad": case(
        POOL + LEAF, [""], NO_GRAD + "t = x0.as_strided([2], [4], 0)", "t[1:].add_(1)"
    ),
    **{
        f"{name} of a buffer that was filled from a transpose": case(
            "ramp(1, 2, 8, 4).requires_grad_() / 9",
            [""],
            "t = torch.empty(1, 2, 4, 8).copy_(x0.mT)",
            "hook(x0 * 1)",
            f"return {call}",
        )
        for name, call in {
            "attention": "F.scaled_dot_product_attention(t, t, t)",
            "group_norm": "F.group_norm(t, 1)",
            "kron": "torch.kron(t[0, 0], torch.ones(2, 2))",
            "pdist": "F.pdist(t[0, 0])",
        }.items()
    },
    "ctc_loss with plain lengths": case(
        HISTORY, [""], "return F.ctc_loss(x0[:, None].log_softmax(2), torch.ones(1, 1).long(), (4,), (1,))"
    ),
    "zeros beside a negated argument": Sample(
        source_of(
            ["pool0 = torch.tensor([1j, -1j, 2])"],
            ["x0 = torch._neg_view(pool0)", "x1 = pool0.real"],
            ["x1.clamp_(-1, 1)", "return x0.abs()"],
        ),
        (4, 3),
        Features(),
    ),
    "draw like a copy of a transposed tensor": case(
        HISTORY, [".t()"], "return F.dropout(x0.new_empty(3, 4).copy_(x0))"
    ),
    "custom Function that writes a reshaped view": case(
        HISTORY, [""], "t = (x0 * 2)[1:]", "t.unsqueeze_(0)", "return ScaleInPlace.apply(t)"
    ),
    "copy of windows that overlap, written in part": case(
        POOL, [".view(-1).unfold(0, 3, 2)"], "y = torch.empty(5, 3).copy_(x0)", "y[1] += 1", "return y * 1"
    ),
    "dropout of an expanded leaf after a write": case(
        POOL, ["[:1].expand(4, 3)" + LEAF, ""], "x1.neg_()", "return F.dropout(x0)"
    ),
    "unused call that rejects its dtype": case(COMPLEX, [""], "(x0 + 2).relu_()", dynamic=True),
    "history for an argument that was reshaped": case(
        POOL, ["", LEAF], "t = x0[1]", "x0.unsqueeze_(0)", "t[1:] = x1.sum()", "x0 -= 2"
    ),
    "saved argument written through .data": case(POOL + LEAF, [""], "y = x0 * x0", "x0.data.add_(1)", "return y"),
    "saved result written through .data": case(HISTORY, [""], "y = (x0 / 9).exp()", "y.data.round_()", "return y * 2"),
    "saved mask written through .data": case(
        HISTORY, [""], "t = torch.ones(4, 3)", "y = x0 * t", "t.data[1] = 0", "return y"
    ),
    "saved argument written through a sibling's .data": case(
        HISTORY, ["", "[1].detach()"], "y = x0 * x0", "x1.data.add_(1)", "return y"
    ),
    "write through .data inside a checkpoint": case(
        HISTORY,
        [""],
        "def rounded(x): y = (x / 9).exp(); y.data.round_(); return y * x",
        "return checkpoint(rounded, x0, use_reentrant=False)",
    ),
    "draw like a custom operator's result": case(
        "ramp(2, n, 2, m).contiguous(memory_format=torch.channels_last)",
        ["[1:]"],
        "x0.index_add_(0, torch.tensor([0]), x0 * 2)",
        "return F.dropout(scaled(None, x0.expand(2, *x0.shape)))",
    ),
    "view of an argument given another shape": case(POOL, ["", "[0, 0]"], "x1.data = x0", "return x1[2, :]"),
    "empty tensor seen as a wider dtype": case(
        POOL, [".view(-1)[:0]"], "return x0[:1].unsqueeze_(0).view(torch.int64)"
    ),
    "normal integers": case("ramp(n, m, dtype=torch.int32)", [""], "x0.normal_()"),
    "window of another tensor": case(POOL, [""], "torch.ops.aten.slice_inverse(x0[1:], x0, 0, 1).add_(1)"),
    "weight written between two uses under autocast": case(
        POOL + LEAF,
        [""],
        "with torch.autocast('cpu'):",
        "    y = x0.t() @ x0",
        "    " + NO_GRAD + "x0.add_(1)",
        "    return (y + torch.ones(3, 4) @ x0).detach()",
    ),
    "argument written, then made a leaf": case(POOL, [""], "x0.add_(1)", "x0.requires_grad_()", "return x0 * x0"),
    "view older than its base's flag": case(POOL, [""], "t = x0[1]", "x0.requires_grad_()", "return x0 * x0[0] + t"),
    "argument made a leaf beside a write": case(
        POOL, [".detach()", "[1:].detach()"], "x0.requires_grad_()", "x1.add_(1)", "return x0 * x0"
    ),
    "set to a storage of another dtype": case(
        POOL, [""], "y = x0.new_empty(0, dtype=torch.int32)", "y.set_(x0.untyped_storage(), 1, [2], [2]).zero_()"
    ),
    "retained gradient with a hook": case(HISTORY, [""], "y = x0 * 2", "y.retain_grad()", "hook(y)", "return y * y"),
    "inference tensor transposed": case(POOL, [""], "with torch.inference_mode(): y = x0 * 2", "return y.t_()"),
    "parts of complex numbers at an odd offset": case(
        f"{COMPLEX}.requires_grad_() * 1",
        [".view(-1)[1:-1]", ".view(-1)[1]", ".conj().imag"],
        "x1 -= x1 + 1",
        NO_GRAD + "x2.relu_()",
        "return x2",
    ),
    "gradient by an argument": case(HISTORY, [""], "return gradient_of(x0 * x0, x0, create_graph=True)"),
    "view of a leaf that was given other memory": case(POOL + LEAF, [""], "x0.data = x0.data * 2", "return x0.t()"),
    "history that begins in other memory": case(HISTORY, ["", ".detach()"], "x1.data = x1.data * 2", "x1.add_(x0)"),
    "view given other memory": case(HISTORY, ["[1:]"], "x0.data = x0.data * 2", "return x0 * x0"),
    "view of a leaf given other memory": case(POOL + LEAF, ["[1:]"], "x0.data = x0.data * 2", "return x0 * x0"),
    "argument given its own transpose": case(
        HISTORY.replace("m)", "n)"), [""], "x0.data = x0.data.t()", "return x0 * 2"
    ),
    "saved tensor given other memory": case(HISTORY, [""], "y = x0 * x0", "x0.data = x0.data.sign()", "return y"),
    "argument transposed in other memory": case(HISTORY, [""], "x0.data = x0.data * 2", "x0.t_()", "return x0 * 1"),
    "result of a new leaf alone": case(POOL, [""], "return (x0 * 2).requires_grad_() * x0"),
    "set to a tensor at an offset": case(POOL, ["[1:]"], "return x0.new_empty(0).set_(x0, 1, (2,), (2,)).zero_()"),
    "dequantize of floats": case(POOL, [""], "x0.dequantize()[0] = 1"),
    "strides of draws": case(POOL, [".t()"], "return torch.poisson(x0.abs()), torch._standard_gamma(x0.abs() + 1)"),
    "inference tensor saved for backward": case(
        HISTORY, [""], "with torch.inference_mode(): y = x0 * 2", "return y * x0"
    ),
    "dual tensor times a number": case(
        POOL,
        [""],
        "ad = torch.autograd.forward_ad",
        "with ad.dual_level(): return ad.unpack_dual(ad.make_dual(x0 * 1, x0 * 2)[1].mul_(3) + 1).tangent * 1",
    ),
    "expanded leaf, read after a write": case(POOL, ["[:1].expand(4, 3)" + LEAF, ""], "x1.add_(1)", "return x0 * x1"),
    "window of a leaf that overlaps itself": case(
        POOL, [".unfold(1, 2, 1)" + LEAF], "return x0.as_strided([3], [1]) * 2"
    ),
    "stale view of an expanded leaf": case(
        POOL, ["[:1].expand(4, 3)" + LEAF, "[1:]"], "t = x0[1:]", "x1.add_(1)", "return t, t * x1"
    ),
    "hooked expansion copied over its own memory": case(
        f"{POOL}.requires_grad_()", [".view(-1)[:1].expand(12)", ".view(-1).detach()"], "hook(x0)", "x1.copy_(x0)"
    ),
    "saved around an input that is reshaped": case(
        HISTORY, ["[1:, :1]"], "t = x0.as_strided([3], [2], 0)", "x0.squeeze_()", "return t * t"
    ),
    "foreach on a view": case(HISTORY, ["[..., 1:]"], "torch._foreach_mul_([x0], 2)", "return x0 * 1"),
    "overlapping windows": case(HISTORY, [""], "x0.unfold(1, 2, 1).mul_(2)", "return x0 * 1"),
    "overlapping windows as an argument": case(HISTORY, [".unfold(1, 2, 1)"], "x0.mul_(2)", "return x0 * 1"),
    "overlapping windows and their neighbour": case(HISTORY, [""], "x0.unfold(1, 2, 1).add_(x0[0, 0])", "return x0"),
    "window older than a write": case(HISTORY, ["[1:]"], "t = x0.as_strided([3], [2], 1)", "x0.neg_()", "return t"),
    "read around an input": case(HISTORY, ["[1:]"], "return x0.as_strided([2, 3], [3, 1], 0) * 1"),
    "saved around an input": case(
        HISTORY, ["[..., 1]"], "t = x0.as_strided([3], [1], 2)", "x0.clamp_(-1, 3)", "return t * 1"
    ),
    "read outside a view": case(HISTORY, [""], "return (x0 * 2)[1].as_strided([4], [2], 0) * 1"),
    "window copied onto itself": case(HISTORY, ["[:, 1:]"], "t = x0.as_strided([3], [1])", "t.copy_(t)", "return x0"),
    "window added to itself": case(HISTORY, [""], "t = x0[:, 1:].as_strided([3], [1])", "t.add_(t)", "return x0"),
    "window written with and without a history": case(
        HISTORY, ["[:, 1]"], "t = x0.as_strided([3], [1], 2)", "t.neg_()", "t.detach().zero_()", "return t * 1"
    ),
    "window of a hooked view": case(HISTORY, ["[:, ::2]"], "t = x0[-1]", "hook(t)", "return t.as_strided([2], [2], 0)"),
    "window outside, after writes": case(
        HISTORY, ["[1:]"], "x0.mul_(2)", "t = x0.as_strided([1], [3], 0)", "u = t * 3", "t.fill_(7)", "return u"
    ),
    "hook on a returned view": case(HISTORY, [""], "t = x0[1]", "hook(t)", "return t"),
    "hook, then a write to the argument": case(HISTORY, [""], "hook(x0)", "x0[1].mul_(3)", "return x0 * 2"),
    "write to the argument, then a hook": case(HISTORY, [""], "x0[1].mul_(3)", "hook(x0)", "return x0 * 2"),
    "hook after a write under no_grad": case(
        HISTORY, [""], "y = x0 * 3", "s = y.sum()", NO_GRAD + "y.clamp_(-1, 1)", "hook(y)", "return y + s"
    ),
    "hooked view written from itself": case(HISTORY, [""], "t = (x0 * 3)[1]", "hook(t)", "return t.add_(t)"),
    "write through a hooked view": case(
        HISTORY, [""], "y = x0 * 3", "t = y.t()", "hook(t)", "s = t.sum()", "t.clamp_(-5, 5)", "return y + s"
    ),
    "stale view of a hooked view": case(
        HISTORY, [""], "y = x0 * 3", "t = y[1:]", "u = t[0]", "y.add_(1)", "hook(t)", "return t * 2, u * 3"
    ),
    "hook on a transposed base": case(HISTORY, [""], "y = x0 * 3", "y.t_()", "hook(y)", "y[0].mul_(2)", "return y * 2"),
    "hooked view in a branch": case(
        HISTORY, [""], "t = (x0 * 3)[1]", "hook(t)", "return torch.cond(t.sum() > 0, lambda: t * 2, lambda: t * 3)"
    ),
    "view of a base that is then transposed": case(
        HISTORY, [""], "y = x0 * 2", "t = y[3]", "y.t_()", "t.mul_(3)", "hook(t)", "return t * 2, y * 1"
    ),
    "imaginary part as an operand": case(f"{COMPLEX}.requires_grad_() * 1", ["[1:]"], "x0 -= x0.imag"),
    "detached operand in the target": case(HISTORY, [""], "x0[:, 1:].add_(x0[:, :-1].detach())", "return x0 * 1"),
    "zeros under a negated view": case(
        "torch.zeros(n, 16, dtype=torch.complex64)", [""], "torch._neg_view(x0)[0, 0].fill_(1 + 1j)"
    ),
    "bytes beside a gradient": case(HISTORY, [".view(torch.uint8)[:, 2:]", "[:, ::2]"], "x0.zero_()", "return x1 * 2"),
    "integers over a gradient": case(HISTORY, [".view(torch.int32)", "[1:]"], "x0[0].zero_()", "return x1 * 2"),
    "gradient in a buffer of bytes": case(
        HISTORY,
        [""],
        "buffer = torch.zeros(26, dtype=torch.uint8)",
        "floats = buffer[4:24].view(torch.float32)",
        "floats[:3] = x0[0]",
        "floats[2:] += x0[1]",
        "return floats * 2, buffer",
    ),
    "result of a custom operator": case(HISTORY, [""], "return spread([x0 * 1], None)"),
    "hook on a reshaped copy": case(HISTORY, [".t()"], "t = x0.reshape(-1)", "hook(t)", "return t, t.view(-1)"),
    "hooked view that is then unsqueezed": case(
        HISTORY, [""], "y = x0 * 2", "t = y[1]", "hook(t)", "t.unsqueeze_(0)", "return t * 2, y"
    ),
    "window outside that is then unsqueezed": case(
        HISTORY, ["[:, 1]"], "t = x0.as_strided([3], [1], 2)", "t.unsqueeze_(0)", "return t"
    ),
    "window of a hooked expansion": case(
        HISTORY, [""], "t = (x0 * 2).expand(2, 4, 3)", "hook(t)", "return t.as_strided([2], [4], 0) * 1, t[1] * 1"
    ),
    "sum filled into overlapping windows": case(HISTORY, [""], "x0.unfold(1, 2, 1).fill_(x0.sum())"),
    "piece taken after a change of metadata": case(HISTORY, ["", "[1:]"], "x0.t_()", "return x1.split(2)[0]"),
    "checkpoint after a change of metadata": case(
        HISTORY, [""], "x0.t_()", "return checkpoint(block, x0[1], use_reentrant=False)"
    ),
    "custom Function in inference mode": case(
        HISTORY, [""], "with torch.inference_mode(): Scale.apply(x0)", "hook(x0 * 1)", "return Scale.apply(x0)"
    ),
    "idle dropout of a conjugate": case(COMPLEX, [""], "return F.dropout(x0.conj(), 0.5, False)"),
    "draw like a window": case(POOL, [".t()"], "return torch.rand_like(x0.unfold(0, 2, 1))"),
    "draw into a window": case(POOL, [""], "return (x0 * 1).unfold(0, 2, 2).clone().uniform_()"),
    "unused index out of range": case(POOL, ["[:0]"], "x0[torch.tensor([0])]"),
    "number first, then tensor first": case(POOL, [""], "return x0 - 1, torch.sub(1, x0)"),
    "checkpoint of a written subclass": case(
        f"TwoTensor({POOL}, {POOL}).requires_grad_()",
        [""],
        NO_GRAD + "x0.add_(1)",
        "return checkpoint(block, x0, use_reentrant=False)",
    ),
    "stride that no size shows": case(HISTORY, ["[:, 1:]"], "return x0.as_strided([3], [2], 0)", dynamic=True),
    "view that does not exist": case(POOL, [".t()"], "return x0.view(-1)", dynamic=True),
    "storage enlarged through .data": case(POOL, ["[1:]"], "x0.data.resize_(40).fill_(1)"),
    "empty view": case(HISTORY, [""], "x0.neg_()", "return x0[:0] * 1"),
    "filling an expanded tensor": case(POOL, [""], "x0[:1].expand_as(x0)[:, 0] = x0.sum()"),
    "squeezing nothing": case(POOL, [""], "x0.squeeze_()"),
    "negated integers as an operand": case(
        "ramp(2, 2)",
        ["[:-1]", "[..., 1]"],
        "for i in range(2): x1[i].mul_(i)",
        "x1.add_(-1)",
        "t = torch._neg_view(x0.view(torch.int32).flip(0))",
        "x0.copy_(t.clone())",
        "x0.mul_(t + 1)",
        "return t",
    ),
    "hook beside an integer write": case(
        HISTORY, [""], "t = x0.view(torch.int32)", "hook(x0)", "t[2:, -1] = x0.sum()", "return x0 * 1"
    ),
    "size that turns out constant": case(
        POOL, [""], "x0[0::4, 1] += 1", "x0[None][:, x0.shape[0] // 2 :].neg_()", dynamic=True
    ),
    "strides of shared inputs": case(
        POOL, ["[1:]", "[..., ::2]"], "x1[-1, x1.shape[1] - 1] += 1", "return x0 * 1", dynamic=True
    ),
    "piece of a slice that can be empty": case(
        POOL, ["[2:]"], "return x0.flip(0).reshape(2, -1)[0, 1::2].clone().unbind(0)[-1]", dynamic=True
    ),
    "subclass tangent": case(f"TwoTensor({POOL}, {POOL}).requires_grad_()", ["[:1]"], "return x0 * 2", dynamic=True),
    "one subclass twice, squeezed": case(f"TwoTensor({POOL}, {POOL})", ["", ""], "x0 -= x1.squeeze()", dynamic=True),
    "draw beside a write under no_grad": case(
        HISTORY, [""], "t = x0 * 1", NO_GRAD + "t.mul_(2)", "t[0] = torch.rand_like(x0)[0]", "return t, x0 * 1"
    ),
    "window beyond a new tensor": case(POOL, [""], "x0[0].clone()[1:].as_strided([2], [4])", dynamic=True),
    "one tensor twice, transposed and back": case(POOL, ["", ""], "x0.t_()", "x0.add_(x1 + 1)", "x0.t_()"),
    "storage enlarged by half an element": case(COMPLEX, [".conj()"], "x0.conj().imag.resize_(40).fill_(1)"),
    "hook beside a reshaped .data": case(HISTORY, [""], "t = x0[1]", "hook(t)", "x0.data.t_()", "return t * 1"),
    "hook straight after a change of metadata": case(
        HISTORY, [""], "y = x0 * 2", "t = y[0]", "y.unsqueeze_(0)", "y.register_hook(lambda g: g * 3)", "return y, t"
    ),
    "retained gradient of a transposed tensor": case(
        HISTORY, [""], "y = x0 * 2", "y.retain_grad()", "return y.t_() * 1"
    ),
    "transposed, then detached in place": case(HISTORY, [""], "return (x0 * 2).t_().detach_() * x0.t()"),
    "unsqueezed under no_grad": case(HISTORY, [""], "y = x0 * 2", NO_GRAD + "y.unsqueeze_(0)", "return y * 1"),
    "shrunk and enlarged again": case(
        HISTORY, [""], "y = x0 * 2", "y.as_strided_((1,), (1,))", "y.as_strided_((2,), (1,))", "return y.mul_(2)"
    ),
    "custom operator with nothing to write": case(POOL, [""], "return scaled(None, x0), scaled(x0[0], x0[1:])"),
    "window made stale through a detached argument": case(
        HISTORY, ["[:0]", ".detach()"], "t = x0.as_strided([1], [1], 0)", "x1[1].add_(1)", "return t"
    ),
    "piece taken before a write through .data": case(
        HISTORY, [""], "x0.add_(1)", "t = x0.split(2)[0]", "x0.data.mul_(2)", "return t"
    ),
    "custom operator with nothing to write, replayed": case(HISTORY, [""], "x0.add_(1)", "scaled(None, x0)"),
    "checkpoint of a window outside": case(
        HISTORY, ["[:, 1:]"], "t = checkpoint(block, x0.as_strided([3], [1]), use_reentrant=False)", "x0.add_(t.sum())"
    ),
    "unused write that has no kernel": case(COMPLEX, [""], "(x0 * 1).expand(2, 4, 3).clamp_(0, 1)"),
    "gaps in channels-last memory": case(
        "ramp(2, m, 2, m).contiguous(memory_format=torch.channels_last)",
        ["[..., ::2]"],
        "x0.neg_()",
        "return x0 * 1",
        dynamic=True,
    ),
    "hook on a view that is then written": case(HISTORY, ["[1:]"], "hook(x0)", "t = x0 * 3", "return t, x0.mul_(2)"),
    "hook on a view whose relative is written": case(
        HISTORY, ["[2:]", "[:2]"], "hook(x0)", "t = x0 * 3", "x1.mul_(2)", "return t, x0 * 5"
    ),
    "piece of a window outside": case(
        HISTORY, ["[:, 1]"], "t = x0.as_strided([2], [1])", "t.add_(1)", "u = t.chunk(2)[1]", NO_GRAD + "u.mul_(2)"
    ),
    "hook on an expanded argument that is written": case(
        HISTORY, ["[:1].expand(4, 3)"], "hook(x0)", "t = x0 * 2", NO_GRAD + "x0.fill_(7)", "return t"
    ),
    "fused step with a gradient that was copied from a transpose": case(
        "ramp(3, 3)", [""], "t = torch.empty(3, 3).copy_((x0 * 2).t())", "fused_sgd(x0, t, torch.ones(3, 3))"
    ),
    "empty result of channels-last memory": case(
        "ramp(2, 4, 2, 2).contiguous(memory_format=torch.channels_last)", ["[:0]"], "torch.view_as_complex(x0 * 2)"
    ),
    "unused write that a small size skips": case(
        POOL,
        [""],
        "t = x0.clone()[: x0.shape[0] // 2]",
        "if t.numel(): t.index_fill_(0, torch.tensor([0]), 5)",
        dynamic=True,
    ),
    "dropout of windows on an expansion": case(
        POOL, ["[:, ::2]"], "return F.dropout(x0.expand(2, 4, 2).unfold(0, 2, 1))"
    ),
    "copy onto itself through a flat view": case(POOL, ["[:1]"], "x0.copy_(x0.view(-1))"),
    "inference tensor given other data": case(
        HISTORY, [""], "with torch.inference_mode(): y = x0 * 2", "y.data = y.data * 2", "y.requires_grad_()"
    ),
    "empty parts of complex numbers": case(
        f"{COMPLEX}.requires_grad_() * 1", ["[:0]"], "t = torch.view_as_real(x0)", "return t * 1, t.permute(2, 1, 0)"
    ),
    "example of size 1 that the trace takes for 2": case(
        "ramp(2, 2)", ["[1:]"], "t = torch.view_as_complex(x0 * 1)", "torch.view_as_real(t).fill_(7)", dynamic=True
    ),
    "returned view older than its base's flag": case(POOL, [""], "t = x0[1]", "x0.requires_grad_()", "return t, t * 2"),
    "returned piece older than a write": case(HISTORY, [""], "t = x0.chunk(2)[0]", "x0.mul_(2)", "return t"),
    "piece used after a write": case(HISTORY, [""], "t = x0.unbind()[0]", "x0.mul_(2)", "return t * 2"),
    "window on a piece that is written": case(
        HISTORY, ["[1:]"], "t = x0.chunk(2)[1]", "u = t.as_strided([2], [3], 2)", NO_GRAD + "t.relu_()", "return u"
    ),
    "piece after a custom write": case(HISTORY, [""], "t = x0.chunk(2)[0]", "fold(x0, x0[0, 0] * 1)", "return t * 1"),
    "gradient retained for a spoilt view": case(
        POOL + LEAF, ["[1:]"], NO_GRAD + "t = x0[1]", NO_GRAD + "x0.zero_()", "t.retain_grad()"
    ),
    "view under no_grad of a view that became a leaf": case(
        POOL, [""], "t = x0[1].requires_grad_()", NO_GRAD + "u = t[1:]", "return t * 2, u * 1, u"
    ),
    "piece of a new leaf, whose memory is written": case(
        HISTORY, [""], "t = x0.detach().requires_grad_().split(2)[1]", NO_GRAD + "x0.zero_()", "return t"
    ),
    "size of 1 that lowering would take for 2": case(
        "ramp(2, 3)", ["[1:]"], "x0[: x0.shape[0] // 2, 1] = x0.sum()", dynamic=True
    ),
    "copied, then written through .data": case(
        HISTORY, [".detach()", ".clone()"], "t = x0 * 2", "x0.copy_(t)", "t.data.neg_()", "return x1 * 2"
    ),
    "copied, then given other data": case(
        HISTORY, [".detach()", ".clone()"], "t = x0 * 2", "x0.copy_(t)", "t.data = t * 3", "return x1 * 2"
    ),
    "view of a temporary under no_grad": case(HISTORY, [""], "y = x0 * 2", NO_GRAD + "t = y[1]", "return t"),
    "view under no_grad, then used": case(HISTORY, [""], NO_GRAD + "t = x0[1]", "return t, t * 2"),
    "detached inference tensor written": case(
        POOL, [""], "with torch.inference_mode(): y = x0 * 2", "return y.detach().add_(1)"
    ),
    "equal strides": case(POOL, [".view(-1)"], "return x0.unfold(0, 2, 1).t() * 1", dynamic=True),
}


@pytest.mark.parametrize("subject", ["capture", "strideless", "functionalize"])
@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases_match_eager(name, subject):
    assert run(HARD_CASES[name], subject) == SAME


@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases_export_with_the_right_gradient_or_none(name):
    assert run(HARD_CASES[name], "export").kind in ("same", "declined")


TRANSFORMED_CASES = {
    "copy onto its own negation": case(POOL, ["[0, 1]"], "torch._neg_view(x0).copy_(x0)"),
    "draw into an empty tensor": case(POOL, ["[:0]"], "x0[:1].add_(1).normal_()"),
    "write to a row": case(POOL, [""], "y = x0 * 1", "y[-1].mul_(2)", "return y"),
    "writes through two views of one base": case(POOL, ["", "[:, 1:]"], "x1.cumsum_(0)", "x0.neg_()"),
    "write to windows that overlap": case(POOL, [".view(-1).unfold(0, 3, 2)"], "x0[1] = 3"),
    "number copied under no_grad": case(POOL, [""], NO_GRAD + "x0.copy_(2)", "return x0 * x0"),
    "coins for a transposed tensor": case(POOL, [".t()"], "x0.bernoulli_()"),
    "dropout of a transposed tensor": case(POOL, [".t()"], "return F.dropout(x0), F.dropout(x0, inplace=True)"),
    "write in inference mode": case(POOL, [""], "with torch.inference_mode(): x0.neg_()"),
    "argument transposed in place": case(POOL, [""], "x0.t_().unsqueeze_(0)"),
    "draw like a transposed tensor": case(POOL, [".t()"], "return torch.rand_like(x0)"),
    "draw into a view": case(POOL, [""], "x0.uniform_()", "return torch.rand_like(x0[:, ::2])"),
    "write through a detached argument": case(POOL, ["[1:]", ".detach()"], "x1.mul_(2)", "return x0 * x1[0]"),
    "write under no_grad to shared arguments": case(POOL, ["[1:]", ""], NO_GRAD + "x0[0] += x1[0]", "return x1 * 2"),
    "window of a tensor filled by columns": case(
        POOL, [""], "y = x0 * 2", "for i in range(3): y.t()[i] = y[:, i - 1] + 1", "return y, y.as_strided([2], [4], 0)"
    ),
    "tangent for a detached element": case(POOL, ["[1, 1]"], "t = x0.detach()", "t[...] = x0[...]", "return t[...]"),
    "write that leaves a constant gradient": case(POOL, [""], "x0.view(-1).zero_()"),
    "write through a mask": case(POOL, [""], "x0[x0 > 0] = 0"),
    "complex number after an odd offset": case(
        COMPLEX, [".conj().imag", "[0, 1]"], "fold(x1[...], x1)", "return x1.conj() * 1"
    ),
    "infinity times a constant": case(POOL, [""], "return (x0.detach() / 0) * x0.new_ones(()), x0 * x0.new_ones(())"),
    "custom Function": case(POOL, [""], "return Scale.apply(x0.add_(1))"),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", TRANSFORMED_CASES)
def test_hard_cases_match_eager_under_a_transform(name, transform):
    assert run(TRANSFORMED_CASES[name], transform).kind in ("same", "skipped")


BRANCH = "if x0.sum() > -99: pass"
LIVE_CASES = {
    "dtype view at a bad offset, after a branch": case(
        "ramp(n * m)", ["[1:-1]"], "if x0.sum() > -99: pass", "x0.detach().view(torch.int64)"
    ),
    "storage taken after a branch": case(
        POOL, [""], "y = x0 * 2", BRANCH, "t = y[1].set_(y.untyped_storage(), 1, [2], [2])[:]", "y.add_(1)", "return t"
    ),
    "dimension of size 1, written after a branch": case(
        "ramp(2, n, 2, m).contiguous(memory_format=torch.channels_last)",
        ["[-1, 1:, 1:, 1]"],
        "t = x0.clone()",
        BRANCH,
        "t[:] += 1",
        "return t",
    ),
    "argument in other memory, reshaped and written after a branch": case(
        HISTORY, [""], "x0.data = x0.data * 2", "x0.squeeze_()", "t = x0.flatten()", BRANCH, "t.add_(t)"
    ),
    "view of a detached tensor with a history, written after a branch": case(
        HISTORY, [""], "t = (x0 * 1).detach()", "t.add_(x0 * 2)", "v = t[0]", BRANCH, "v.mul_(3)", "return t * 1"
    ),
    "write through .data after a branch": case(POOL, [""], "t = x0.data", BRANCH, "t.add_(1)"),
    "argument set to a temporary": case(POOL, [""], "t = x0 * 2", "x0.set_(t)", BRANCH, "t.add_(1)", "return x0 * 1"),
    "argument transposed before a branch": case(HISTORY, [""], "x0.t_()", BRANCH, "x0[2, 3] += 1"),
    "hooked view written after a branch": case(
        HISTORY, [""], "y = x0 * 2", "t = y[1]", "hook(t)", "s = t * 3", BRANCH, "t.mul_(2)", "return y, s"
    ),
    "window counted from the start after a branch": case(
        POOL, [""], "y = torch.empty(3).copy_((x0 * 2)[2])", BRANCH, "return y.as_strided([2], [1], 0)"
    ),
    "detached tensor with a history, written after a branch": case(
        HISTORY, [""], "t = (x0 * 1).detach()", "t.add_(x0 * 2)", BRANCH, "return t.mul_(3)"
    ),
    "hook removed after a branch": case(
        HISTORY, [""], "y = x0 * 2", "handle = y.register_hook(lambda g: g * 3)", BRANCH, "handle.remove()", "return y"
    ),
    "hook on a view that only a branch has used": case(
        HISTORY, [""], "t = (x0 * 2)[1]", "if t.sum() > -99: hook(t)", "return t * 2"
    ),
    "array written between two reads": case(
        POOL, [""], "y = x0 * 1", "array = y.numpy()", "t = y + 1", "array[0] = 9", "return t, y + 1"
    ),
    "view older than a write to a relative": case(
        HISTORY, ["[1:]", "[:2]"], "t = x1[0]", "x0.add_(1)", BRANCH, "hook(x1)", "return t * 1"
    ),
    "window outside, written after a branch": case(
        HISTORY, ["[:, 1]"], "t = x0.as_strided([2], [1], 0)", BRANCH, "return t.mul_(2)"
    ),
    "seed after a draw": case(POOL, [""], "t = torch.rand(2)", "torch.manual_seed(3)", "return t, torch.rand(2)"),
}


@pytest.mark.parametrize("subject", ["functionalize", "functionalize twice", "functionalize without views"])
@pytest.mark.parametrize("name", LIVE_CASES)
def test_hard_cases_match_eager_when_python_reads_a_value(name, subject):
    assert run(LIVE_CASES[name], subject) == SAME
