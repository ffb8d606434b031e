import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from torch import nn

import streamvit
from tests.support import expected
from tests.support.checkpoints import assert_same, in_layout, llava, read, refusal
from tests.support.frameworks import TORCH_FORMS, arrays, load_in_mindspore, to_torch, torch_saved


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.ReLU())
        self.memory = nn.LSTM(2, 2)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("mean", torch.randn(3))
        self.register_buffer("cache", torch.randn(3), persistent=False)
        self.plain = torch.randn(3)

    def forward(self, x):
        return self.model(x) * self.scale + self.mean + self.plain


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_a_whole_pickled_module_gives_its_state_dict(form):
    network = nn.ModuleDict({"model": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})
    network.register_buffer("cache", torch.ones(1), persistent=False)
    assert_same(read(torch_saved(form, network)), arrays(network.state_dict()))
    assert_same(read(torch_saved(form, {"ema": network, "epoch": 1})), arrays(network.state_dict()))


@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_gives_the_names_of_state_dict(traced):
    network = Network().eval()
    (torch.jit.trace(network, torch.ones(1, 2)) if traced else torch.jit.script(network)).save("in")
    assert_same(read("in"), arrays(torch.jit.load("in").state_dict()))


def test_a_whole_module_reports_or_refuses_what_it_leaves():
    torch.save(Network(), "in")
    assert "'plain'" in streamvit.convert("in", "out.npz").notes[0]
    network = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    torch.save(torch.ao.quantization.quantize_dynamic(network), "in")
    assert "quantized" in refusal("in")


def test_tensors_that_pickle_saved_without_torch_save():
    Path("in.pkl").write_bytes(pickle.dumps({"x": torch.ones(1)}))
    assert "torch.save" in refusal("in.pkl")


def repack(change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile("in.pt") as old, zipfile.ZipFile("new.pt", "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return "new.pt"


def test_archives_that_were_packed_again():
    base = torch.randn(300, 200)
    state = {"late": base[200:], "early": base[:100].T}
    torch.save(state, "in.pt")
    assert_same(read(repack(lambda name, data: data, zipfile.ZIP_DEFLATED)), arrays(state))

    def swapped(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else data

    assert_same(read(repack(swapped)), arrays(torch.load("new.pt")))
    assert_same(read("new.pt"), arrays(state))
    assert "reaches past" in refusal(
        repack(lambda name, data: data[:-4] if "/data/" in name else data)
    )


def test_an_archive_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"x": torch.ones(3)}, "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile("in.pt").getinfo("in/data/0").CRC == 0
    assert streamvit.convert("in.pt", "out.npz").tensors_written == 1


def test_the_original_llava_in_torch_shards():
    state = {name: to_torch(value) for name, value in in_layout(llava(), "original").items()}
    Path("in").mkdir()
    save_torch_state_dict(state, "in", safe_serialization=False, max_shard_size=10_000)
    assert Path("in/pytorch_model.bin.index.json").exists()
    streamvit.convert("in", "out.ckpt", target="mindspore")
    assert_same(load_in_mindspore("out.ckpt"), expected.mindformers_llava(llava()))


def test_a_graph_that_repeats_itself_or_nests_without_end():
    loop = {"x": np.ones(1)}
    loop["again"] = loop
    Path("in").write_bytes(pickle.dumps(loop))
    assert list(read("in")) == ["x"]

    doubling = np.ones(1)
    for _ in range(60):
        doubling = [doubling, doubling]
    Path("in").write_bytes(pickle.dumps(doubling))
    assert "past a limit" in refusal("in")
    deep_tuple = b")" + b"\x85" * 200_000
    Path("in").write_bytes(b"\x80\x02}" + deep_tuple + deep_tuple + b"s.")
    assert "past a limit" in refusal("in")


RANKS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

def save(rank):
    dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=4)
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    whole = torch.load("whole.pt")
    placements = {
        "rows": (line, [Shard(0)]),
        "columns": (line, [Shard(1)]),
        "grid": (square, [Shard(1), Shard(0)]),
        "fewer rows than ranks": (line, [Shard(0)]),
        "replicated": (line, [Replicate()]),
    }
    model = {name: distribute_tensor(whole[name], *placements[name]) for name in whole}
    checkpoint.save({"model": model, "optim": {"state": model}, "step": 3}, checkpoint_id="in")
    dist.destroy_process_group()

torch.multiprocessing.start_processes(save, nprocs=4, start_method="fork")
"""


@pytest.mark.slow
def test_a_distributed_checkpoint_from_four_ranks():
    whole = {name: torch.randn(7, 9) for name in ("rows", "columns", "grid", "replicated")}
    whole["fewer rows than ranks"] = torch.randn(2, 3).to(torch.bfloat16)
    torch.save(whole, "whole.pt")
    command = [sys.executable, "-c", RANKS, Path("meeting").absolute().as_uri()]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=200)

    assert_same(read("in"), arrays(whole))
    assert torch.equal(streamvit.open("in")["grid"][2:6, 3::2].torch(), whole["grid"][2:6, 3::2])
    Path("in/__2_0.distcp").unlink()
    assert "__2_0.distcp" in refusal("in")
