"""Stand-ins that escape, captures beside other threads, and memory that a capture must give back."""

import array
import collections
import contextlib
import copy
import functools
import gc
import io
import itertools
import logging
import pickle
import queue
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import numpy as np
import pytest
import torch
from torch.compiler import is_compiling
from torch.utils.dlpack import to_dlpack

import torchpure
from tests.subclass_kinds import Metres, Tagged, pair, ramp

ESCAPES = {
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "ufunc": np.sin,
    "data_ptr": lambda x: x.data_ptr(),
    "pickle": pickle.dumps,
    "save": lambda x: torch.save(x, io.BytesIO()),
    "from_dlpack": np.from_dlpack,
    "to_dlpack": lambda x: torch.utils.dlpack.to_dlpack(x),
}


def leak(make):
    """Through an attribute of the logging machinery, where no capture looks for side effects."""
    box = logging.Filter()

    def fn(x):
        box.kept = make(x + 1)
        return x

    torchpure.capture(fn, (ramp(3),))
    return box.kept


@pytest.mark.parametrize("of", [lambda x: x, lambda x: x + 1, lambda x: x.as_subclass(Tagged)])
@pytest.mark.parametrize("name", ESCAPES)
def test_data_cannot_be_had_during_a_capture(name, of):
    with pytest.raises(torchpure.CaptureError, match=r"(?s)needs the data.*test_safety.py.*functionalize"):
        torchpure.capture(lambda x: ESCAPES[name](of(x)), (ramp(3),))


def test_functionalize_has_the_data():
    pickled, array = torchpure.functionalize(lambda x: (pickle.dumps(x.mul_(2)), (x + 1).numpy()))(ramp(2))
    assert (pickle.loads(pickled).tolist(), array.tolist()) == ([2, 4], [3, 5])


def test_no_null_pointer_reaches_code_that_no_mode_sees():
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torchpure.capture(lambda x: to_dlpack(x + 1), (ramp(3),))


@pytest.mark.parametrize("use", [torch.sin, torch.Tensor.tolist, lambda x: x.numpy(), pickle.dumps, copy.deepcopy])
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x.as_subclass(Metres)])
def test_a_stand_in_that_outlives_its_capture(make, use):
    with pytest.raises(RuntimeError, match=r"outside its capture|not supported for tensor subclasses"):
        use(leak(make))


def test_a_stand_in_gives_no_real_tensor_its_memory():
    kept, real = leak(lambda x: x), ramp(3)
    with pytest.raises(torchpure.CaptureError, match="outside its capture"):
        real.data = kept
    with pytest.raises(torchpure.CaptureError, match="outside its capture"):
        real.set_(kept.untyped_storage())
    assert real.tolist() == [1, 2, 3]


def _count(owner):
    owner.count = getattr(owner, "count", 0) + 1


def _filled(kind):
    made = kind()
    made.put(1)
    return made


SIDE_EFFECTS = {
    "put": (queue.Queue, lambda box: box.put_nowait(1), lambda box: box.qsize()),
    "get": (lambda: _filled(queue.LifoQueue), lambda box: box.get(), lambda box: box.qsize()),
    "simple queue": (queue.SimpleQueue, lambda box: box.put(1), lambda box: None),
    "bytearray": (bytearray, lambda box: box.append(1), bytes),
    "array": (lambda: array.array("d", [1]), lambda box: box.append(1), bytes),
    "text": (io.StringIO, lambda box: box.write("step"), io.StringIO.getvalue),
    "bytes": (lambda: io.BytesIO(b"123"), lambda box: box.read(1), io.BytesIO.tell),
    "UserList": (collections.UserList, lambda box: box.append(1), list),
    "local": (threading.local, _count, lambda box: dict(vars(box))),
    "weight": (lambda: torch.nn.Parameter(ramp(2)), _count, lambda box: dict(vars(box))),
    "module": (lambda: types.ModuleType("settings"), _count, lambda box: dict(vars(box))),
}


@pytest.mark.parametrize("kind", SIDE_EFFECTS)
def test_a_side_effect_is_declined_by_name(kind):
    make, change, read = SIDE_EFFECTS[kind]
    box = make()
    before = read(box)

    def fn(x):
        change(box)
        return x + 1

    with pytest.raises(torchpure.CaptureError, match="`box"):
        torchpure.capture(fn, (ramp(3),))
    assert read(box) == before


def test_a_weights_first_attribute_may_be_set_up_once():
    weight = torch.nn.Parameter(ramp(3))

    def fn(x):
        if not hasattr(weight, "mask"):
            weight.mask = torch.tensor([1, 0, 1])
        return x * weight * weight.mask

    program = torchpure.capture(fn, (ramp(3),))
    assert not vars(weight)
    assert (program(ramp(3)).tolist(), weight.mask.tolist()) == ([1, 0, 9], [1, 0, 1])


def test_a_file_that_is_read_is_declined(tmp_path):
    (tmp_path / "rates").write_text("1\n2\n")
    with open(tmp_path / "rates") as rates:
        with pytest.raises(torchpure.CaptureError, match="reads or writes `rates`"):
            torchpure.capture(lambda x: x * int(next(rates)), (ramp(3),))
        assert list(rates) == ["1\n", "2\n"]


def test_a_module_that_the_function_imports_is_watched():
    def fn(x):
        import random

        return x * random.random()

    with pytest.raises(torchpure.CaptureError, match="draws from `random`"):
        torchpure.capture(fn, (ramp(3),))


@pytest.mark.parametrize("make", [threading.local, lambda: types.ModuleType("settings"), torch.nn.Identity])
def test_an_attribute_that_was_asked_for_and_missing_is_guarded(make):
    settings = make()
    program = torchpure.capture(lambda x: x * getattr(settings, "scale", 1), (ramp(3),))
    settings.other = 3
    assert program(ramp(3)).tolist() == [1, 2, 3]
    settings.scale = 2
    with pytest.raises(torchpure.GuardError, match=r"settings\.scale"):
        program(ramp(3))


def test_a_threads_own_attribute_is_guarded_in_each_thread():
    settings = threading.local()
    settings.scale = 2
    program = torchpure.capture(lambda x: x * settings.scale, (ramp(3),))

    def call_with(scale):
        settings.scale = scale
        return program(ramp(3)).tolist()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call_with, 2).result() == [2, 4, 6]
        assert isinstance(pool.submit(call_with, 3).exception(), torchpure.GuardError)


def test_a_stand_in_from_an_earlier_capture():
    kept = leak(lambda x: x)
    assert repr(kept) == "StandIn(shape=(3,), dtype=torch.float32, device='cpu')"
    with pytest.raises(torchpure.CaptureError, match="outside its capture"):
        torchpure.capture(lambda x: x + kept, (ramp(3),))


@contextlib.contextmanager
def capture_in_progress(module):
    """Another thread stays in the middle of a capture of the module for as long as the block runs."""
    started, finish = threading.Event(), threading.Event()

    def fn(x):
        result = module(x)
        started.set()
        assert finish.wait(120)
        return result.relu_()

    with ThreadPoolExecutor(1) as pool:
        captured = pool.submit(torchpure.capture, fn, (ramp(2, 3),))
        try:
            assert started.wait(120)
            yield
        finally:
            finish.set()
        program = captured.result()
    torch.testing.assert_close(program(-ramp(2, 3)), module(-ramp(2, 3)).relu())


def doubling():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * 5

    return Double


def test_eager_code_beside_a_capture():
    module = torch.nn.Linear(3, 3)
    expected = module(ramp(2, 3))
    with capture_in_progress(module):
        assert not (is_compiling() or torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling())
        torch.testing.assert_close(module(ramp(2, 3)), expected)
        assert (
            type(Tagged([1.0]).as_subclass(Metres)) is Metres
            and type(torch.nn.Parameter(ramp(1))) is torch.nn.Parameter
        )
        assert torch.empty(0).set_(ramp(2)).tolist() == torch.from_dlpack(torch.to_dlpack(ramp(2))).tolist() == [1, 2]
        assert torch.manual_seed(3) is torch.default_generator
        function, x = doubling(), ramp(2).requires_grad_()
        function.forward = staticmethod(lambda context, x: x * 3)
        result = function.apply(x)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist(), function.apply(x).tolist()) == ([3, 6], [5, 5], [3, 6])


def test_dynamo_beside_a_capture():
    function, graphs = doubling(), []

    def fn(x):
        return function.apply(x).as_subclass(Tagged) + is_compiling() + torch.compiler.is_dynamo_compiling()

    def backend(module, inputs):
        graphs.append(module)
        return module

    with capture_in_progress(torch.nn.Linear(3, 3)):
        assert torch.compile(fn, backend=backend, fullgraph=True)(ramp(2)).tolist() == [4, 6]
    assert len(graphs) == 1


def test_a_flag_imported_earlier_is_set_in_the_capture_only():
    assert torchpure.capture(lambda: is_compiling(), ())() is True
    assert is_compiling() is False


def test_torch_is_left_as_it_was():
    owners = torch.Tensor, torch.autograd.Function, type(torch.autograd.Function), torch.random, torch.compiler
    torchpure.capture(torch.sin, (ramp(2),))
    before, code = [dict(vars(owner)) for owner in owners], is_compiling.__code__
    with pytest.raises(ZeroDivisionError):
        torchpure.capture(lambda x: 1 / 0, (ramp(2),))
    assert [dict(vars(owner)) for owner in owners] == before and is_compiling.__code__ is code
    assert "torchpure" not in code.co_filename and Tagged([1.0]).tolist() == torch.Tensor([1.0]).tolist()


def test_captures_in_several_threads():
    shared, barrier = torch.nn.Linear(4, 4), threading.Barrier(4, timeout=120)

    def work(size):
        def fn(x):
            y = shared(x)
            barrier.wait()  # All four are inside their captures at once.
            y[0].mul_(size)
            return y

        entry = torchpure.capture if size % 2 else lambda fn, args: torchpure.export(fn, args).module()
        return entry(fn, (ramp(size, 4),))(ramp(size, 4))

    with ThreadPoolExecutor(4) as pool:
        results = dict(zip(range(2, 6), pool.map(work, range(2, 6))))
    for size, result in results.items():
        expected = shared(ramp(size, 4))
        torch.testing.assert_close(result, torch.cat([expected[:1] * size, expected[1:]]))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("entry", [torchpure.capture, lambda fn, args: torchpure.functionalize(fn)])
def test_a_compiled_function_is_traced_through(entry, fullgraph):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(lambda x: x.mul_(2) + 1, backend=lambda g, _: graphs.append(g) or g, fullgraph=fullgraph)
    given = ramp(3)
    assert entry(lambda x: compiled(x) * 2, (ramp(3),))(given).tolist() == [6, 10, 14]
    assert given.tolist() == [2, 4, 6] and not graphs
    assert compiled(ramp(3)).tolist() == [3, 5, 7] and len(graphs) == 1


def test_a_nested_compile_region_is_traced_through():
    region = torch.compiler.nested_compile_region(lambda x: x + 1)
    assert torchpure.capture(lambda x: region(region(x)), (ramp(2),))(ramp(2) * 2).tolist() == [4, 6]


def test_nothing_keeps_a_module_alive():
    module = torch.nn.Linear(3, 3)
    reference = weakref.ref(module.weight)
    torchpure.capture(module, (ramp(2, 3),))(ramp(2, 3))
    torchpure.export(module, (ramp(2, 3),))
    torchpure.functionalize(module)(ramp(2, 3))
    del module
    gc.collect()
    assert reference() is None


def test_a_thousand_captures_leak_nothing():
    def fn(x, y):
        x[0].add_(1)
        return x.as_subclass(Tagged) * 2, y.t()

    def live_objects(captures):
        for index in range(captures):
            given = ramp(2, 3), pair(2, 3)
            program = torchpure.capture(fn, given)
            (program if index % 10 == 1 else torchpure.functionalize(fn) if index % 10 == 2 else fn)(*given)
        del program, given
        gc.collect()
        return len(gc.get_objects())

    before = live_objects(100)
    assert live_objects(1000) - before < 100


def test_a_tensor_from_an_array_that_changes_or_is_written_is_declined():
    def changes(x):
        array = numpy.zeros(1, "f")
        tensor = torch.from_numpy(array)
        array += 1
        return tensor + x

    for function in (changes, lambda x: torch.from_numpy(numpy.zeros(1, "f")).add_(x)):
        with pytest.raises(torchpure.CaptureError, match="NumPy array"):
            torchpure.capture(function, (torch.ones(1),))
        assert torchpure.functionalize(function)(torch.ones(1)).tolist() == function(torch.ones(1)).tolist()


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def in_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("elsewhere", [in_a_thread, in_a_pool])
def test_work_on_an_input_in_another_thread(elsewhere):
    def function(x):
        x.mul_(2)
        elsewhere(lambda: x.add_(1))
        return x * 3

    x = ramp(2)
    with pytest.raises(torchpure.CaptureError, match="another thread"):
        torchpure.capture(function, (x,))
    assert x.tolist() == [1, 2]
    assert torchpure.functionalize(function)(x).tolist() == [9, 15]


@pytest.mark.parametrize("elsewhere", [in_a_thread, in_a_pool])
def test_other_work_in_another_thread_is_left_alone(elsewhere):
    def function(x):
        elsewhere(lambda: ramp(2).add_(1).tolist())
        return x * 3

    assert torchpure.capture(function, (ramp(2),))(-ramp(2)).tolist() == [-3, -6]


def test_a_capture_keeps_what_another_thread_changes():
    work, started, finish = types.SimpleNamespace(factor=2, done=[]), threading.Event(), threading.Event()

    def function(x):
        started.set()
        finish.wait(120)
        return x * work.factor

    with ThreadPoolExecutor(1) as pool:
        captured = pool.submit(torchpure.capture, function, (ramp(2),))
        started.wait(120)
        work.done.append("job")
        finish.set()
    assert captured.result()(ramp(2)).tolist() == [2, 4] and work.done == ["job"]


@pytest.mark.parametrize(
    "make",
    [lambda: itertools.cycle([1, 2, 3]), lambda: map(float, range(9)), itertools.count, lambda: enumerate("ab" * 9)],
)
@pytest.mark.parametrize("used", [0, 4])
def test_an_iterator_that_wraps_another_is_declined(make, used):
    numbers = make()
    list(itertools.islice(numbers, used))
    with pytest.raises(torchpure.CaptureError, match="draws from `numbers`"):
        torchpure.capture(lambda x: (x, next(numbers)), (ramp(2),))


def test_a_cached_function_keeps_no_stand_in():
    table = functools.cache(lambda count: torch.arange(count))
    program = torchpure.capture(lambda x: x + table(2), (ramp(2),))
    assert table(2).tolist() == [0, 1] and program(ramp(2)).tolist() == [1, 3]


def test_an_attribute_of_an_argument_is_guarded():
    def with_scale(scale, note):
        x = ramp(2)
        x.scale, x.note = scale, note
        return x

    program = torchpure.capture(lambda x: x * x.scale, (with_scale(2, "first"),))
    assert program(with_scale(2, "second")).tolist() == [2, 4]
    with pytest.raises(torchpure.GuardError, match=r"x\.scale"):
        program(with_scale(3, "first"))


def test_an_array_on_a_written_tensor_is_declined():
    array = ramp(2).numpy()
    tensor = torch.from_numpy(array)
    with pytest.raises(torchpure.CaptureError, match="shares memory with the array `array`"):
        torchpure.capture(lambda x: x * tensor.add_(1) * float(array[0]), (ramp(2),))


def test_the_default_generators_own_methods_are_followed_or_declined():
    def function(x):
        state = torch.default_generator.get_state()
        first = torch.rand(2)
        torch.default_generator.set_state(state)
        return x + (first - torch.rand(2))

    assert torchpure.functionalize(function)(ramp(2)).tolist() == [1, 2]
    with pytest.raises(torchpure.CaptureError, match="default_generator"):
        torchpure.capture(function, (ramp(2),))


def test_a_dynamic_capture_gives_back_its_symbols():
    shapes = ({0: torch.export.Dim.AUTO},)
    environment = weakref.ref(torchpure.capture(torch.sin, (ramp(3),), dynamic_shapes=shapes).stages.shapes.environment)
    for size in range(2, 300):  # PyTorch remembers its last few hundred questions.
        torchpure.capture(torch.sin, (ramp(size),), dynamic_shapes=shapes)
    gc.collect()
    assert environment() is None


@pytest.mark.parametrize("shown", [torch.sum, lambda x: x.sum().item()])
def test_text_with_a_tensors_values_is_declined_as_a_result(shown):
    with pytest.raises(torchpure.CaptureError, match="text with a tensor's values"):
        torchpure.capture(lambda x: (x * 2, f"The sum is {shown(x)}"), (torch.ones(2),))


def with_scale():
    tensor = torch.ones(1, requires_grad=True)
    tensor.scale = 3
    return tensor


QUESTIONS = {
    "is_leaf": (lambda x: x.is_leaf, lambda: torch.ones(1, requires_grad=True) * 1),
    "grad_fn": (lambda x: x.grad_fn is None, lambda: torch.ones(1, requires_grad=True) * 1),
    "is_inference": (lambda x: x.is_inference(), torch.inference_mode()(lambda: torch.ones(1))),
    "__class__": (lambda x: isinstance(x, torch.nn.Parameter), lambda: torch.nn.Parameter(torch.ones(1))),
    "__dict__": (lambda x: getattr(x, "scale", 1), with_scale),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_what_the_function_asks_of_an_argument_is_guarded(name):
    ask, make_other = QUESTIONS[name]
    program = torchpure.capture(lambda x: x + ask(x), (torch.ones(1, requires_grad=True),))
    with pytest.raises(torchpure.GuardError, match=name):
        program(make_other())


def test_inference_mode_is_guarded_if_the_function_asks():
    with torch.no_grad():
        program = torchpure.capture(lambda x: x + torch.is_inference_mode_enabled(), (torch.ones(1),))
        program(x := torch.ones(1))
    with torch.inference_mode(), pytest.raises(torchpure.GuardError, match="inference_mode"):
        program(x)


@pytest.mark.parametrize("refer", [weakref.ref, weakref.proxy])
def test_a_weakly_held_module_is_state(refer):
    parent = torch.nn.Dropout(0.5)
    reference = refer(parent)
    program = torchpure.capture(lambda x: x * (reference() if refer is weakref.ref else reference).p, (torch.ones(1),))
    parent.p = 0.1
    with pytest.raises(torchpure.GuardError, match=r"expected 0\.5"):
        program(torch.ones(1))


def test_the_order_of_a_dictionary_is_state():
    bank = {"first": torch.zeros(1), "second": torch.ones(1)}

    def rotate(x):
        key = next(iter(bank))
        bank[key] = bank.pop(key)
        return x + bank[key]

    with pytest.raises(torchpure.CaptureError, match="changes `bank"):
        torchpure.capture(rotate, (x := torch.ones(1),))
    assert list(bank) == ["first", "second"]
    program = torchpure.capture(lambda x: x + next(iter(bank.values())), (x,))
    rotate(x)
    with pytest.raises(torchpure.GuardError, match="order"):
        program(x)


def test_a_renamed_key_is_a_change():
    def rename(batch):
        batch["labels"] = batch.pop("label")

    state, batch = {"relu": True}, {"label": torch.ones(1)}
    program = torchpure.capture(rename, (batch,))
    assert list(batch) == ["label"]
    program(batch)
    assert list(batch) == ["labels"]
    program = torchpure.capture(lambda x: x + ("relu" in state), (torch.ones(1),))
    state["tanh"] = state.pop("relu")
    with pytest.raises(torchpure.GuardError):
        program(torch.ones(1))


def test_a_dictionary_with_tensors_for_keys_is_restored():
    averages = {torch.ones(2): torch.ones(2) for _ in range(2)}
    before = list(averages.items())

    def function(x):
        averages[before[0][0]] = averages.pop(before[0][0]) + x

    torchpure.capture(function, (torch.ones(2),))
    assert all(pair[0] is old[0] and pair[1] is old[1] for pair, old in zip(averages.items(), before, strict=True))


def test_the_order_of_keywords_is_guarded_if_the_function_loops_over_them():
    given = {"first": torch.zeros(1), "second": torch.ones(1)}
    other = dict(reversed(given.items()))
    assert torchpure.capture(lambda **parts: parts["first"] - parts["second"], (), given)(**other) == -1
    with pytest.raises(torchpure.GuardError, match="in that order"):
        torchpure.capture(lambda **parts: torch.cat(list(parts.values())), (), given)(**other)


@pytest.mark.parametrize("change", [lambda x: x.unsqueeze_(0), lambda x: x.resize_(1)])
def test_a_leaf_keeps_its_metadata_in_a_call_with_more_gradients_than_the_example(change):
    program, leaf = torchpure.capture(change, (torch.ones(2),)), torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="a leaf Variable"):
        program(leaf)
    assert leaf.shape == (2,)
