"""Programs give eager's gradients, as they stand and through a compiler's forward and backward graphs."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torchpure
from tests.conformance.judge import StrictBackEnd

pytestmark = pytest.mark.filterwarnings("error:torchpure")


def strict(module, example_inputs):
    return StrictBackEnd(module, views=True).run


@pytest.fixture(params=["as it stands", "compiled"])
def make(request):
    def build(fn, args, **options):
        program = torchpure.capture(fn, args, **options)
        return program.compile(strict) if request.param == "compiled" else program

    return build


def leaves(seed, count=2, shape=(3, 4)):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).requires_grad_() for _ in range(count)]


def outcome(fn, given, parameters=()):
    """The results, the inputs afterwards, the gradients and the next random number. The inputs are no leaves."""
    torch.manual_seed(1)
    args = [leaf * 1 for leaf in given]
    result = fn(*args)
    tensors = [*(result if isinstance(result, tuple) else [result]), *args]
    sum((tensor * (index + 1)).sin().sum() for index, tensor in enumerate(tensors)).backward()
    gradients = [leaf.grad for leaf in (*given, *parameters)]
    for parameter in parameters:
        parameter.grad = None
    return tensors, gradients, torch.rand(())


def agree(make, fn, reference=None):
    reference = reference or fn
    program = make(fn, [leaf * 1 for leaf in leaves(0)])
    for seed in (1, 2):
        own, theirs = (list(item.parameters()) if isinstance(item, nn.Module) else [] for item in (fn, reference))
        assert_close(outcome(program, leaves(seed), own), outcome(reference, leaves(seed), theirs))
    return program


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, factor):
        ctx.save_for_backward(x)
        ctx.y, ctx.factor = y, factor
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.y * ctx.factor, gradient * ctx.saved_tensors[0], None


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


class Sorted(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return tuple(x.sort(1))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx, gradient, _):
        return torch.zeros_like(gradient).scatter(1, ctx.saved_tensors[0], gradient * 3)


class Lazy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * (5 if second is None else 11)


class Thrifty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y if ctx.needs_input_grad[0] else None, x if ctx.needs_input_grad[1] else None)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        return tuple(None if other is None else gradient * other for other in ctx.saved_tensors)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


scale = Scale.apply


def hook_with_closure(x, y):
    hidden = x.sin()
    mask = y > 0
    hidden.register_hook(lambda gradient: gradient * mask)
    return hidden * y


def hook_closing_over_an_argument(x, y):
    hidden = x.sin()
    hidden.register_hook(lambda gradient: gradient * y.detach())
    return hidden * 2


def removed_hook(x, y):
    hidden = x * y
    hidden.register_hook(lambda gradient: gradient * 9).remove()
    return hidden.cos()


def written_under_no_grad(x, y):
    hidden = x + y
    with torch.no_grad():
        hidden[0] = 5
    return hidden * hidden


def written_under_inference_mode(x, y):
    hidden = x + y
    with torch.inference_mode():
        hidden.mul_(3)
    return hidden * hidden


def written_through_detach_and_data(x, y):
    hidden = x + y
    hidden.detach()[1].zero_()
    y.data.clamp_(min=0)
    return hidden * y


def writes_a_view_of_an_input(x, y):
    x[:, 1:].mul_(y[:, :3].exp())
    return x[0]


def dropped_out(x, y):
    return functional.dropout(x * y, 0.5).sin() @ y.T


def packed_as_bfloat16(x, y):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()):
        hidden = (x * y).sin()
    return hidden.cos()


def forked_stream(x, y):
    with torch.random.fork_rng(devices=[]):
        first = torch.rand_like(x)
    return x * first + y * torch.rand_like(y)


def takes_its_own_gradient(x, y):
    (force,) = torch.autograd.grad((x * y).sin().sum(), x, create_graph=True)
    return force


PROGRAMS = {
    "custom function": lambda x, y: Scale.apply(x.sin(), y, 3),
    "alias of apply": lambda x, y: scale(x, y, 3),
    "dirty input": lambda x, y: Dirty.apply(x) * y,
    "dirty view": lambda x, y: Dirty.apply((x + y)[0]).sin(),
    "setup_context": lambda x, y: Sorted.apply(x * y)[0],
    "gradients not materialized": lambda x, y: Lazy.apply(x * y)[0],
    "needs_input_grad": lambda x, y: Thrifty.apply(x.sin(), y.detach()),
    "function returns its input": lambda x, y: Reverse.apply(x) * y + x,
    "result without a gradient": lambda x, y: (x.sin(), (y > 0).float(), x.detach() * 2),
    "requires_grad_ on a result": lambda x, y: (x * y).requires_grad_().sin(),
    "checkpoint": lambda x, y: checkpoint(lambda a: (a * y).sin().cos(), x, use_reentrant=False) * x,
    "checkpoint of a result": lambda x, y: checkpoint(torch.mm, x.sin(), (x * y).T, use_reentrant=False),
    "reentrant checkpoint": lambda x, y: checkpoint(lambda a, b: (a * b).sin(), x, y, use_reentrant=True) * x,
    "checkpoint with dropout": lambda x, y: checkpoint(dropped_out, x, y, use_reentrant=False) * torch.rand(3),
    "reentrant checkpoint with dropout": lambda x, y: checkpoint(dropped_out, x, y, use_reentrant=True).exp(),
    "nested checkpoints": lambda x, y: checkpoint(
        lambda a: checkpoint(dropped_out, a, functional.dropout(y), use_reentrant=False).sin(), x, use_reentrant=False
    ),
    **{
        fn.__name__: fn
        for fn in (
            *(hook_with_closure, hook_closing_over_an_argument, removed_hook, written_under_no_grad),
            *(written_under_inference_mode, written_through_detach_and_data, writes_a_view_of_an_input),
            *(dropped_out, packed_as_bfloat16, forked_stream, takes_its_own_gradient),
        )
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_are_eagers(make, name):
    agree(make, PROGRAMS[name])


class Block(nn.Module):
    def __init__(self, inner, reentrant=None):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x, y):
        if self.reentrant is None:
            return self.inner(x) * y
        return checkpoint(self.inner, x, use_reentrant=self.reentrant) * y


def test_module_backward_hooks(make):
    model = Block(nn.Linear(4, 4))
    model.inner.register_full_backward_pre_hook(lambda module, outputs: (outputs[0] * 2,))
    model.inner.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] + outputs[0],))
    agree(make, model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_updates_statistics_again_as_eager_does(make, reentrant):
    model = Block(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh()), reentrant)
    reference = copy.deepcopy(model)
    agree(make, model, reference)
    assert_close(model.state_dict(), reference.state_dict())


def side_effects(seen):
    def with_hook(x, y):
        hidden = x * y
        hidden.register_hook(seen.append)
        return hidden.sin()

    class Counted(Reverse):
        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient)
            return gradient

    model = Block(nn.Tanh())
    model.inner.register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
    return {"tensor hook": with_hook, "custom backward": lambda x, y: Counted.apply(x * y).sin(), "module hook": model}


@pytest.mark.parametrize("name", side_effects([]))
def test_side_effects_of_backward_happen_on_each_call(name):
    seen = []
    fn = side_effects(seen)[name]
    program = torchpure.capture(fn, [leaf * 1 for leaf in leaves(0)])
    outcome(fn, leaves(1))
    expected = seen.pop()
    outcome(program, leaves(1))
    assert_close(seen.pop(), expected)
    with pytest.warns(UserWarning, match="without its compiler"):
        outcome(program.compile(strict), leaves(1))
    assert_close(seen, [expected])


def test_retain_grad_is_kept_by_leaving_the_compiler_out():
    def fn(x, y):
        hidden = x * y
        hidden.retain_grad()
        return hidden, hidden.sin()

    with pytest.warns(UserWarning, match="retain_grad"):
        hidden, result = torchpure.capture(fn, leaves(0)).compile(strict)(*leaves(1))
    result.sum().backward()
    assert_close(hidden.grad, hidden.cos())


def test_unused_result_gives_no_gradient(make):
    program, (x, y) = make(lambda x, y: (x.sin(), y.cos()), leaves(0)), leaves(1)
    program(x, y)[0].sum().backward()
    assert y.grad is None
    program(x, y)[1].sum().backward()
    assert_close((x.grad, y.grad), (x.cos(), -y.sin()))


def overwrites_saved_result(x, y):
    return x.exp().mul_(2) * y


def overwrites_what_a_function_saved(x, y):
    hidden = x.sin()
    result = Scale.apply(hidden, y, 1)
    hidden.add_(1)
    return result


@pytest.mark.parametrize("fn", [overwrites_saved_result, overwrites_what_a_function_saved])
def test_saved_tensor_overwritten_inside_raises(make, fn):
    for candidate in (fn, make(fn, leaves(0))):
        result = candidate(*leaves(1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_only_saved_tensors_must_stay_unchanged_by_the_caller(make):
    program = make(lambda x, y: (x.sin() + y, (x + y).exp()), [leaf * 1 for leaf in leaves(0)])
    for position, saved in enumerate([True, False, False, True]):
        args = [leaf * 1 for leaf in leaves(1)]
        tensors = [*args, *program(*args)]
        tensors[position].add_(1)
        loss = tensors[2].sum() + tensors[3].sum()
        if saved:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        else:
            loss.backward()


def test_backward_twice_needs_retain_graph(make):
    x, y = leaves(1)
    loss = make(lambda x, y: (x * y).sum(), leaves(0))(x, y)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, 2 * y)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_second_derivatives_are_right_or_raise():
    def penalized(fn):
        x, y = leaves(1)
        (gradient,) = torch.autograd.grad(fn(x, y).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum() + x.sum(), [x, y])

    for fn in (PROGRAMS["checkpoint"], written_under_no_grad):
        program = torchpure.capture(fn, leaves(0))
        assert_close(penalized(program), penalized(fn))
        with pytest.raises(RuntimeError, match="no second derivative"):
            penalized(program.compile(strict))


def test_function_transforms_go_through_a_compiled_program(make):
    x, y = (leaf.detach() for leaf in leaves(1))
    program = make(written_under_no_grad, (x, y))
    gradients = (torch.func.grad(lambda x, fn=fn: fn(x, y).sum())(x) for fn in (program, written_under_no_grad))
    assert_close(*gradients)


def test_dynamic_sizes(make):
    def fn(x, y):
        return functional.dropout(x.reshape(-1)).view(x.shape).softmax(0) * y.mean(0)

    rows = {0: torch.export.Dim("rows")}
    program = make(fn, [leaf * 1 for leaf in leaves(0)], dynamic_shapes=(rows, rows))
    for size in (3, 7, 1):
        assert_close(outcome(program, leaves(1, shape=(size, 4))), outcome(fn, leaves(1, shape=(size, 4))))


def test_subclass_with_a_checkpoint_reads_each_calls_arguments(make):
    def fn(pair, y):
        return checkpoint(lambda a: (a * y).sin(), pair, use_reentrant=False)

    def arguments(seed):
        a, b, y = leaves(seed, 3)
        return TwoTensor(a.detach(), b.detach()).requires_grad_(), y.detach()

    program = make(fn, arguments(0))
    for seed in (1, 2):
        pair, y = arguments(seed)
        own, theirs = (torch.autograd.grad(candidate(pair, y).sum(), pair)[0] for candidate in (program, fn))
        assert_close((own.a, own.b), (theirs.a, theirs.b))


def saved_bytes(fn, model, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = fn(x, x)
    given = {tensor.untyped_storage().data_ptr() for tensor in (x, *model.parameters())}
    result.sum().backward()
    return sum(size for address, size in storages.items() if address not in given)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_saves_no_more_than_eager(make, reentrant):
    model = Block(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), reentrant)
    x = torch.randn(16, 32, 32, requires_grad=True)
    assert 0 < saved_bytes(make(model, (x, x)), model, x) <= 1.1 * saved_bytes(model, model, x)


@pytest.mark.parametrize("compiled", [False, True])
def test_saved_tensors_are_freed_without_a_collection(compiled):
    program = torchpure.capture(lambda x, y: (x.sin().cos() + y).exp().sum(), [leaf * 1 for leaf in leaves(0)])
    program = program.compile(lambda module, _: module) if compiled else program
    program(*(leaf * 1 for leaf in leaves(1))).backward()
    gc.disable()
    try:
        for run_backward in (True, False):
            x, y = (leaf * 1 for leaf in leaves(2))
            saved, unsaved = (weakref.ref(tensor.untyped_storage()) for tensor in (x, y))
            loss = program(x, y)
            del x, y
            assert saved() is not None and unsaved() is None
            if run_backward:
                loss.backward()
            else:
                del loss
            assert saved() is None
    finally:
        gc.enable()


def test_a_backward_pass_inside_the_function_follows_a_transposed_base():
    def function(x):
        y = x * 2
        row = y[0]
        y.t_()
        row.mul_(3)
        return torch.autograd.grad((y * torch.arange(4.0).view(2, 2)).sum(), x)[0]

    x = torch.ones(2, 2, requires_grad=True)
    torch.testing.assert_close(torchpure.capture(function, (x,))(x), function(x))


@pytest.mark.parametrize("subject", ["capture", "compile", "functionalize"])
def test_a_write_skips_the_callers_hook_on_a_view(subject):
    def function(x):
        return (x * 3).sum() + x.mul_(2).sum()

    def hooked_view():
        leaf = torch.ones(2, 3, requires_grad=True)
        row = (leaf * 1)[0]
        row.register_hook(lambda gradient: gradient * 100)
        return leaf, row[1:]

    program = torchpure.capture(function, (hooked_view()[1],))
    subjects = {"capture": program, "compile": program.compile(lambda module, _: module)}
    leaf, view = hooked_view()
    subjects.get(subject, torchpure.functionalize(function))(view).backward()
    assert leaf.grad.tolist() == [[0, 302, 302], [0, 0, 0]]


def test_a_writing_operator_keeps_a_derivative_that_its_author_gave_it():
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            context.mark_dirty(tensor)
            with torch._C._AutoDispatchBelowAutograd():
                torch.ops.gradients.triple_(tensor)
            return tensor

        @staticmethod
        def backward(context, gradient):
            return gradient * 3

    def function(x):
        y = x * 1
        torch.ops.gradients.triple_(y)
        return y

    with torch.library._scoped_library("gradients", "FRAGMENT") as library:
        library.define("triple_(Tensor(a!) x) -> ()")
        library.impl("triple_", lambda x: [x.mul_(3), None][1], "CPU")
        library.impl("triple_", lambda x: [Triple.apply(x), None][1], "Autograd")
        x = torch.ones(2, requires_grad=True)
        assert torch.autograd.grad(torchpure.capture(function, (x,))(x).sum(), x)[0].tolist() == [3, 3]


def test_a_result_that_was_written_through_a_view_is_no_view():
    def function(x):
        y = x * 2
        y.view(-1).mul_(3)
        return y, y.sum()

    x = torch.ones(1, 2, requires_grad=True)
    y, total = torchpure.capture(function, (x,))(x)
    assert y._base is None and torch.autograd.grad(total, y)[0].tolist() == [[1, 1]]


def test_a_bag_of_embeddings_trains_under_autocast():
    with torch.autocast("cpu"):
        assert torchpure.check(torch.nn.EmbeddingBag(5, 4), (torch.tensor([[1, 2]]),)).ok


@pytest.mark.parametrize("compiled", [False, True])
def test_an_out_rejects_an_operand_that_has_a_history_only_in_a_later_call(compiled):
    def function(x, weight):
        with torch.no_grad():
            scale = weight * 2
        signs = torch.gt(weight, 0, out=torch.empty(2, dtype=torch.bool))
        return torch.mul(x, scale, out=torch.empty(2)) * weight * signs

    program = torchpure.capture(function, (torch.ones(2), torch.ones(2)))
    program = program.compile(lambda module, _: module) if compiled else program
    assert program(torch.ones(2), torch.ones(2, requires_grad=True)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="arguments don't support automatic differentiation"):
        program(torch.ones(2, requires_grad=True), torch.ones(2))


@pytest.mark.parametrize("subject", ["capture", "functionalize"])
@pytest.mark.parametrize("pack", [torch.clone, torch.round])
def test_hooks_for_saved_tensors_act_on_their_own_block(pack, subject):
    def function(x):
        y = x.sin() * 5
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            square = y * y
        return square + y.add_(1).cos()

    x = torch.tensor([0.3, 1.2], requires_grad=True)
    candidate = torchpure.capture(function, (x,)) if subject == "capture" else torchpure.functionalize(function)
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (candidate, function)))
