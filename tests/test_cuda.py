"""What differs on a GPU: its kernels, its generator, its streams, and copies to and from it."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchpure
from benchmarks.models import ARCHITECTURES, build
from tests.conformance.judge import StrictBackEnd
from tests.test_training import KINDS, OPTIMIZERS, batch, network

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def captured(function, *args):
    return torchpure.capture(function, args)(*args)


def compiled(function, *args):
    return torchpure.capture(function, args).compile(lambda module, _: module)(*args)


def strideless(function, *args):
    program = torchpure.capture(function, args, remove="mutations_and_views")
    return program.compile(lambda module, _: StrictBackEnd(module, False).run)(*args)


def functionalized(function, *args):
    return torchpure.functionalize(function)(*args)


def exported(function, *args):
    with torch.no_grad():
        return torchpure.export(function, args).module()(*args)


INTERFACES = [captured, compiled, strideless, functionalized, exported]


def assert_exact(interface, function, *args, tolerance=1e-4):
    ignore = ("aliasing", "strides", "gradient") if interface is exported else ()
    candidate = partial(interface, function)
    report = torchpure.check(function, args, candidate=candidate, ignore=ignore, rtol=tolerance, atol=tolerance)
    assert report.ok and report.eager_error is None, report


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def noisy_block(x):
    return functional.dropout(x.sin(), 0.5) * torch.rand_like(x)


def forked(x):
    with torch.random.fork_rng():
        first = torch.rand_like(x) + torch.rand(x.shape).cuda()
    return x * first + torch.rand_like(x)


def rewound(x):
    state = torch.cuda.get_rng_state()
    first = torch.rand_like(x)
    torch.cuda.set_rng_state(state)
    return x * (first - torch.rand_like(x))


def through_the_host(x):
    host = (x @ x).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    return host * 2


def into_pinned_memory(x):
    host = torch.empty(x.shape, pin_memory=True)
    host.copy_(x.detach() @ x.detach(), non_blocking=True)
    torch.cuda.current_stream().synchronize()
    return host.mul_(2), host.cuda(non_blocking=True) + x


def mixed_devices(x):
    y = x * torch.tensor(2.0)
    y[torch.tensor([0, 2])] = torch.tensor(3.0)
    y[1] = torch.arange(8.0)
    y[4].copy_(torch.tensor(5))
    y[5, 1:].fill_(torch.tensor(7.0))
    y[6].add_(torch.tensor(1.0))
    host = torch.zeros(8, 8)
    host[2:] = y[2:]
    return y, host, y.cpu().t().cuda(), y.cuda(), y.to("cuda:0"), y[[1, 2]], x.new_tensor([1.0]), y.type_as(host)


def sampled(x):
    y = x.detach().t().clone()
    y[::2].normal_()
    y[:, 1].uniform_()
    y[1:3].t().bernoulli_(0.5)
    return y, torch.randn_like(x.t()), torch.randperm(9, device="cuda"), torch.multinomial(x.softmax(1), 2)


def attention(backend, dropout, x):
    heads = x.repeat(8, 8).view(2, 32, 2, 32).transpose(1, 2).half()
    with sdpa_kernel(backend):
        result = functional.scaled_dot_product_attention(heads, heads * 2, heads + 1, dropout_p=dropout, is_causal=True)
    return result.transpose(1, 2).reshape(2, 32, 64)


BACKENDS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
FUNCTIONS = {
    **{item.__name__: item for item in (forked, rewound, through_the_host, into_pinned_memory, mixed_devices, sampled)},
    "dropout": noisy_block,
    "transposed dropout": lambda x: functional.dropout(x.t(), 0.5) + functional.dropout(x[:, 1:2], 0.5),
    "dropout in place": lambda x: functional.dropout((x * 1).t(), 0.5, inplace=True),
    "rrelu": lambda x: functional.rrelu(x, training=True),
    "checkpoint": lambda x: checkpoint(noisy_block, x, use_reentrant=False) * torch.rand_like(x),
    "reentrant checkpoint": lambda x: checkpoint(noisy_block, x, use_reentrant=True) * torch.rand_like(x),
    "autocast": torch.autocast("cuda")(lambda x: (x @ x).softmax(1) + functional.layer_norm(x @ x, [8]).sum(0)),
    "half softmax": lambda x: x.half().softmax(1, dtype=torch.float32),
    "pinned": lambda x: x.cpu().pin_memory().cuda(non_blocking=True),
    **{f"{b.name} {p}": partial(attention, b, p) for b in BACKENDS for p in (0.0, 0.5)},
    "any attention": partial(attention, BACKENDS, 0.5),
}


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, interface):
    in_half = name == "autocast" or "attention" in name.lower() or "MATH" in name
    assert_exact(interface, FUNCTIONS[name], noise(8, 8), tolerance=2e-2 if in_half else 1e-3)


def convolutions():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.GroupNorm(2, 8))


MODULES = {
    "convolutions": (convolutions, (2, 4, 8, 8)),
    "channels_last": (lambda: convolutions().to(memory_format=torch.channels_last), (2, 4, 8, 8)),
    "batch norm": (lambda: nn.BatchNorm1d(4), (6, 4)),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (2, 4, 5, 5)),
    "rms norm": (lambda: nn.RMSNorm(8), (3, 8)),
    "lstm": (lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), (3, 5, 4)),
    "gru": (lambda: nn.GRU(4, 6), (3, 5, 4)),
    "lstm cell": (lambda: nn.LSTMCell(4, 6), (3, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 6), (3, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (3, 5, 16)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 6)), (3, 4)),
}


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODULES)
def test_module(name, training, interface):
    make, shape = MODULES[name]
    module = make().cuda().train(training).requires_grad_(training)
    assert_exact(interface, module, noise(*shape).requires_grad_(training), tolerance=2e-3)


@pytest.mark.parametrize("interface", [captured, functionalized])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_step(name, kind, interface):
    def trained(model, run):
        optimizer = OPTIMIZERS[name](model.parameters(), **KINDS[kind])

        def step(x, target):
            with torch.autocast("cuda", torch.bfloat16):
                loss = functional.cross_entropy(checkpoint(model[2:], model[:2](x), use_reentrant=False), target)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        torch.manual_seed(1)
        batches = [[tensor.cuda() for tensor in batch(seed)] for seed in range(3)]
        step(*batches[0])
        return [run(step, *given) for given in batches[1:]], model.state_dict()

    model = network().cuda()
    assert_close(trained(copy.deepcopy(model), interface), trained(model, lambda step, *args: step(*args)))


@pytest.mark.parametrize("interface", [captured, compiled, exported])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_model(name, interface):
    model, inputs = build(name)
    model.cuda().train(interface is not exported and name in ("llama", "bert", "gpt2", "t5", "resnet", "vit"))
    given = {key: tensor.cuda() for key, tensor in inputs(2, 7).items()}
    assert_exact(interface, lambda given: model(**given)[0], given, tolerance=2e-3)


def seeding(seed, x):
    seed(3)
    return x + torch.rand_like(x)


@pytest.mark.parametrize("seed", ["torch.manual_seed", "torch.cuda.manual_seed", "torch.cuda.manual_seed_all"])
def test_seeding_is_declined_and_changes_nothing(seed):
    function, x = partial(seeding, lambda number: eval(seed)(number)), noise(4)
    before = torch.cuda.get_rng_state()
    with pytest.raises(torchpure.CaptureError, match="seeds the random generator"):
        torchpure.capture(function, (x,))
    assert torch.cuda.get_rng_state().equal(before)
    assert_exact(functionalized, lambda x: torch.rand_like(x) + function(x), x)


def test_an_assumed_branch_leaves_the_generator_alone():
    def function(x):
        return x + 1 if (x * 0 + torch.rand_like(x)).sum() > -1 else x

    x = noise(4)
    before = torch.cuda.get_rng_state()
    torchpure.capture(function, (x,), assume_branches=True)
    assert torch.cuda.get_rng_state().equal(before)


def test_other_streams_are_declined_or_followed():
    side = torch.cuda.Stream()

    def function(x):
        y = x * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = y + 1
        torch.cuda.current_stream().wait_stream(side)
        return z * y

    with pytest.raises(torchpure.CaptureError, match="stream"):
        torchpure.capture(function, (noise(4),))
    assert_exact(functionalized, function, noise(4))


@pytest.mark.parametrize("interface", [captured, compiled, strideless, functionalized])
def test_a_copy_to_the_host_is_complete_when_it_is_read(interface):
    """The products keep the GPU busy, so a read that does not wait meets old bytes."""

    def function(x):
        for _ in range(20):
            x = (x @ x).tanh()
        return through_the_host(x[:8, :8]), into_pinned_memory(x[:8, :8])

    assert_exact(interface, function, noise(4096, 4096).detach(), tolerance=1e-2)


@pytest.mark.parametrize("name", ["dropout", "checkpoint", "mixed_devices", "autocast", "any attention"])
def test_inductor(name):
    torch.compiler.reset()
    candidate = torch.compile(FUNCTIONS[name], backend="torchpure_inductor")
    report = torchpure.check(FUNCTIONS[name], (noise(8, 8),), candidate=candidate, rtol=2e-2, atol=2e-2)
    assert report.ok, report
