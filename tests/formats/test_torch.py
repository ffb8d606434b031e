import argparse
import os
import pickle
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import omegaconf
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from torch import nn

import streamvit
from tests.support import expected
from tests.support.checkpoints import assert_same, in_layout, llava, read, refusal
from tests.support.frameworks import from_torch, load_in_mindspore, to_torch


@pytest.fixture(params=["zip", "legacy", "protocol 5"])
def torch_save(request):
    def save(value):
        options = {"_use_new_zipfile_serialization": request.param == "zip"}
        torch.save(value, "in.pt", pickle_protocol=5 if "5" in request.param else 2, **options)
        return "in.pt"

    return save


def arrays(state):
    return {name: from_torch(tensor) for name, tensor in state.items()}


class Tagged(torch.Tensor):
    pass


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


def test_views_give_their_logical_values(torch_save):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    noted = nn.Parameter(base[0].clone())
    noted.note = "state"
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    state = {
        "whole": base,
        "tied": base,
        "second half": base[1],
        "transposed": base[0, 0].T,
        "stepped": base[:, ::2, 1:, 1::3],
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "expanded": base[0, 0, 0].expand(3, 5),
        "overlapping": base.flatten().unfold(0, 4, 1),
        "parameter": nn.Parameter(base * 2),
        "parameter with state": noted,
        "subclass": base.as_subclass(Tagged),
        "conjugate": numbers.conj(),
        "negative": numbers.clone().conj().imag,
        "negative integers": torch._neg_view(torch.arange(3)),
    }
    streamvit.convert(torch_save(state), "out.npz")
    assert_same(dict(np.load("out.npz")), arrays(state))


def test_a_training_checkpoint_runs_no_code(torch_save):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    network = Network()
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    checkpoint = {
        "optimizer": optimizer.state_dict(),
        "model": network.state_dict(),
        "args": argparse.Namespace(lr=1, path=Path("a"), seen={1, (2, 3)}, huge=1 << 4000),
        "config": omegaconf.OmegaConf.create({"a": {"b": [1, 2, {"c": None}]}}),
        "history": defaultdict(list, {(0, 1): [np.float64(0.5), b"raw" * 5000, "long" * 5000]}),
        "sparse": torch.eye(2).to_sparse(),
        "trap": Trap(),
    }
    report = streamvit.convert(torch_save(checkpoint), "out.npz")
    assert_same(dict(np.load("out.npz")), arrays(network.state_dict()))
    assert not Path("ran").exists()
    assert report.dropped["optimizer.state.0.exp_avg"] == "outside 'model'"
    assert report.tensors_read == report.tensors_written + len(report.dropped)
    assert "under 'model', and not 'optimizer', 'args'" in report.notes[0]


def test_a_whole_pickled_module_gives_its_state_dict(torch_save):
    network = nn.ModuleDict({"model": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})
    network.register_buffer("cache", torch.ones(1), persistent=False)
    assert_same(read(torch_save(network)), arrays(network.state_dict()))
    assert_same(read(torch_save({"ema": network, "epoch": 1})), arrays(network.state_dict()))


@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_gives_the_names_of_state_dict(traced):
    network = Network().eval()
    (torch.jit.trace(network, torch.ones(1, 2)) if traced else torch.jit.script(network)).save("in")
    assert_same(read("in"), arrays(torch.jit.load("in").state_dict()))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantised"),
        (lambda: torch.ones(2).untyped_storage(), "bare storage"),
        (lambda: np.array([{}]), "'|O"),
        (lambda: np.ma.array([1.0]), "plain NumPy array"),
    ],
)
def test_a_tensor_that_cannot_be_decoded_is_never_omitted(torch_save, make, cause):
    message = refusal(torch_save({"fine": torch.ones(1), "odd": make()}))
    assert "'odd'" in message
    assert cause in message


def test_a_whole_module_reports_or_refuses_what_it_leaves():
    torch.save(Network(), "in")
    assert "'plain'" in streamvit.convert("in", "out.npz").notes[0]
    network = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    torch.save(torch.ao.quantization.quantize_dynamic(network), "in")
    assert "quantised" in refusal("in")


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


RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=4)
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
"""


def test_a_distributed_checkpoint_from_four_ranks():
    whole = {name: torch.randn(7, 9) for name in ("rows", "columns", "grid", "replicated")}
    whole["fewer rows than ranks"] = torch.randn(2, 3).to(torch.bfloat16)
    torch.save(whole, "whole.pt")
    command = [sys.executable, "-c", RANK, Path("meeting").absolute().as_uri()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(4)]
    assert [rank.wait(timeout=200) for rank in ranks] == [0] * 4

    assert_same(read("in"), arrays(whole))
    assert torch.equal(streamvit.open("in")["grid"][2:6, 3::2].torch(), whole["grid"][2:6, 3::2])
    Path("in/__2_0.distcp").unlink()
    assert "__2_0.distcp" in refusal("in")
