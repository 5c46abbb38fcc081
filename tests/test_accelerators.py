"""An accelerator's generator and events, on a mock of CUDA, so that they are tested without a GPU."""

import pytest
import torch
from torch.testing import assert_close

import torchpure
from torchpure._torch import patches

GENERATOR = torch.Generator()


@torch.library.custom_op("accelerators::noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand(like.shape, generator=GENERATOR)


noise.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def mock_cuda(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("test_cuda.py has the real one")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch.cuda, "default_generators", (GENERATOR,))
    monkeypatch.setattr(torch.cuda.random, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 1)
    patches._ENTRY_POINTS.replacements.cache_clear()
    yield
    patches._ENTRY_POINTS.replacements.cache_clear()


def forked(x):
    with torch.random.fork_rng([0], device_type="cuda"):
        first = noise(x) + torch.rand(3)
    return first, noise(x), torch.rand(3)


def rewound(x):
    states = torch.cuda.get_rng_state_all()
    first = noise(x)
    torch.cuda.set_rng_state(states[0], "cuda")
    return first, noise(x)


def two_calls(run):
    torch.manual_seed(1)
    return run(torch.zeros(3)), run(torch.zeros(3)), GENERATOR.get_state(), torch.get_rng_state()


def saved_and_loaded(function, args, path):
    torch.export.save(torchpure.export(function, args), path / "program.pt2")
    return torch.export.load(path / "program.pt2").module()


@pytest.mark.parametrize("function", [forked, rewound])
def test_its_generator_is_rewound_as_in_eager(function, tmp_path):
    args, before = (torch.zeros(3),), GENERATOR.get_state()
    program = torchpure.capture(function, args)
    runs = [program, program.compile(lambda module, _: module), saved_and_loaded(function, args, tmp_path)]
    assert GENERATOR.get_state().equal(before)
    for run in (*runs, torchpure.functionalize(function)):
        assert_close(two_calls(run), two_calls(function))


@pytest.mark.parametrize("seed", [lambda: torch.manual_seed(5), lambda: torch.cuda.manual_seed(seed=5)])
def test_seeding_is_declined_and_changes_nothing(seed):
    def function(x):
        first = noise(x)
        seed()
        return first, noise(x)

    before = GENERATOR.manual_seed(2).get_state()
    with pytest.raises(torchpure.CaptureError, match="seeds the random generator"):
        torchpure.capture(function, (torch.zeros(3),))
    assert GENERATOR.get_state().equal(before)
    assert_close(two_calls(torchpure.functionalize(function)), two_calls(function))


def test_an_event_is_declined_or_follows_the_work_before_it(monkeypatch):
    x, seen = torch.zeros(3), []
    array = x.numpy()
    monkeypatch.setattr(torch.cuda.Event, "record", lambda event: seen.append(array.tolist()))

    def function(x):
        x.add_(1)
        torch.cuda.Event.record(None)
        return x.add_(1)

    with pytest.raises(torchpure.CaptureError, match="caller's stream"):
        torchpure.capture(function, (x,))
    torchpure.functionalize(function)(x)
    assert seen == [[1, 1, 1]]


def test_a_copy_waits():
    program = torchpure.capture(lambda x: x.to(torch.float64, non_blocking=True), (torch.zeros(3),))
    (call,) = (node for node in program.graph_module.graph.nodes if node.op == "call_function")
    assert True not in (*call.args[1:], *call.kwargs.values())
