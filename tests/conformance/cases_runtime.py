"""Programs that are called several times, with other sharing, strides or gradients, and programs that write much."""

import torch

LARGE = 160
"""A square of this side is large enough for the runtime to choose otherwise."""


def ramp(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape).clone()


def nonleaf(leaf, view=lambda t: t):
    tensor = view(leaf.requires_grad_() * 1)
    tensor.leaves = [leaf]
    return tensor


def case_gradients_come_and_go():
    def fn(x):
        x[0].mul_(2)
        return x.t()[1] * 3, x[1]

    view = nonleaf(ramp(4, 3), lambda t: t[1:].t())
    return fn, [(ramp(3, 3),), (nonleaf(ramp(3, 3)),), (view,), (ramp(3, 3),)]


def case_strides_decide_whether_reshape_aliases():
    def fn(x):
        (y := x + 1).reshape(-1).mul_(2)
        return y

    return fn, [(ramp(3, 3),), (ramp(3, 3).t(),), (ramp(3, 6)[:, ::2],), (ramp(3, 3),)]


def case_gradients_switched_on_inside_no_grad():
    def fn(x):
        with torch.no_grad():
            x[0].mul_(2)
            with torch.enable_grad():
                return x * 3

    return fn, [(nonleaf(ramp(2, 3)),), (ramp(2, 3),)]


def case_no_gradient_past_an_input_that_is_only_read():
    return lambda x: x.as_strided((6,), (1,)) * 2, [(nonleaf(ramp(3, 4), lambda t: t[1]),)]


def case_inference_mode_beside_a_gradient():
    def fn(x):
        with torch.inference_mode():
            doubled = x * 2
            x[0].add_(1)
        return doubled.clone() + x

    return fn, [(nonleaf(ramp(2, 3)),), (nonleaf(ramp(2, 3)),)]


def case_data_written_beside_a_gradient():
    def fn(x):
        x.data.mul_(2)
        return x * 3

    return fn, [(nonleaf(ramp(3)),), (ramp(3),)]


def case_data_exchanged():
    def fn(x):
        y, z = x * 2, x + 1
        y.data, z.data = z.data, y.data
        z[0].add_(1)
        return y + z * 2

    return fn, [(ramp(3),), (nonleaf(ramp(3)),)]


def case_set_under_no_grad_keeps_the_history():
    def fn(x, other):
        y = x * 2
        with torch.no_grad():
            y.set_(other)
        return y * 3

    return fn, [(nonleaf(ramp(3)), ramp(3) * 5)]


def case_complex_number_in_backward():
    return lambda x: torch.view_as_complex(x * 2).mul_(1j), [(nonleaf(ramp(3, 2)),)]


def case_out_is_also_an_operand():
    def fn(best, new):
        torch.maximum(best[1], new, out=best[1])
        return best.sum(0)

    return fn, [(ramp(2, 3), ramp(3) * 3)]


def case_large_input_written_through_windows_at_two_offsets():
    def fn(x):
        x.as_strided((2, 3), (LARGE, 2)).mul_(2)
        x[1].view(torch.int32).bitwise_and_(-65536)
        return x[:2, :4] + 1

    return fn, [(ramp(LARGE + 1, LARGE)[:-1],), (ramp(LARGE + 1, LARGE)[1:],)]
