"""Four real ranks fill sharded models with `load_into`. It fails unless every check holds.

python -P sharded_loading.py
"""

import os
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import pytest
import torch
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import streamvit
from streamvit import load_into

RANKS = 4
IDS = torch.tensor([1, 10, 4])


class Net(nn.Module):
    """The ranks divide few of its sizes, and some get no row of the gate."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.gate = nn.Embedding(11, 7), nn.Linear(7, 1)
        self.up, self.down = nn.Linear(7, 10), nn.Linear(10, 7)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.randn(7))

    def forward(self, ids):
        hidden = self.down(self.up(self.embed(ids) + self.table))
        return self.head(hidden * self.gate(hidden))


def sharded(mesh, device):
    with torch.device(device):
        model = Net(0)
    if "tp" in mesh.mesh_dim_names:
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        mesh = mesh["fsdp"]
    fully_shard(model.up, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def assert_is(model, expected):
    torch.testing.assert_close(model(IDS), expected(IDS))
    state = model.state_dict()
    found = {name: each.full_tensor() for name, each in state.items() if name != "table"}
    torch.testing.assert_close(found | {"table": model.table}, expected.state_dict())


def check_model(mesh, device):
    model, expected = sharded(mesh, device), Net(1)
    load_into(model, "1.pth")
    assert model.head.weight is model.embed.weight
    for each in (model, expected):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01, foreach=False)
        each(IDS).mean().backward()
        optimizer.step()
    assert_is(model, expected)
    model(IDS)  # The root now holds its whole parameters, and must not go on with those.
    load_into(model, "2.pth")
    assert_is(model, Net(2))


def holding(tensor):
    model = nn.Module()
    model.register_buffer("first", torch.zeros(1))
    model.register_buffer("w", tensor)
    return model


def check_placements(line, grid):
    whole = torch.arange(35.0).reshape(5, 7)
    source = {"first": torch.ones(1), "w": whole.double()}
    for mesh, *placements in [
        (grid, Shard(0), Shard(1)),
        (grid, Shard(0), Shard(0)),
        (grid, Shard(1), Replicate()),
        (DeviceMesh("cpu", [1, 3]), Shard(0)),
    ]:
        model = holding(distribute_tensor(torch.zeros(5, 7), mesh, placements))
        load_into(model, source)
        assert torch.equal(
            model.w.to_local(), distribute_tensor(whole, mesh, placements).to_local()
        )

    uneven = {"shape": whole.shape, "stride": whole.stride()}
    for odd in (
        DTensor.from_local(whole, line, [Partial()]),
        DTensor.from_local(whole[:3], line, [Shard(0)], **uneven),
    ):
        with pytest.raises(streamvit.Error, match="'w' is placed as"):
            load_into(model := holding(odd), source)
        assert model.first == 0
    with pytest.raises(streamvit.Error, match="'w' is a DTensor"):
        load_into(holding(whole), source | {"w": odd})


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def check_reading(line):
    for source in ("wide.safetensors", "wide.pth"):
        model = fully_shard(nn.Linear(1024, 1024, bias=False, device="meta"), mesh=line)
        load_into(model, source)  # This one imports.
        before = bytes_read()
        report = load_into(model, source)
        assert 1 <= (bytes_read() - before) / 2**20 < 1.25
        assert any("CRC" in note for note in report.notes) == source.endswith(".pth")
        assert torch.equal(model.weight.full_tensor(), torch.load("wide.pth")["weight"])


def check(rank):
    meeting = Path("meeting").absolute().as_uri()
    distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    line = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    parallel = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
    for mesh in (line, grid, parallel):
        for device in ("cpu", "meta"):
            check_model(mesh, device)
    check_placements(line, grid)
    check_reading(line)
    distributed.barrier()


if __name__ == "__main__":
    for seed in (1, 2):
        torch.save(Net(seed).state_dict(), f"{seed}.pth")
    wide = {"weight": torch.randn(1024, 1024)}
    save_file(wide, "wide.safetensors")
    torch.save(wide, "wide.pth")
    torch.optim.SGD(Net(0).parameters()).step()  # Its imports, once for all the ranks.
    torch.multiprocessing.start_processes(check, nprocs=RANKS, start_method="fork")
