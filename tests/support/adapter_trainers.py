"""Two real ranks train an adapter, and save it as a trainer does without gathering it.

    python -P adapter_trainers.py FOLDER

Beside each checkpoint, NAME.truth has the weights as the live ranks gathered them.
"""

from tests.support.trainers import keep, launch, seeded, zero  # First, for DeepSpeed's settings.

# isort: split
import peft
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed import fsdp
from transformers import AutoModelForCausalLM


def adapted():
    settings = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    config = peft.LoraConfig(r=3, init_lora_weights=False, **settings)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)


def train(rank):
    model = fsdp.fully_shard(seeded(adapted))
    state = {key: each for key, each in model.named_parameters() if each.requires_grad}
    dcp.save({"model": state}, checkpoint_id="fsdp/pytorch_model_fsdp_0")
    keep("fsdp", {key: each.full_tensor().detach() for key, each in state.items()})
    zero("zero2", seeded(adapted), 2, bf16=False)
    model, none_stay_whole = seeded(adapted), {"stage3_param_persistence_threshold": 0}
    zero("zero3", model, 3, bf16=False, settings=none_stay_whole, exclude_frozen_parameters=True)
    if rank == 0:
        for folder in ("fsdp", "zero2", "zero3", "stub"):
            model.peft_config["default"].save_pretrained(folder)
        held = {key: each.clone() for key, each in model.state_dict().items() if "lora_" in key}
        save_file(held, "stub/adapter_model.safetensors")


if __name__ == "__main__":
    launch(train, 2)
