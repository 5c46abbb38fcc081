"""Small programs for the kinds of fault in mutation and aliasing that public bug reports describe.

A case whose name ends in `_raises` fails in eager PyTorch, so it must fail in the subject too.
"""

import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

aten = torch.ops.aten


def ramp(*shape, dtype=torch.float32):
    return torch.arange(1, 1 + torch.Size(shape).numel()).view(shape).to(dtype, copy=True)


def nonleaf(leaf, view=lambda t: t):
    tensor = view(leaf.requires_grad_() * 1)
    tensor.leaves = [leaf]
    return tensor


@torch.library.custom_op("reports::exchange", mutates_args=("left", "right"))
def exchange(left: torch.Tensor, right: torch.Tensor) -> None:
    kept = left.clone()
    left.copy_(right)
    right.copy_(kept * 10)


@torch.library.custom_op("reports::add_channel_stride", mutates_args=("image",))
def add_channel_stride(image: torch.Tensor) -> None:
    image.add_(image.stride(1))


# Writes through unfold, as_strided, diagonal and expand


def case_unfold_with_gaps_keeps_the_gaps():
    def fn(signal):
        signal.unfold(0, 2, 4).neg_()
        return signal.cumsum(0)

    return fn, [(ramp(11),)]


def case_overlapping_windows_clamped():
    """Clamping twice is clamping once, so the overlap leaves no doubt about the result."""

    def fn(signal):
        scaled = signal * 3
        scaled.unfold(0, 4, 1).clamp_(7, 16)
        return scaled

    return fn, [(ramp(7),)]


def case_as_strided_writes_outside_the_input():
    def fn(head):
        head.as_strided((2, 2), (4, 1), 2).mul_(-1)
        return head + 1

    return fn, [(ramp(9)[:3],)]


def case_as_strided_ignores_earlier_views():
    def fn(grid):
        work = grid + 0.5
        work.diagonal(1).as_strided((2,), (3,), 3).zero_()
        return work

    return fn, [(ramp(3, 3),)]


def case_fill_through_expand():
    def fn(column):
        column.expand(3, 4).fill_(7)
        return column * 2

    return fn, [(ramp(3, 1),)]


def case_one_element_written_through_expand():
    def fn(row):
        tiled = (row - 1).expand(2, 4)
        tiled[1, 2] = 50
        return tiled.sum(0)

    return fn, [(ramp(4),)]


# Inputs that share memory


def case_inputs_overlap_only_on_second_call():
    def fn(target, other):
        target.sub_(20)
        return other * target

    pool = ramp(7)
    return fn, [(ramp(5), ramp(5)), (pool[2:], pool[:5]), (ramp(5), ramp(5))]


def case_output_is_view_of_offset_alias():
    def fn(table, right):
        table.neg_()
        return right[:, 1]

    table = ramp(3, 5)
    return fn, [(table, table[:, 2:])]


def case_strided_nonleaf_input_mutated():
    def fn(part, gain):
        part.mul_(gain)
        return part.sum()

    return fn, [(nonleaf(ramp(3, 4), lambda t: t[1:, 1::2]), ramp(2).requires_grad_())]


# Views that change dtype or sign


def case_write_through_view_of_same_dtype():
    def fn(counts):
        counts.view(torch.int16)[1:].bitwise_xor_(5)
        return counts + 1

    return fn, [(ramp(4, dtype=torch.int16),)]


def case_inputs_of_two_dtypes_share_a_pool():
    def fn(scores, tags):
        scores.mul_(4)
        tags[-1] += 3
        return tags.clone(), scores.sum()

    pool = ramp(6)
    return fn, [(pool[:4], pool.view(torch.int32)[2:])]


def case_imaginary_part_of_conjugate_input_written():
    def fn(wave):
        wave.imag.add_(10)
        return wave * 2

    return fn, [(torch.complex(ramp(3), ramp(3) * 2).conj(),)]


# Mutation of metadata


def case_restrided_in_place_then_written():
    def fn(x):
        work = x * 2
        before = work[:]
        work.as_strided_((2, 2), (1, 3), 1)
        work[0].zero_()
        return before, work, work.stride()

    return fn, [(ramp(6),)]


def case_input_unsqueezed_through_contiguous():
    def fn(x):
        x.contiguous().unsqueeze_(0).transpose_(0, 2)
        return x + 1

    return fn, [(ramp(2, 3),)]


def case_view_grows_past_its_base():
    def fn(x):
        small = x * 3
        grown = small.view(-1).resize_(7)
        grown[4:] = -1
        grown[0] = 100
        return small + 1, grown * 1

    return fn, [(ramp(2, 2),)]


def case_input_set_to_other_memory_and_back():
    def fn(weights):
        home = weights.detach()
        weights.set_(weights.repeat(3, 1))
        weights.add_(1)
        total = weights.sum(0)
        weights.set_(home)
        return total

    return fn, [(ramp(1, 4),)]


def case_data_assignment_leaves_old_views_behind():
    def fn(x):
        old = x[1]
        x.data = x * 10
        x.add_(1)
        old.sub_(1)
        return old * 1, x * 1

    return fn, [(ramp(2, 3),)]


# out= and dtypes


def case_out_is_a_permuted_input():
    def fn(x, into):
        return torch.cumsum(x, 1, out=into.permute(2, 0, 1))

    return fn, [(ramp(2, 3, 2), ramp(3, 2, 2))]


def case_out_shrinks_to_no_dimensions():
    def fn(x):
        into = torch.zeros(2, 3)
        torch.maximum(x[0], x[2], out=into)
        return into + 1

    return fn, [(ramp(3),)]


def case_out_is_wider_than_the_result():
    def fn(a, b):
        into = torch.zeros(3, dtype=torch.float64)
        torch.mul(a, b, out=into)
        return into / 4

    return fn, [(ramp(3, dtype=torch.int32), ramp(3, dtype=torch.int16))]


def case_in_place_broadcast_would_grow_raises():
    def fn(row, block):
        work = row + 1
        work.mul_(block)
        return work

    return fn, [(ramp(1, 3), ramp(2, 3))]


def case_true_division_of_integers_in_place_raises():
    def fn(counts):
        counts.div_(4)
        return counts + 1

    return fn, [(ramp(5, dtype=torch.int32),)]


def case_in_place_keeps_the_narrow_dtype():
    def fn(narrow, wide):
        narrow.copy_(wide / 3)
        narrow[0].add_(wide[1])
        return narrow.t(), narrow * wide

    return fn, [(ramp(2, 2, dtype=torch.bfloat16), ramp(2, 2, dtype=torch.float64))]


# Indexed writes and strides


def case_strides_survive_an_in_place_op():
    def fn(column):
        column.mul_(-2)
        return column.as_strided((2, 2), (1, 3)).clone()

    return fn, [(ramp(4, 3)[:, 0],)]


def case_index_add_keeps_transposed_strides():
    def fn(x, rows, extra):
        work = (x + 1).t()
        work.index_add_(0, rows, extra)
        return work, work.t().view(-1)

    return fn, [(ramp(2, 4), torch.tensor([3, 0]), ramp(2, 2))]


def case_masked_writes_to_a_column():
    def fn(x, mask):
        column = (x * 2)[:, 2]
        column.masked_fill_(mask, -1)
        column.masked_scatter_(~mask, x[0])
        return column

    return fn, [(ramp(4, 3), torch.tensor([True, False, False, True]))]


def case_empty_slice_written():
    def fn(x, nothing):
        x[3:] = 9
        x[:, 1:1].mul_(nothing)
        nothing.add_(1)
        return x, nothing.sum()

    return fn, [(ramp(3, 2), torch.zeros(3, 0))]


# Ops with many views for outputs


def case_split_pieces_see_later_writes():
    def fn(a, b):
        flat = torch.zeros(7)
        first, second, third = flat.split([1, 4, 2])
        torch.cat((a, b), out=flat)
        second.mul_(first + 1)
        return first, second, third

    return fn, [(ramp(3), ramp(4))]


def case_chunk_that_needs_gradient_written_raises():
    def fn(x):
        top, bottom = (x * 2).chunk(2)
        top.mul_(3)
        return top + bottom

    return fn, [(ramp(4, 2).requires_grad_(),)]


# Ops that may return their input


def case_write_through_idle_dropout():
    def fn(hidden, bias):
        F.dropout(hidden, 0.2, training=False).sub_(bias).relu_()
        return hidden.sum(1)

    return fn, [(ramp(2, 3), ramp(3) + 1)]


def case_to_aliases_only_when_dtype_matches():
    def fn(x):
        x.to(torch.float32).clamp_(max=2)
        return x * 3

    return fn, [(ramp(4),), (ramp(4, dtype=torch.float64),)]


# Running statistics and random numbers


def case_batch_norm_statistics_are_rows_of_one_input():
    def fn(x, stats):
        y = F.batch_norm(x, stats[0], stats[1], training=True, momentum=0.25)
        return y, stats.sum(0)

    stats = ramp(2, 3)
    return fn, [(ramp(4, 3), stats), (ramp(4, 3) * 2, stats)]


def case_rrelu_writes_its_noise():
    def fn(x, slopes):
        y = aten.rrelu_with_noise(x, slopes, 0.1, 0.4, True)
        return y, slopes * 2

    return fn, [((ramp(6) - 4.5).requires_grad_(), torch.zeros(6))]


def case_normal_fills_a_transposed_view():
    def fn(x):
        x.t()[1:].normal_(2, 3)
        return x + torch.rand(5)

    return fn, [(ramp(6, 5),)]


# Lists of tensors


def case_foreach_operand_is_made_from_the_target():
    def fn(a, b):
        torch._foreach_sub_([a, b], [a.roll(1), b.t().clone()])
        return a.sum() + b

    return fn, [(ramp(4), ramp(3, 3))]


def case_fused_adamw_step():
    def fn(weight, grad, moments, step):
        step.add_(1)
        torch._fused_adamw_(
            [weight],
            [grad],
            [moments[0]],
            [moments[1]],
            [],
            [step],
            lr=0.5,
            beta1=0.8,
            beta2=0.9,
            weight_decay=0.1,
            eps=1e-6,
            amsgrad=False,
            maximize=False,
        )
        return weight * 1

    args = (ramp(4), ramp(4) - 2.5, torch.zeros(2, 4), torch.tensor(0.0))
    return fn, [args, args]


# Custom ops


def case_custom_op_writes_two_views_of_one_input():
    def fn(x):
        exchange(x[:, 0], x[:, 2])
        return x.sum(1)

    return fn, [(ramp(2, 3),)]


def case_custom_op_sees_channels_last_strides():
    def fn(x):
        image = x.contiguous(memory_format=torch.channels_last)
        image.index_fill_(2, torch.tensor([0]), 0)
        add_channel_stride(image)
        return image

    return fn, [(ramp(1, 3, 2, 2),)]


# Autograd


def case_leaf_written_under_no_grad():
    def fn(weight, x):
        with torch.no_grad():
            weight[1:].mul_(0.5)
        return weight * weight * x

    return fn, [(ramp(3).requires_grad_(), ramp(3))]


def case_view_written_under_inference_mode():
    def fn(cache, x):
        with torch.inference_mode():
            cache.view(-1)[1:4].copy_(x * 5)
        return cache + 1

    return fn, [(ramp(2, 3), ramp(3))]


def case_function_marks_a_view_dirty():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            ctx.mark_dirty(t)
            return t.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * 7

    def fn(x):
        work = x + 1
        Double.apply(work[0])
        return work

    return fn, [(ramp(2, 3).requires_grad_(),)]


def case_output_and_its_detached_alias():
    def fn(x):
        y = x * x
        frozen = y.detach()
        frozen[0] = 0
        return y, frozen, y[1:]

    return fn, [(ramp(3).requires_grad_(),)]


# Modules, constants and subclasses


def case_buffers_updated_and_reassigned():
    class Meter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(0))
            self.register_buffer("level", ramp(3))

        def forward(self, x):
            self.calls += 1
            earlier = self.level
            self.level = earlier * 0.5 + x
            return (self.level - earlier) * self.calls

    return Meter(), [(ramp(3),), (ramp(3) * 4,)]


def case_one_buffer_under_two_names():
    class Twins(torch.nn.Module):
        def __init__(self):
            super().__init__()
            shared = ramp(3)
            self.register_buffer("written", shared)
            self.register_buffer("read", shared)

        def forward(self, x):
            self.written.add_(x)
            return self.read * 2

    return Twins(), [(ramp(3),), (ramp(3),)]


def case_tied_embedding_is_renormalized():
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(4, 2, max_norm=2.0, _weight=ramp(4, 2))
            self.head = torch.nn.Linear(2, 4, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, tokens):
            return self.head(self.embed(tokens))

    return Tied(), [(torch.tensor([2, 0]),), (torch.tensor([3, 2]),)]


def case_copy_of_constant_written_through_view():
    def fn(x):
        pattern = torch.tensor([[1, 0], [0, 1]])
        copied = aten.lift_fresh_copy.default(pattern)
        copied.t()[0].add_(x)
        pattern.mul_(3)
        return copied - pattern

    return fn, [(ramp(2, dtype=torch.int64),), (ramp(2, dtype=torch.int64),)]


def case_two_subclass_inputs_wrap_the_same_memory():
    def fn(first, second):
        first.sub_(5)
        return second * 2

    shared = ramp(4)
    return fn, [(TwoTensor(shared, ramp(4) * 2), TwoTensor(ramp(4) * 3, shared))]


def case_subclass_column_reports_its_stride():
    def fn(pair):
        column = (pair + 1)[:, 1]
        column.mul_(column.stride(0))
        return column, column.stride(), column.storage_offset()

    return fn, [(TwoTensor(ramp(2, 5), ramp(2, 5) * 3),)]
