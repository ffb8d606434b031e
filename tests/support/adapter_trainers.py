"""Two real ranks train an adapter, and save it as a trainer does without gathering it.

    python -P adapter_trainers.py FOLDER

Beside each checkpoint, NAME.truth has the adapter's weights as the live ranks gathered them.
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
from safetensors.torch import save_file
from torch import distributed
from torch.distributed import fsdp
from transformers import AutoModelForCausalLM

RANKS = 2


def wrapped():
    torch.manual_seed(0)
    settings = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    config = peft.LoraConfig(r=3, init_lora_weights=False, **settings)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)


def keep(name, model, gather):
    truth = {key: gather(each) for key, each in model.named_parameters() if each.requires_grad}
    if distributed.get_rank() == 0:
        torch.save(truth, f"{name}.truth")
        model.peft_config["default"].save_pretrained(name)


def zero(name, stage, **saving):
    model = wrapped()
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    small |= {"stage3_param_persistence_threshold": 0}  # Or every rank would hold it all.
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage, **small}}
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.tensor([[1, 2 + distributed.get_rank()]]))[0].square().mean())
    engine.step()
    engine.save_checkpoint(name, **saving)
    keep(name, model, lambda each: safe_get_full_fp32_param(each).clone())
    return model


def train(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    meeting = Path("meeting").absolute().as_uri()
    distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would call a compiler.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)

    model = fsdp.fully_shard(wrapped())
    state = {key: each for key, each in model.named_parameters() if each.requires_grad}
    dcp.save({"model": state}, checkpoint_id="fsdp/pytorch_model_fsdp_0")
    keep("fsdp", model, lambda each: each.full_tensor().detach())
    zero("zero2", 2)
    model = zero("zero3", 3, exclude_frozen_parameters=True)
    if rank == 0:
        model.peft_config["default"].save_pretrained("stub")
        held = {key: each.clone() for key, each in model.state_dict().items() if "lora_" in key}
        save_file(held, "stub/adapter_model.safetensors")
    distributed.barrier()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    torch.multiprocessing.start_processes(train, nprocs=RANKS, start_method="fork")
