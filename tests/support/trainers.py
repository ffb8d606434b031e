"""Four real ranks train a little, and save in every way that DeepSpeed and torch have.

    python -P trainers.py FOLDER

Beside each checkpoint, NAME.truth has the weights as the live ranks gathered them.
"""

import os
import sys
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import deepspeed
import peft
import torch
import torch.distributed.checkpoint as dcp
from deepspeed.utils import safe_get_full_fp32_param
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 4


class Net(nn.Module):
    """No size is a multiple of the ranks, and one is less."""

    def __init__(self):
        super().__init__()
        self.embed, self.frozen, self.middle = nn.Embedding(11, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.gate = nn.Linear(7, 1)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("table", torch.randn(5))
        self.register_buffer("transient", torch.randn(3), persistent=False)

    def forward(self, ids):
        hidden = self.middle(self.frozen(self.embed(ids)))
        return (self.head(hidden * self.gate(hidden)),)


def llama():
    sizes = {"hidden_size": 60, "intermediate_size": 99, "vocab_size": 333, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def wrapped():
    """With activation checkpointing around a trained layer, a frozen one and a shared one."""
    net = Net()
    net.middle.register_buffer("offset", torch.randn(2))
    for name in ("middle", "frozen", "head"):
        setattr(net, name, checkpoint_wrapper(getattr(net, name)))
    return net


def adapted():
    settings = {"use_dora": True, "modules_to_save": ["model.norm"], "init_lora_weights": False}
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], **settings))


def seeded(make):
    torch.manual_seed(0)
    return make()


def keep(name, truth):
    if distributed.get_rank() == 0:
        torch.save(truth, f"{name}.truth")


def zero(name, model, stage, bf16=True, steps=1, settings=(), **saving):
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [[each for each in trained if each.ndim == axes] for axes in (2, 1)]
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 30}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, **small, **dict(settings)},
    }
    model.to(torch.bfloat16 if bf16 else torch.float32)
    truth = {key: value.clone() for key, value in model.state_dict().items()}
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(steps):
        ids = torch.tensor([[1, distributed.get_rank()]])
        engine.backward(engine(ids)[0].float().square().mean())
        engine.step()
        engine.save_checkpoint(name, **saving)
    for key, each in model.named_parameters(remove_duplicate=False):
        if each.requires_grad:
            key = key.replace("_checkpoint_wrapped_module.", "")
            truth[key] = safe_get_full_fp32_param(each).clone()
    keep(name, truth)


def save_own(name, state):
    Path(name).mkdir(exist_ok=True)
    torch.save(state, f"{name}/model_world_size_{RANKS}_rank_{distributed.get_rank()}.pt")


def fully_sharded():
    line = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    keep("net", seeded(Net).state_dict())
    keep("llama", seeded(llama).state_dict())
    save_own("verl", fsdp.fully_shard(seeded(llama), mesh=line).state_dict())
    save_own("fsdp2-hybrid", fsdp.fully_shard(seeded(Net), mesh=grid).state_dict())
    hybrid = {"device_mesh": grid, "sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD}
    kinds, wrap = fsdp.StateDictType, fsdp.FullyShardedDataParallel
    for name, options, kind in [
        ("fsdp1", {}, kinds.SHARDED_STATE_DICT),
        ("fsdp1-mesh", {"device_mesh": line}, kinds.SHARDED_STATE_DICT),
        ("fsdp1-hybrid", hybrid, kinds.SHARDED_STATE_DICT),
        ("fsdp1-local", {}, kinds.LOCAL_STATE_DICT),
    ]:
        model = wrap(seeded(Net).requires_grad_(), device_id=torch.device("cpu"), **options)
        with wrap.state_dict_type(model, kind):
            save_own(name, model.state_dict())

    state = fsdp.fully_shard(seeded(Net), mesh=line).state_dict()
    save_own("fsdp2", state)
    save_own("fsdp2-nested", {"model": state, "step": 7})
    state = {name: each.clone() for name, each in state.items()}  # safetensors shares nothing.
    dcp.save(state, checkpoint_id="dcp-uncoordinated", use_collectives=False)
    as_safetensors = {"serialization_format": SerializationFormat.SAFETENSORS}
    writer = dcp.FileSystemWriter("dcp-safetensors", **as_safetensors)
    dcp.save({"model": state, "step": 7}, storage_writer=writer)
    files = {name: 1 + place % 2 for place, name in enumerate(state)}
    for name, mapping in [("safetensors", None), ("safetensors-in-two", files)]:
        writer = dcp.HuggingFaceStorageWriter(name, mapping, save_distributed=True)
        dcp.save(state, storage_writer=writer)

    state = fsdp.fully_shard(seeded(llama), mesh=line).state_dict()
    writer = dcp.HuggingFaceStorageWriter("safetensors-llama", save_distributed=True)
    dcp.save({name: each.clone() for name, each in state.items()}, storage_writer=writer)

    whole = seeded(lambda: torch.randn(5, 7))
    placed = {
        "both axes": [Shard(0), Shard(1)],
        "one axis twice": [Shard(0), Shard(0)],
        "columns": [Shard(1), Replicate()],
        "copies": [Replicate(), Replicate()],
    }
    save_own("grid", {name: distribute_tensor(whole, grid, each) for name, each in placed.items()})
    keep("grid", dict.fromkeys(placed, whole))
    save_own("partial", {"sum": distributed.tensor.DTensor.from_local(whole, line, [Partial()])})


def train(rank):
    fully_sharded()
    zero("zero1", seeded(Net), 1)
    zero("zero2", seeded(Net), 2, bf16=False, steps=2)
    zero("zero2-aligned", seeded(Net), 2, settings={"parameter_alignment": True})
    zero("zero3", seeded(Net), 3, steps=2)
    zero("zero3-unfrozen", seeded(Net), 3, exclude_frozen_parameters=True)
    zero("zero1-unfrozen", seeded(Net), 1, exclude_frozen_parameters=True)
    zero("zero1-llama", seeded(llama), 1)
    zero("zero2-wrapped", seeded(wrapped), 2)
    zero("zero3-wrapped", seeded(wrapped), 3)
    only_norms_stay_whole = {"stage3_param_persistence_threshold": 100}
    zero("checkpoint-5000", ungathered := seeded(llama), 3, settings=only_norms_stay_whole)
    ungathered.save_pretrained("stub")

    # As transformers' Trainer saves an adapter.
    zero("zero2-adapter", seeded(adapted), 2, bf16=False, exclude_frozen_parameters=True)
    state = peft.get_peft_model_state_dict(fsdp.fully_shard(seeded(adapted)))
    dcp.save({"model": state}, checkpoint_id="fsdp-adapter/pytorch_model_fsdp_0")
    if rank == 0:
        seeded(llama).save_pretrained("base")
        keep("fsdp-adapter", seeded(adapted).state_dict())
        for folder in ("zero2-adapter", "fsdp-adapter"):
            adapted().peft_config["default"].save_pretrained(folder)
        for folder in ("checkpoint-5000", "verl/huggingface", "safetensors-llama"):
            llama().config.save_pretrained(folder)


def launch(train, count):
    """Call `train` on each of so many ranks, in the folder that the command line names."""

    def join(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        meeting = Path("meeting").absolute().as_uri()
        distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=count)
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would call a compiler.
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        train(rank)
        distributed.barrier()

    os.chdir(sys.argv[1])
    torch.multiprocessing.start_processes(join, nprocs=count, start_method="fork")


if __name__ == "__main__":
    launch(train, RANKS)
