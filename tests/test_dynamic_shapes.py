"""Symbolic sizes: every way to declare them, what is checked on each call, and sizes 0 and 1."""

import io

import pytest
import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.fx.experimental.proxy_tensor import make_fx

import torchpure
from tests.test_capture import assert_matches, ramp
from torchpure import CaptureError, GuardError


def shift(x, y):
    x[1:] += y[:-1] * x.shape[0]
    return x.sum(0)


def collection(x, y):
    shapes = ShapesCollection()
    shapes[x], shapes[y] = {0: Dim("n")}, (Dim("n"), None)
    return shapes


def additional(x, y):
    inputs = AdditionalInputs()
    inputs.add((x, y))
    inputs.add((ramp(6, 2), ramp(6, 2)))
    return inputs


FORMS = {
    "dict": lambda x, y: {"x": {0: Dim("n")}, "y": {0: Dim("n")}},
    "tuple": lambda x, y: ((Dim("n", min=3, max=9), 2), [Dim("n", min=3, max=9), None]),
    "auto": lambda x, y: ({0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO, 1: Dim.STATIC}),
    "dynamic": lambda x, y: [{0: Dim.DYNAMIC(max=9)}, {-2: Dim.DYNAMIC}],
    "collection": collection,
    "additional": additional,
}


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_declaration(form):
    args = ramp(4, 2), ramp(4, 2)
    assert_matches(
        shift, ramp(7, 2), ramp(7, 2), candidate=torchpure.capture(shift, args, dynamic_shapes=FORMS[form](*args))
    )
    exported = torchpure.export(shift, args, dynamic_shapes=FORMS[form](*args))
    exported.validate()
    assert exported.range_constraints
    assert torch.equal(reloaded(exported)(ramp(7, 2), ramp(7, 2)), shift(ramp(7, 2), ramp(7, 2)))


def test_derived_dims_and_bounds():
    def function(x, y):
        return y[1::2] + x

    n = Dim("n", max=6)
    shapes = {"x": {0: n}, "y": {0: 2 * n + 1}}
    program = torchpure.capture(function, (ramp(3), ramp(7)), dynamic_shapes=shapes)
    assert_matches(function, ramp(5), ramp(11), candidate=program)
    with pytest.raises(GuardError, match=r"y.shape\[0\]: expected 11, but got 12"):
        program(ramp(5), ramp(12))
    with pytest.raises(GuardError, match=r"<= 6, where .* is x.shape\[0\] and got 7"):
        program(ramp(7), ramp(15))
    exported = torchpure.export(function, (ramp(3), ramp(7)), dynamic_shapes=shapes)
    assert torch.equal(reloaded(exported)(ramp(5), ramp(11)), function(ramp(5), ramp(11)))


def test_a_size_known_only_through_a_derived_dim():
    def function(x):
        return x.view(-1, 2).sum(1) + torch.arange(x.shape[0] // 2)

    assert_matches(
        function, ramp(10), candidate=torchpure.capture(function, (ramp(6),), dynamic_shapes=[{0: 2 * Dim("n")}])
    )


def test_nested_and_variadic_arguments():
    def function(table, *rest, **named):
        return table["rows"][0] + rest[0] + named["bias"]

    rows = {0: Dim("n")}
    example, other = ((({"rows": [ramp(n)]}, ramp(n)), {"bias": ramp(n)}) for n in (3, 5))
    for shapes in (
        {"table": {"rows": [rows]}, "rest": (rows,), "named": {"bias": rows}},
        {"table": {"rows": [rows]}, "rest": [rows], "bias": rows},
        ({"rows": [rows]}, rows, rows),
    ):
        program = torchpure.capture(function, *example, dynamic_shapes=shapes)
        assert_matches(function, *other[0], candidate=program, **other[1])


def test_dynamic_integers():
    def function(cache, start, rows):
        cache[start : start + rows.shape[0]] = rows
        return cache[: start + rows.shape[0]].sum(0), start + 1

    example, shapes = (ramp(9, 2), 2, ramp(3, 2)), (None, Dim.DYNAMIC, {0: Dim.DYNAMIC})
    program = torchpure.capture(function, example, dynamic_shapes=shapes)
    loaded = reloaded(torchpure.export(function, example, dynamic_shapes=shapes))
    for start, count in ((0, 4), (5, 2), (1, 1)):
        assert_matches(function, ramp(9, 2), start, ramp(count, 2), candidate=program)
        torch.testing.assert_close(
            loaded(ramp(9, 2), start, ramp(count, 2)), function(ramp(9, 2), start, ramp(count, 2))
        )


def test_a_branch_on_a_size_is_guarded_and_named():
    def function(x):
        if x.shape[0] > 4:
            return x * 2
        return x

    program = torchpure.capture(function, (ramp(6),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    assert_matches(function, ramp(5), candidate=program)
    with pytest.raises(GuardError, match=r"if x.shape\[0\] > 4"):
        program(ramp(4))


def test_pinning_a_dynamic_size_names_the_line_and_the_remedy():
    def function(x):
        return torch.stack([x[index] for index in range(x.shape[0])])

    with pytest.raises(CaptureError, match=r"(?s)x.shape\[0\] is declared dynamic.*is 3.*range\(x.shape.*Dim.AUTO"):
        torchpure.capture(function, (ramp(3),), dynamic_shapes=[{0: Dim("n")}])
    with pytest.raises(GuardError):
        torchpure.capture(function, (ramp(3),), dynamic_shapes=[{0: Dim.AUTO}])(ramp(4))


@pytest.mark.parametrize("example", [0, 1])
@pytest.mark.parametrize("declared", [Dim("n"), Dim.DYNAMIC, Dim.AUTO])
def test_a_small_example_can_be_dynamic(example, declared):
    def function(x):
        return torch.cat([x.mul_(2), x + x.shape[0]])

    program = torchpure.capture(function, (ramp(example, 2),), dynamic_shapes=[{0: declared}])
    for size in (example, 1, 2, 5):
        assert_matches(function, ramp(size, 2), candidate=program)


def test_sizes_that_must_add_up_with_an_example_of_one():
    def function(past, new, mask):
        return torch.cat([past, new]) * mask

    program = torchpure.capture(function, (ramp(5), ramp(1), ramp(6)), dynamic_shapes=[{0: Dim.DYNAMIC}] * 3)
    for past, new in ((5, 1), (3, 4)):
        assert_matches(function, ramp(past), ramp(new), ramp(past + new), candidate=program)


def write_through_contiguous(x):
    x.t().contiguous().add_(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x * 3,
        torch.squeeze,
        lambda x: x[:2].shape[0] * x,
        write_through_contiguous,
    ],
)
def test_size_one_is_refused_where_it_would_differ(function):
    program = torchpure.capture(function, (ramp(4, 3),), dynamic_shapes=[{0: Dim("n")}])
    assert_matches(function, ramp(5, 3), candidate=program)
    with pytest.raises(GuardError):
        program(ramp(1, 3))
    with pytest.raises(CaptureError, match=r"(?s)is 1 in the example.*min=2"):
        torchpure.capture(function, (ramp(1, 3),), dynamic_shapes=[{0: Dim("n")}])
    assert_matches(
        function, ramp(1, 3), candidate=torchpure.capture(function, (ramp(1, 3),), dynamic_shapes=[{0: Dim.AUTO}])
    )


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ({"z": {0: Dim.AUTO}}, ValueError, r"names \['z'\]"),
        ([{0: Dim.AUTO}], ValueError, "has 1 entries"),
        ([{2: Dim.AUTO}, None], ValueError, "dimension 2 of `x`"),
        ([{0: "n"}, None], ValueError, "where a Dim"),
        ([{0: Dim("n", max=3)}, None], CaptureError, "outside the range"),
        ([{0: Dim("n"), 1: Dim("n")}, None], CaptureError, "share the Dim `n`"),
    ],
)
def test_wrong_declarations_are_named(shapes, error, message):
    with pytest.raises(error, match=message):
        torchpure.capture(shift, (ramp(4, 2), ramp(4, 2)), dynamic_shapes=shapes)


@pytest.mark.parametrize(("shape", "dim"), [((6, 2), Dim.AUTO), ((600, 700), Dim.STATIC)])
def test_a_stride_of_zero_on_a_size_of_one_orders_the_result(shape, dim):
    def function(x):
        return x.expand(2, *x.shape).unsqueeze(0) * 1

    x = torch.ones(shape)
    assert torchpure.capture(function, (x,), dynamic_shapes=[(dim, dim)])(x).stride() == function(x).stride()


@pytest.mark.parametrize("subject", [torchpure.capture, lambda *args, **kw: torchpure.export(*args, **kw).module()])
def test_a_norm_layer_that_trains_refuses_a_batch_of_one(subject):
    module = torch.nn.BatchNorm1d(4)
    program = subject(module, (torch.randn(3, 4),), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises((torchpure.GuardError, AssertionError), match=">= 2"):
        program(torch.randn(1, 4))
    assert module.running_var.tolist() == [1] * 4


@pytest.mark.parametrize("around", ["vmap", "make_fx"])
def test_a_dynamic_program_under_a_transform_or_tracer(around):
    def function(x):
        y = x.clone()
        y[1:] = 0
        y.as_strided((2, 2), (1, 4), 1).mul_(3)
        return y.view(x.shape[0], -1)

    program, batch = (
        torchpure.capture(function, (torch.ones(3, 4),), dynamic_shapes=({0: Dim.AUTO},)),
        torch.randn(2, 5, 4),
    )
    if around == "vmap":
        torch.testing.assert_close(torch.vmap(program)(batch), torch.vmap(function)(batch))
    else:
        torch.testing.assert_close(make_fx(lambda x: program(x))(batch[0])(batch[1]), function(batch[1]))


def test_a_view_that_rejects_a_dtype_raises_eager_s_error():
    with pytest.raises(RuntimeError, match="only supported for half"):
        torchpure.capture(
            lambda x: torch.view_as_complex(x), (torch.ones(3, 2).long(),), dynamic_shapes=[{0: Dim.AUTO}]
        )


def test_a_write_to_overlapping_arguments_of_many_dynamic_dimensions():
    """Whether their views can be flattened is a claim of many alternatives, which must not be multiplied out."""

    def function(whole, part):
        flat = whole.flatten()
        part.relu_()
        flat += 1
        whole.copy_(part)
        piece = whole.chunk(2, 3)[-1]
        piece.mul_(piece)
        return flat * 1

    def dynamic(*args):
        return torchpure.capture(function, args, dynamic_shapes=[dict.fromkeys(range(4), Dim.AUTO)] * 2)(*args)

    pool = torch.randn(2, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    report = torchpure.check(function, (pool, pool[..., 1:]), candidate=dynamic)
    assert report.ok, report


def test_a_size_at_which_a_written_copy_would_be_a_view_is_guarded():
    program = torchpure.capture(
        lambda x: x[:, :2].reshape(-1).add_(1), (torch.ones(5, 6),), dynamic_shapes=[{1: Dim.AUTO}]
    )
    assert program(torch.zeros(5, 3)).sum() == 10
    with pytest.raises(torchpure.GuardError, match="!= 2"):
        program(torch.zeros(5, 2))


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, torch.flatten])
def test_sizes_at_which_a_written_copy_stays_a_copy_are_served(copy):
    def function(x):
        return copy(x[:, :4, ::2].mT).relu_()

    shapes = [{1: Dim("height", min=4), 2: Dim("width", min=4)}]
    program, x = torchpure.capture(function, (torch.ones(2, 6, 6),), dynamic_shapes=shapes), torch.randn(2, 4, 7)
    torch.testing.assert_close(program(x), function(x))
