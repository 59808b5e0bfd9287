"""DistributedDataParallel, FSDP and DTensor over loopback. This file is also the program of each process."""

import os
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import tbe_ops as ops
import tbe_ops.torch as fused

PROCESSES = 2


def gradients(wrap, rows):
    torch.manual_seed(0)
    model = nn.Sequential(fused.LayerNorm(32), nn.Linear(32, 64), fused.GeluLinear(64, 32), fused.RMSNorm(32))
    x, target = torch.randn(2, 8, 5, 32)
    wrapped = wrap(model)
    nn.functional.mse_loss(wrapped(x[rows]), target[rows]).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = (
            nn.RMSNorm(32),
            nn.Linear(32, 64),
            nn.Linear(32, 64),
            nn.Linear(64, 32),
        )

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


def trained(prepare, rows):
    """What the model gives after three steps."""
    torch.manual_seed(0)
    x, target = torch.randn(2, 8, 5, 32)
    model = prepare(nn.Sequential(Block(), Block()))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(x[rows]), target[rows]).backward()
        optimiser.step()
    return model(x).detach()


def sharded(model):
    """One block is patched before it is sharded, and one after."""
    fused.patch(model[0])
    for part in (model[0].down, *model, model):
        fully_shard(part, mesh=distributed.init_device_mesh("cpu", (PROCESSES,)))
    assert fused.patch(model).swapped == {"1.norm": "FusedRmsNorm", "1.down": "FusedGatedMatMul"}
    return model


def flattened(model):
    fused.patch(model)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def check_distributed_tensors():
    mesh, model, x = distributed.init_device_mesh("cpu", (PROCESSES,)), Block(), torch.ones(4, 32).cumsum(1)
    fused.patch(model)
    expected = model(x)
    distribute_module(model, mesh)
    torch.testing.assert_close(model(distribute_tensor(x, mesh, [Shard(0)])).full_tensor(), expected)


def work_with_replicas(rows):
    return gradients(nn.parallel.DistributedDataParallel, rows)


def work_with_shards(rows):
    outputs = [trained(prepare, rows) for prepare in (sharded, flattened)]
    calls = {name: ops.stats()["operators"][name]["calls"] for name in ("gated_activation", "gated_matmul")}
    check_distributed_tensors()
    return outputs, calls


def in_each_process(work, folder, **settings):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | settings
    command = [sys.executable, __file__, work.__name__, folder]
    workers = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(PROCESSES)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * PROCESSES
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(PROCESSES)]


@pytest.mark.slow
def test_two_processes_with_one_cold_cache_get_the_gradients_of_one(tmp_path):
    for found in in_each_process(work_with_replicas, tmp_path, TBE_OPS_CACHE=str(tmp_path / "cache")):
        torch.testing.assert_close(found, gradients(lambda model: model, slice(None)), rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_two_fsdp_processes_train_a_patched_model_as_one_trains_the_stock_model(tmp_path):
    stock = trained(lambda model: model, slice(None))
    for outputs, calls in in_each_process(work_with_shards, tmp_path):
        torch.testing.assert_close(outputs, [stock, stock])
        assert calls == {"gated_activation": 4, "gated_matmul": 12}  # a product that is sharded alone has hooks


if __name__ == "__main__":
    work, folder, rank = globals()[sys.argv[1]], sys.argv[2], int(sys.argv[3])
    distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=PROCESSES)
    torch.save(work(slice(rank, None, PROCESSES)), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
