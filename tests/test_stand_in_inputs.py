"""Examples without data: meta and fake tensors, PyTorch's functional wrappers, and another capture's stand-ins."""

import contextlib
import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import torchpure
from benchmarks.models import build, tokens
from tests.subclass_kinds import Boxed, pair, ramp
from torchpure._torch.dispatch import undisturbed


@contextlib.contextmanager
def fake():
    yield FakeTensorMode().from_tensor


@contextlib.contextmanager
def functional():
    torch._enable_functionalization(reapply_views=True)
    try:
        yield lambda tensor: tensor  # Each new tensor is wrapped already.
    finally:
        torch._disable_functionalization()


@contextlib.contextmanager
def python_functional():
    with FunctionalTensorMode():
        yield lambda tensor: tensor


def as_fake(mode, tensor):
    with undisturbed():
        return mode.from_tensor(value_of(tensor))


@contextlib.contextmanager
def functional_fake():
    mode = FakeTensorMode()
    with functional():
        yield lambda tensor: torch._to_functional_tensor(as_fake(mode, tensor))


@contextlib.contextmanager
def python_functional_fake():
    mode = FakeTensorMode()
    with python_functional():
        yield lambda tensor: FunctionalTensor.to_functional(as_fake(mode, tensor))


KINDS = [fake, functional, python_functional, functional_fake, python_functional_fake]
each_kind = pytest.mark.parametrize("kind", KINDS)


def write_one_read_other(left, right):
    left.mul_(2)
    return right + 1, right.stride(), right.storage_offset()


def value_of(tensor):
    tensor = tensor.elem if isinstance(tensor, FunctionalTensor) else tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def overlapping(base):
    return base[:, :4], base.t()[2:]


@each_kind
def test_layout_and_shared_storage_are_kept(kind):
    with kind() as convert:
        program = torchpure.capture(write_one_read_other, overlapping(convert(ramp(3, 6))))
    given, reference = ramp(3, 6), ramp(3, 6)
    torch.testing.assert_close(program(*overlapping(given)), write_one_read_other(*overlapping(reference)))
    torch.testing.assert_close(given, reference)


@pytest.mark.parametrize("kind", [fake, functional_fake, python_functional_fake])
def test_separate_storages_stay_separate(kind):
    with kind() as convert:
        program = torchpure.capture(write_one_read_other, (convert(ramp(3)), convert(ramp(3))))
    torch.testing.assert_close(program(ramp(3), ramp(3))[0], ramp(3) + 1)


@each_kind
def test_inside_a_subclass(kind):
    with kind() as convert:
        example = Boxed(TwoTensor(convert(ramp(2, 3)).t(), convert(ramp(2, 3)).t()))
        program = torchpure.capture(lambda x: x.mul_(2)[1] + 1, (example,))
    result = program(Boxed(pair(2, 3, view=torch.t)))
    torch.testing.assert_close(result.inner.b, ramp(2, 3).t()[1] * -6 + 1)


@pytest.mark.parametrize("kind", [functional, python_functional])
def test_a_pending_update_is_seen(kind):
    with kind() as convert:
        base = convert(ramp(2, 3))
        row = base[0]
        base.add_(10)
        program = torchpure.capture(lambda x: x.mul_(2) + 1, (row,))
        result = program(row)
        values = [value_of(tensor) for tensor in (result, base)]
    assert [value.tolist() for value in values] == [[23, 25, 27], [[22, 24, 26], [14, 15, 16]]]


@pytest.mark.parametrize("convert", [lambda tensor: tensor.to("meta"), FakeTensorMode().from_tensor])
def test_requires_grad_and_leafness_are_kept(convert):
    def describe(*tensors):
        return [(tensor.requires_grad, tensor.is_leaf) for tensor in tensors]

    leaf = convert(ramp(3)).requires_grad_()
    example = leaf, leaf * 2, leaf[1:], convert(ramp(3))
    assert torchpure.capture(describe, example)(*example) == describe(*example)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        torchpure.capture(lambda x: x.add_(1), (leaf,))


def test_meta_inputs_give_meta_results():
    example = overlapping(torch.empty(3, 6, device="meta"))
    program = torchpure.capture(write_one_read_other, example)
    result, strides, offset = program(*example)
    assert (result.device.type, result.shape, strides, offset) == ("meta", (4, 3), (1, 6), 2)
    assert program.signature.written == ("left",)


@pytest.mark.parametrize("kind", [fake, functional_fake, python_functional_fake])
def test_the_fake_mode_is_found_however_deep(kind):
    with kind() as convert:
        example = Boxed(TwoTensor(convert(ramp(3)), convert(ramp(3))))
        mode = torch._subclasses.fake_tensor.maybe_get_fake_mode(example.inner.a)
        program = torchpure.export(lambda y, x: x * y, (ramp(3), example))
    vals = [node.meta["val"] for node in program.graph.nodes if node.op != "output"]
    assert mode is not None and {val.fake_mode for val in vals} == {mode}


@pytest.mark.parametrize("entry", [torchpure.capture, torchpure.export])
def test_two_fake_modes_are_named(entry):
    first, second = (FakeTensorMode().from_tensor(ramp(3)) for _ in range(2))
    with pytest.raises(torchpure.CaptureError, match=r"`x` and `y.inner` are fake tensors of two different modes"):
        entry(lambda x, y: x + y, (first, Boxed(second)))


def test_a_model_built_in_a_fake_mode():
    with FakeTensorMode() as mode:
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        program = torchpure.export(model, (torch.empty(2, 3),))
    assert all(node.meta["val"].fake_mode is mode for node in program.graph.find_nodes(op="placeholder"))
    assert len(program.graph_signature.buffers_to_mutate) == 3


def inner(x):
    x[0].add_(1)
    return x.sin()


@pytest.mark.parametrize("make", [ramp, pair])
@pytest.mark.parametrize(
    "nested",
    [
        lambda x: torchpure.capture(inner, (x,))(x),
        lambda x: torchpure.export(inner, (x,)).module()(x),
        torchpure.functionalize(inner),
    ],
    ids=["capture", "export", "functionalize"],
)
def test_capture_nests(nested, make):
    program = torchpure.capture(lambda x: nested(x.t()) * nested(x * 2).t(), (make(2, 3),))
    report = torchpure.check(lambda x: inner(x.t()) * inner(x * 2).t(), (make(2, 3) + 1,), candidate=program)
    assert report.ok and report.eager_error is None, report


def test_a_program_with_state_is_called_inside_a_capture():
    norm, reference = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    program = torchpure.capture(norm, (ramp(2, 3),))
    outer = torchpure.capture(lambda x: program(x * 2) + 1, (ramp(2, 3),))
    torch.testing.assert_close(outer(ramp(2, 3) ** 2), reference(ramp(2, 3) ** 2 * 2) + 1)
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())


@pytest.fixture(scope="module")
def llama():
    return build("llama")[0]


def meta_llama():
    with torch.device("meta"):
        return build("llama")[0]


def supply(module, source):
    module.load_state_dict(source.state_dict(), assign=True)
    for name, buffer in source.named_buffers():  # A state dict leaves out those that are not persistent.
        path, _, key = name.rpartition(".")
        setattr(module.get_submodule(path), key, buffer)


def test_a_captured_model_takes_its_weights_later(llama):
    model, given = meta_llama(), tokens(2, 7)
    program = torchpure.capture(model, (), tokens(2, 7))
    with pytest.raises(torchpure.GuardError, match="meta"):
        program(**given)
    supply(model, llama)
    torch.testing.assert_close(program(**given).logits, llama(**given).logits)


def test_an_exported_model_takes_its_weights_later(llama):
    program, given = torchpure.export(meta_llama(), (), tokens(2, 7)), tokens(2, 7)
    assert all(tensor.is_meta for tensor in program.state_dict.values())
    module = program.module()
    supply(module, llama)
    torch.testing.assert_close(module(**given).logits, llama(**given).logits)


class Positions(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.arange(4, device=x.device)


def test_a_saved_program_takes_its_weights_later():
    file, model = io.BytesIO(), Positions(3, 4)
    torch.export.save(torchpure.export(Positions(3, 4, device="meta"), (ramp(2, 3),)), file)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    supply(module, model)
    torch.testing.assert_close(module(ramp(2, 3)), model(ramp(2, 3)))


def test_an_export_with_meta_inputs_follows_its_weights():
    model, example = Positions(3, 4), torch.empty(2, 3, device="meta")
    module = torchpure.export(Positions(3, 4, device="meta"), (example,)).module()
    assert module(example).is_meta
    supply(module, model)
    torch.testing.assert_close(module(ramp(2, 3)), model(ramp(2, 3)))
