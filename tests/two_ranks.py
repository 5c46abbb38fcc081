"""What each of two gloo processes checks. `test_distributed.py` starts them."""

import copy
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchpure
from tests.conformance.judge import require_pure

ENTRIES = {
    "capture": torchpure.capture,
    "functionalize": lambda fn, args: torchpure.functionalize(fn),
    "export": lambda fn, args: torchpure.export(fn, args).module(),
}


def data_of(rank):
    return torch.arange(8.0).view(4, 2) + 10 * rank


BOTH = torch.stack([data_of(0), data_of(1)])


def collectives_in(module):
    names = (str(node.target).split(".") for node in module.graph.nodes)
    return [name[1] for name in names if "c10d" in name[0] and name[1] != "wait_tensor"]


def parallel_pair():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return model, parallelize_module(copy.deepcopy(model), init_device_mesh("cpu", (2,)), plan)


def check_tensor_parallel(entry, rank):
    model, parallel = parallel_pair()
    with torch.no_grad():
        program, given = entry(parallel, (torch.randn(3, 8),)), torch.randn(3, 8)
        torch.testing.assert_close(program(given), model(given))


def check_tensor_parallel_graph(entry, rank):
    program = torchpure.export(parallel_pair()[1], (torch.randn(3, 8),))
    require_pure(program.graph_module)
    assert collectives_in(program.graph_module) == ["all_reduce"]
    assert program.state_dict["0.weight._local_tensor"].shape == (8, 8)


def check_tensor_parallel_gradients(entry, rank):
    model, parallel = parallel_pair()
    given = torch.randn(3, 8, requires_grad=True)
    expected = torch.autograd.grad(model(given).square().sum(), [given, *model.parameters()])
    loss = entry(parallel, (given,))(given).square().sum()
    found = torch.autograd.grad(loss, [given, *parallel.parameters()])
    whole = [item.full_tensor() if isinstance(item, DTensor) else item + 0 for item in found]
    torch.testing.assert_close(whole, expected)


def check_dtensor_in_and_out(entry, rank):
    mesh = init_device_mesh("cpu", (2,))

    def fn(x):
        x.mul_(2)
        return x.t() @ x, x.redistribute(placements=[Replicate()]) + 1

    program, given = entry(fn, (distribute_tensor(data_of(0), mesh, [Shard(0)]),)), data_of(1)
    sharded = distribute_tensor(given.clone(), mesh, [Shard(0)])
    product, shifted = program(sharded)
    assert (product.placements, shifted.placements) == ((Partial(),), (Replicate(),))
    found = [item.full_tensor() for item in (sharded, product, shifted)]
    torch.testing.assert_close(found, [given * 2, given.t() @ given * 4, given * 2 + 1])


def check_placements_are_guarded(entry, rank):
    mesh = init_device_mesh("cpu", (2,))
    program = entry(torch.sin, (distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]),))
    with pytest.raises(torchpure.GuardError, match="metadata"):
        program(distribute_tensor(torch.ones(4, 4), mesh, [Shard(1)]))


def check_all_reduce(entry, rank):
    def fn(x):
        before = x + 0
        dist.all_reduce(x[1:])
        after = x + 0
        work = dist.all_reduce(x, op=dist.ReduceOp.MAX, async_op=True)
        work.wait()
        return before, after

    given, summed = data_of(rank), torch.cat([data_of(rank)[:1], BOTH.sum(0)[1:]])
    torch.testing.assert_close(entry(fn, (torch.empty(4, 2),))(given), (data_of(rank), summed))
    torch.testing.assert_close(given, torch.cat([data_of(1)[:1], summed[1:]]))


def check_the_other_collectives(entry, rank):
    def fn(x):
        gathered, pieces = x.new_empty(8, 2), [torch.empty_like(x) for _ in range(2)]
        scattered, from_list, exchanged, sent = x.new_empty(2, 2), x.new_empty(2, 2), torch.empty_like(x), x * 2
        dist.all_gather_into_tensor(gathered, x)
        dist.all_gather(pieces, x)
        dist.reduce_scatter_tensor(scattered, x)
        dist.reduce_scatter(from_list, list(x.chunk(2)))
        dist.all_to_all_single(exchanged, x)
        dist.broadcast(sent, src=1)
        return gathered, pieces, scattered, from_list, exchanged, sent

    own = BOTH.view(2, 2, 2, 2)[:, rank]
    expected = BOTH.view(8, 2), list(BOTH), own.sum(0), own.sum(0), own.reshape(4, 2), BOTH[1] * 2
    torch.testing.assert_close(entry(fn, (torch.empty(4, 2),))(data_of(rank)), expected)


def check_unused_collectives_keep_their_order(entry, rank):
    def fn(x):
        dist.broadcast(x + 1, src=0)
        dist.all_reduce(x)

    program = torchpure.capture(fn, (data_of(rank),))
    require_pure(program.graph_module)
    assert collectives_in(program.graph_module) == ["broadcast", "all_reduce"]
    given = data_of(rank)
    (program if rank else fn)(given)  # One rank runs eagerly, so the two must agree call for call.
    torch.testing.assert_close(given, BOTH.sum(0))


def check_others_are_declined(entry, rank):
    for fn in (lambda x: dist.send(x, 1 - rank), lambda x: dist.reduce(x, 0), lambda x: dist.barrier()):
        with pytest.raises(torchpure.CaptureError, match=r"(?s)c10d.*no functional form.*two_ranks.py"):
            entry(fn, (data_of(rank),))


def check_others_run_as_they_are(entry, rank):
    def fn(x):
        x.mul_(2)
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        return x + 1

    torch.testing.assert_close(entry(fn, ())(data_of(rank)), data_of(0) * 2 + 1)


ONLY = {
    "tensor_parallel_graph": ["export"],
    "tensor_parallel_gradients": ["capture", "functionalize"],
    "placements_are_guarded": ["capture", "export"],
    "unused_collectives_keep_their_order": ["capture"],
    "others_are_declined": ["capture", "export"],
    "others_run_as_they_are": ["functionalize"],
}
NAMES = [name.removeprefix("check_") for name in dir() if name.startswith("check_")]
CHECKS = [f"{name}-{entry}" for name in NAMES for entry in ONLY.get(name, ENTRIES)]


def main(folder, rank):
    """Writes each check's traceback, or None if it passed."""
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    outcomes = dict.fromkeys(CHECKS)
    for check in CHECKS:
        name, entry = check.split("-")
        try:
            globals()[f"check_{name}"](ENTRIES[entry], rank)
        except Exception, pytest.fail.Exception:
            outcomes[check] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
