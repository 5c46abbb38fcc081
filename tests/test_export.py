"""`torchpure.export`, through everything in PyTorch that takes an ExportedProgram."""

import copy
import dataclasses
import gc
import inspect
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import torchpure
from tests import stateful
from tests.conformance import judge
from tests.stateful import Stateful, assert_same_steps, example, saved_and_loaded, twins

CONSUMERS = {
    "module": lambda program: program.module(),
    "saved": lambda program: saved_and_loaded(program).module(),
    "decomposed": lambda program: program.run_decompositions().module(),
    "captured": lambda program: torchpure.capture(program.module(), example()),
    "exported": lambda program: torchpure.export(program.module(), example()).module(),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("build", stateful.BUILDERS)
def test_state_over_several_steps(build, consumer):
    module, eager = twins(build)
    program = torchpure.export(module, example())
    assert type(program) is ExportedProgram
    program.validate()
    judge.require_pure(program.graph_module)
    assert_same_steps(CONSUMERS[consumer](program), eager)


@pytest.mark.parametrize("build", [stateful.ring, stateful.constants])
def test_module_can_be_compiled_or_given_to_torch_export(build):
    for wrap in (lambda m: torch.compile(m, backend="aot_eager"), lambda m: torch.export.export(m, example()).module()):
        module, eager = twins(build)
        assert_same_steps(wrap(torchpure.export(module, example()).module()), eager)


def test_constants_are_fresh():
    run = torchpure.export(stateful.constants(), example()).module()
    run(*example())[1].zero_()
    assert run(*example())[1].tolist() == [5, 6]


def test_signature():
    signature = torchpure.export(stateful.closure_and_attribute(), example()).graph_signature
    assert set(signature.buffers_to_mutate.values()) == set(signature.non_persistent_buffers) == {"seen", "notes.sum"}
    assert signature.lifted_tensor_constants == ("offset",)
    signature = torchpure.export(stateful.writes_argument(), example()).graph_signature
    assert list(signature.user_inputs_to_mutate.values()) == ["x"]
    assert torchpure.export(nn.Linear(4, 4), example()).graph_signature.user_inputs == ("input",)


def test_state_dict_is_the_modules_own():
    module = stateful.shared_memory()
    program = torchpure.export(module, example())
    assert list(program.state_dict) == list(program.module().state_dict()) == ["head"]
    assert program.state_dict["head"] is module.head


def test_written_argument_called_input():
    run = torchpure.export(nn.ReLU(inplace=True), example()).module()
    run(x := -torch.ones(3, 4))
    assert not x.any()


def test_written_parameter():
    class Decay(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.mul_(0.5)
            return super().forward(x)

    module, eager = twins(lambda: Decay(4, 4))
    program = torchpure.export(module, example())
    assert list(program.graph_signature.parameters_to_mutate.values()) == ["weight"]
    assert_same_steps(saved_and_loaded(program).module(), eager)


def test_attribute_names_that_a_graph_module_needs():
    module = Stateful(lambda self, x: x * self.graph + self.meta["a b"] + self.meta["a_b"])
    module.graph, module.meta = torch.randn(4), {"a b": torch.randn(4), "a_b": torch.randn(4)}
    assert_same_steps(saved_and_loaded(torchpure.export(module, example())).module(), module)


def nested(pair, options, scale, *, mode, missing=None, bias):
    total = (pair[0] + pair[1]) * options["gain"] * scale + bias
    return {"total": total, "same": (total, pair[0]), "rest": [None, 3, 2.5, len(mode), True], "shape": total.shape}


def nested_arguments(scale=2):
    first, second, gain, bias = torch.randn(4, 3)
    return ([first, second], {"gain": gain, "off": None}, scale), {"bias": bias, "mode": "fast", "missing": None}


def test_string_result_survives_only_until_saved():
    program = torchpure.export(lambda x: (x + 1, "done"), example())
    assert program.module()(*example())[1] == "done"
    assert saved_and_loaded(program).module()(*example())[1] == ()


def test_pytrees_keywords_and_constants():
    program = torchpure.export(nested, *nested_arguments())
    program.validate()
    names = [node.name for node in program.graph.find_nodes(op="placeholder")]
    assert names == ["pair_0", "pair_1", "options_gain", "options_off", "scale", "bias", "mode", "missing"]
    args, kwargs = nested_arguments()
    expected = nested(*args, **kwargs)
    for each in (program, saved_and_loaded(program), program.run_decompositions()):
        result = each.module()(*args, **dict(reversed(kwargs.items())))
        assert (result["rest"], result["shape"]) == (expected["rest"], expected["shape"])
        assert_close((result["total"], result["same"]), (expected["total"], expected["same"]))
        with pytest.raises((AssertionError, torchpure.GuardError), match="scale"):
            each.module()(*nested_arguments(scale=3)[0], **kwargs)


class Block(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared, self.own = shared, nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return self.own(self.shared(x)) * self.calls


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Linear(4, 4)
        self.blocks = nn.ModuleList([Block(shared), Block(shared)])
        self.head = nn.Linear(4, 4)
        self.head.weight = shared.weight

    def forward(self, x):
        return self.head(self.blocks[0](self.blocks[1](self.blocks[0](x))))


def test_node_metadata():
    program = torchpure.export(Net(), example())
    for node in program.graph.nodes:
        assert "val" in node.meta
        assert node.op != "call_function" or Path(__file__).name in node.meta["stack_trace"]
    linears = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    paths = [[path for path, _ in node.meta["nn_module_stack"].values()] for node in linears]
    assert paths[2:4] == [["", "blocks.1", "blocks.1.shared"], ["", "blocks.1", "blocks.1.own"]]
    assert "self.own(self.shared(x))" in linears[0].meta["stack_trace"]
    assert linears[0].meta["val"].shape == (3, 4)


def test_unflatten_shared_and_repeated_modules():
    for prepare in (lambda program: program, saved_and_loaded):
        module, eager = twins(Net)
        program = prepare(torchpure.export(module, example()))
        assert program.state_dict.keys() == module.state_dict().keys()
        unflattened = torch.export.unflatten(program)
        assert_same_steps(unflattened, eager)
        x = torch.randn(3, 4)
        assert_close(unflattened.get_submodule("blocks.1.own")(x), eager.blocks[1].own(x))


@pytest.mark.parametrize("build", stateful.BUILDERS)
def test_unflatten_with_state(build):
    module, eager = twins(lambda: nn.Sequential(stateful.batch_norm(), stateful.ring(), build()))
    assert_same_steps(torch.export.unflatten(torchpure.export(module, example())), eager)


def test_tied_weights_stay_one():
    program = saved_and_loaded(torchpure.export(Net(), example()))
    assert program.state_dict["head.weight"].data_ptr() == program.state_dict["blocks.1.shared.weight"].data_ptr()


def test_graph_module_is_ordinary():
    x = torch.randn(3, 4)

    def fresh():
        return torchpure.export(lambda x: x.sin() + 1, (x,)).graph_module

    for convert in (
        copy.copy,
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        torch.fx.symbolic_trace,
        lambda module: torch.compile(nn.Sequential(module), backend="eager", fullgraph=True),
        lambda module: torchpure.capture(module, (x,)),
        lambda module: torch.export.export(module, (x,)).module(),
        lambda module: torch.fx.Transformer(module).transform(),
        lambda module: torch.compile(module, backend="eager", fullgraph=True),
    ):
        assert_close(convert(fresh())(x), (x.sin() + 1,))
    assert isinstance(fresh(), torch.fx.GraphModule)
    assert list(inspect.signature(fresh().forward).parameters) == ["x"]
    assert "aten.sin" in fresh().code and "aten.sin" in str(fresh())
    module, calls = fresh(), []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    module(x)
    assert calls == [1]
    module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[0].target = torch.cos
    module.recompile()
    assert_close(module(x), (x.cos() + 1,))


def test_program_can_be_copied():
    module, eager = twins(stateful.ring)
    assert_same_steps(copy.deepcopy(torchpure.export(module, example())).module(), eager)
    assert not module.count


@pytest.mark.parametrize("prepare", [lambda program: program, saved_and_loaded])
def test_guards(prepare):
    def module(function, *args):
        return prepare(torchpure.export(function, args)).module()

    x = torch.randn(3, 3)
    with pytest.raises(AssertionError, match="dtype"):
        module(lambda x: x.float() / 3, x)(x.double())
    with pytest.raises(AssertionError, match="contiguous"):
        module(lambda x: x.contiguous().add_(1), x)(x.t())
    with pytest.raises(AssertionError, match="stride"):
        module(lambda x: x.reshape(-1).add_(1), x.t())(x)
    assert_close(module(lambda x: x.reshape(-1) + 1, x)(x.t()), x.t().flatten() + 1)
    same = module(lambda a, b: a + 1 if a is b else b, x, x)
    assert_close(same(x, x), x + 1)
    with pytest.raises(AssertionError, match="a is b"):
        same(x, x.clone())


def halves(x, y, shift):
    x[:, 0] += shift
    return (x.view(2, -1) if x.shape[0] % 2 == 0 else x).sum(0), y[1:] * x[:, 1], x.shape[0] + shift


@pytest.mark.parametrize("consumer", ["module", "saved", "decomposed"])
def test_size_assumptions_are_checked(consumer):
    rows = Dim("rows", min=2, max=20)
    shapes = ({0: rows}, {0: rows + 1}, Dim.DYNAMIC)
    program = torchpure.export(halves, (torch.randn(4, 3), torch.randn(5), 3), dynamic_shapes=shapes)
    program.validate()
    assert {(2, 20), (3, 21)} <= {(bounds.lower, bounds.upper) for bounds in program.range_constraints.values()}
    run = CONSUMERS[consumer](program)
    x, y = torch.randn(8, 3), torch.randn(9)
    expected = halves(written := x.clone(), y, 7)
    assert_close((run(x, y, 7), x), (expected, written))
    for first, second in ((7, 8), (22, 23), (8, 8), (0, 1))[: 2 if consumer == "decomposed" else None]:
        with pytest.raises(AssertionError, match="Guard failed"):
            run(x := torch.zeros(first, 3), torch.zeros(second), 7)
        assert not x.any()


@pytest.mark.parametrize("consumer", [*map(CONSUMERS.get, ("saved", "decomposed")), torch.export.unflatten])
def test_control_flow(consumer):
    def step(self, x):
        _, x = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), (torch.tensor(0), x))
        return torch.cond(x.sum() > 0, lambda x: x + self.total.add_(1), lambda x: x - self.total, (x,))

    module, eager = twins(lambda: Stateful(step, total=torch.zeros(4)))
    assert_same_steps(consumer(torchpure.export(module, example())), eager)


@dataclasses.dataclass
class Box:
    total: torch.Tensor
    label: str = "sum"


def boxed(box, pair):
    box.total = box.total + pair.a
    return Box(box.total * 2), pair.mul_(2) + 1


def boxed_arguments():
    torch.manual_seed(1)
    return Box(torch.randn(3)), TwoTensor(torch.randn(3), torch.randn(3))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("consumer", ["module", "decomposed"])
def test_objects_and_subclasses(consumer, compiled):
    run = CONSUMERS[consumer](torchpure.export(boxed, boxed_arguments()))
    assert isinstance(run, torch.fx.GraphModule)
    run = torch.compile(run, backend="eager") if compiled else run
    seen = []
    for function in (run, boxed):
        box, pair = boxed_arguments()
        new, more = function(box, pair)
        assert (type(new), new.label, type(more)) == (Box, "sum", TwoTensor)
        seen.append([box.total, pair.a, pair.b, new.total, more.a, more.b])
    assert_close(*seen)


def test_assignment_with_no_result():
    def bump(box):
        box.total = box.total + 1

    box = Box(torch.zeros(3))
    assert torchpure.export(bump, (box,)).module()(box) is None
    assert box.total.tolist() == [1, 1, 1]


def test_saved_program_is_flat_and_loads_without_torchpure(tmp_path):
    torch.export.save(torchpure.export(boxed, boxed_arguments()), tmp_path / "boxed.pt2")
    script = """
import sys, torch
sys.modules["torchpure"] = None
pair = {"a": torch.ones(3), "b": torch.zeros(3)}
(new, more), changed = torch.export.load("boxed.pt2").module()({"total": torch.ones(3)}, pair)
print(*(int(t[0]) for t in (new["total"], more["a"], more["b"], changed["box"]["total"], pair["a"])))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["4", "3", "1", "2", "2"], done.stderr


def grows(self, x):
    self.rows = torch.cat([self.rows, x])


def rebinds_a_view(self, x):
    self.head = self.head + self.whole.add_(1)[:2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: (lambda x: x.t_(), example()), "metadata of `x`"),
        (lambda: (lambda a, b: a.add_(1) + b, ((x := torch.ones(4))[1:], x[:3])), "share memory"),
        (lambda: (lambda x: x.as_strided((4,), (1,)).zero_(), (torch.ones(4)[:2],)), "outside `x`"),
        (lambda: (Stateful(grows, rows=torch.ones(1, 4)), example()), "another shape"),
        (lambda: (Stateful(rebinds_a_view, whole=(x := torch.ones(4)), head=x[:2]), example()), "shares its memory"),
    ],
)
def test_declines_with_the_line_and_a_remedy(build, message):
    with pytest.raises(torchpure.CaptureError, match=rf"(?s){message}.*test_export.py:\d+.*torchpure.capture"):
        torchpure.export(*build())


def test_keyword_never_becomes_code():
    with pytest.raises(torchpure.CaptureError, match="no Python name"):
        torchpure.export(lambda **named: 1, (), {"x):\n  print(1) #": torch.ones(1)})


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def through_views(x):
    y = x * 2
    y[0].mul_(3)
    y.diagonal().zero_()
    return y + x.detach()


def partly_untracked(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale


def untracked_write(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(-1, 1)
    return y


def untracked_write_to_argument(x):
    with torch.no_grad():
        x.mul_(3)


def gradient(function):
    leaf = torch.linspace(-2, 2, 12).view(3, 4).requires_grad_()
    result = function(x := leaf * 1)
    return torch.autograd.grad((x if result is None else result).square().sum(), leaf)


@pytest.mark.parametrize("function", [through_views, partly_untracked, lambda x: x.mul_(3), nn.Linear(4, 4)])
def test_backward_is_right(function):
    assert_close(gradient(torchpure.export(function, example()).module()), gradient(function))


@pytest.mark.parametrize("function", [untracked_write, untracked_write_to_argument, lambda x: Doubled.apply(x)])
def test_backward_that_would_differ_raises(function):
    run = saved_and_loaded(torchpure.export(function, example())).module()
    with pytest.raises(RuntimeError, match="derivative"):
        gradient(run)


def test_gradient_reaches_an_unregistered_tensor():
    gain = torch.ones(4, requires_grad=True)
    (x,) = example()
    torchpure.export(lambda x: (x * gain).sum(), (x,)).module()(x).backward()
    assert_close(gain.grad, x.sum(0))


def test_exports_leak_nothing():
    def live_objects(exports):
        for _ in range(exports):
            torchpure.export(lambda x: x.add_(1) * 2, (torch.ones(2, 3),))
        gc.collect()
        return len(gc.get_objects())

    before = live_objects(10)
    assert live_objects(200) - before < 100


def test_written_state_that_is_rebound_to_shared_memory_is_declined():
    class Twins(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Buffer(torch.ones(1)), torch.nn.Buffer(torch.ones(1))

        def forward(self, x):
            self.first.add_(1)
            result = self.second * 2
            self.second = self.first = self.first + x
            return result

    with pytest.raises(torchpure.CaptureError, match="memory that other state gets too"):
        torchpure.export(Twins(), (torch.ones(1),))


def writes_through_a_reshape(x):
    y = x * 2
    y.reshape(-1)[0] = 9
    return y


@pytest.mark.parametrize("function", [writes_through_a_reshape, lambda x: (x * 2).as_strided((3,), (1,)) * 1])
def test_strides_that_reach_a_value_through_a_result_are_checked(function):
    module = torchpure.export(function, (torch.ones(2, 3),)).module()
    with pytest.raises(AssertionError, match="is_contiguous"):
        module(torch.randn(3, 2).t())


def test_strides_are_free_where_a_write_comes_before_the_reshape():
    x = torch.randn(3, 2).t()
    module = torchpure.export(lambda x: (x * 2).relu_().reshape(-1), (torch.ones(2, 3),)).module()
    torch.testing.assert_close(module(x), (x * 2).relu().reshape(-1))


def test_rebound_state_leaves_a_weight_on_its_old_memory_alone():
    model, x = torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2)), torch.ones(1, 2)
    before = model.weight_orig.detach().clone()
    with torch.no_grad():
        torchpure.export(model, (x,)).module()(x)
    assert torch.equal(model.weight_orig, before)


def test_strides_are_guarded_where_they_decide_whether_a_written_tensor_is_a_copy():
    module = torchpure.export(lambda x: x.t().contiguous().mul_(2) + x, (torch.ones(2, 2),)).module()
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(2, 2).t())


class Truncating(torch.nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.cut, self.weight = cut, torch.nn.Parameter(torch.ones(2))
        self.register_buffer("hidden", torch.zeros(2))

    def forward(self, x):
        self.hidden = self.cut(self.hidden) + self.weight * x
        return self.hidden * 2


def gradient_over_three_calls(module):
    return torch.autograd.grad(sum(module(torch.ones(2)).sum() for _ in range(3)), module.weight)[0].tolist()


@pytest.mark.parametrize("cut", [torch.detach, lambda hidden: hidden.data])
def test_detached_state_passes_no_gradient_to_earlier_calls(cut):
    exported = torchpure.export(Truncating(cut), (torch.ones(2),)).module()
    assert gradient_over_three_calls(exported) == gradient_over_three_calls(Truncating(cut))


def test_state_that_is_detached_in_place_has_no_wrong_gradient():
    with pytest.raises(RuntimeError, match="not implemented"):
        gradient_over_three_calls(torchpure.export(Truncating(torch.detach_), (torch.ones(2),)).module())


def test_a_rewound_generator_survives_decomposition():
    def function(x):
        with torch.random.fork_rng([]):
            noise = torch.randn(2)
        return x + noise - torch.randn(2)

    assert torchpure.export(function, (x := torch.zeros(2),)).run_decompositions().module()(x).tolist() == [0, 0]


def test_a_pruned_module_runs_once_loaded():
    model, x, file = prune.l1_unstructured(torch.nn.Linear(4, 4), "weight", 0.3), torch.ones(1, 4), io.BytesIO()
    torch.export.save(torchpure.export(model, (x,)), file)
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(x), model(x))


def test_a_reentrant_checkpoint_without_a_gradient_in_the_example_gives_no_wrong_one():
    def function(x):
        return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True) + x

    with pytest.warns(UserWarning, match="None of the inputs"):
        module = torchpure.export(function, (torch.ones(2),)).module()
    with pytest.raises(RuntimeError, match="not implemented"):
        module(torch.ones(2, requires_grad=True)).sum().backward()


def test_strides_that_the_function_asks_for_are_guarded():
    module = torchpure.export(lambda x: x + x.is_contiguous(), (torch.ones(2, 2),)).module()
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(2, 2).t())


def test_an_argument_that_is_reordered_exports():
    def function(items):
        items["first"] = items.pop("first") * 2
        return items["first"] + items["second"]

    module = torchpure.export(function, ({"first": torch.ones(1), "second": torch.ones(1)},)).module()
    assert module({"first": torch.ones(1), "second": torch.ones(1)}) == 3


def test_state_that_is_set_up_lazily_beside_state_that_is_rebound():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.lazy, self.rebinds = stateful.lazy(), stateful.rebinds()

        def forward(self, x):
            return self.lazy(x), self.rebinds(x)

    module, eager = twins(Both)
    assert_same_steps(torchpure.export(module, example()).module(), eager)


def test_the_strides_that_a_draw_follows_are_checked():
    module = torchpure.export(lambda x: torch.nn.functional.dropout(x.sin()), (torch.ones(3, 2).t(),)).module()
    with pytest.raises(AssertionError, match="stride"):
        module(torch.ones(2, 3))


def test_no_gradient_is_dropped_for_an_input_that_had_none_in_the_example():
    weight = torch.ones(2, requires_grad=True)

    def function(x):
        return torch.autograd.functional.jacobian(lambda x: (x * weight).tanh(), x, create_graph=True)

    result = torchpure.export(function, (torch.ones(2),)).module()(torch.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="not implemented"):
        result.sum().backward()


def test_the_strides_that_let_contiguous_return_a_written_result_are_checked():
    def function(x):
        result = x * 2
        result.contiguous().add_(1)
        return result

    with pytest.raises(AssertionError, match="Guard failed"):
        torchpure.export(function, (torch.ones(2, 2),)).module()(torch.ones(2, 2).t())


def test_a_draw_from_a_contiguous_example_takes_a_slice():
    module, x = torchpure.export(torch.nn.Dropout(), (torch.ones(3, 4),)).module(), torch.rand(3, 5, 4)[:, -1]
    report = torchpure.check(torch.nn.functional.dropout, (x,), candidate=module)
    assert report.ok, report
