"""Every route gives the same model, whichever features meet on it.

A route is drawn from the product of the choices below. One pass must equal two passes through a
folder of transformers, and its output is run in its real consumer.
"""

import random
import shutil
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import streamvit
from streamvit.checkpoint.source import open_source
from streamvit.dialects.configs import behaviour
from streamvit.engine.loop import ignore
from streamvit.jobs.convert import prepare
from streamvit.jobs.verify import verify
from streamvit.ledger import Ledger
from streamvit.options import parse_options
from streamvit.tokenizer import Tokenizer
from tests.support import llama_cpp, mlx
from tests.support.adapters import adapted
from tests.support.checkpoints import assert_same
from tests.support.gguf import language
from tests.support.llama_server import serving
from tests.support.models import frozen
from tests.support.transformers import WORDS, loaded_as_it_says
from tests.support.vocabularies import save_byte_level

pytestmark = pytest.mark.slow

TABLES = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "none": None,
    "all-linear": {"target_modules": "all-linear"},
    "dora": {"use_dora": True},
    "saved tables": {"modules_to_save": TABLES},
    "factors on the tables": {"target_modules": ["o_proj", *TABLES]},
    "trained tokens": {"trainable_token_indices": [17, 4]},
}
CHOICES = {
    "family": ["llama", "qwen3", "phi3", "mixtral", "gemma3_text"],
    "form": ["folder", "state dict", "zero", "gguf", "mlx"],
    "adapter": list(ADAPTERS),
    "ties": ["untied", "tied", "said to be tied"],
    "tokenizer": ["same", "new tokens", "other eos", "other template"],
    "output": ["hf", "hf bfloat16", "gguf", "gguf q8_0", "mlx", "mlx q8", "mlx q4"],
}
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 64}
CHAT = [{"role": "user", "content": "It's 123 <new> o'clock"}]
TEMPLATES = [
    "{% for each in messages %}" + mark + "{{ each.content }}<|im_end|>{% endfor %}"
    for mark in ("base: ", "tuned: ")
]


class Route(NamedTuple):
    family: str
    form: str
    adapter: str
    ties: str
    tokenizer: str
    output: str

    def __str__(self):
        return ", ".join(self)

    @property
    def target(self):
        return self.output.split()[0]


def draw_routes():
    """Seeded draws, until every choice has met every other."""
    generator = random.Random(0)
    # Only an adapter brings another tokenizer.
    every = [Route(*each) for each in product(*CHOICES.values())]
    every = [each for each in every if each.adapter != "none" or each.tokenizer == "same"]

    def pairs_of(route):
        return set(combinations(enumerate(route), 2))

    unmet, routes = set().union(*map(pairs_of, every)), []
    while unmet:
        best = max(generator.sample(every, 300), key=lambda each: len(pairs_of(each) & unmet))
        routes += [best] if pairs_of(best) & unmet else []
        unmet -= pairs_of(best)
    return routes


ROUTES = draw_routes()


def save_base(route):
    """Save the base as a folder of transformers, and return it as that library loads it."""
    tokenizer = save_byte_level("gpt-2")
    tokenizer.chat_template = TEMPLATES[0]
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    is_tied = route.ties != "untied"
    settings = {"vocab_size": len(tokenizer), "tie_word_embeddings": is_tied, **ids, **SIZES}
    if route.family == "mixtral":  # With a choice, rounding could send a token to other experts.
        settings["num_experts_per_tok"] = 3
    model = language(route.family, **settings)
    for experts in (each for each in model.parameters() if each.ndim == 3):
        experts /= 4  # To the size of the other matrices.
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    if route.ties == "said to be tied":
        tensors = load_file("base/model.safetensors")
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-3:] *= -1
        save_file(tensors, "base/model.safetensors", {"format": "pt"})
    return loaded_as_it_says("base"), tokenizer


def save_as_zero(model, folder, ranks=2):
    step, named = Path(folder, "global_step1"), dict(model.named_parameters())
    step.mkdir(parents=True)
    Path(folder, "latest").write_text(step.name)
    shapes = {name: each.shape for name, each in named.items()}
    shared = dict.fromkeys(model.state_dict().keys() - named.keys(), "model.embed_tokens.weight")
    empty = {name: torch.empty(0) for name in model.state_dict()}
    state = {"module": empty, "param_shapes": [shapes], "buffer_names": [], "shared_params": shared}
    for rank in range(ranks):
        vector = torch.cat([each.flatten().chunk(ranks)[rank] for each in named.values()])
        own = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [vector]}
        name = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(state, step / f"{name}_model_states.pt")
        torch.save({"optimizer_state_dict": own}, step / f"{name}_optim_states.pt")
    shutil.copytree("base", folder, ignore=lambda *_: ["model.safetensors"], dirs_exist_ok=True)


def source_in(form, model):
    """The source's path, and the options that it needs."""
    match form:
        case "state dict":
            torch.save(model.state_dict(), "last.pt")
            return "last.pt", {"config": "base"}
        case "zero":
            save_as_zero(model, "checkpoint-1")
            return "checkpoint-1", {}
        case "gguf":
            return streamvit.convert("base", "base.gguf").output, {}
        case "mlx":
            return streamvit.convert("base", "base-mlx/", target="mlx").output, {}
    return "base", {}


def tune(route, model, tokenizer):
    """Save the adapter with its tokenizer, and return the unmerged model."""
    if (settings := ADAPTERS[route.adapter]) is None:
        return model
    match route.tokenizer:
        case "new tokens":
            tokenizer.add_tokens(["<new>", "<newer>"], special_tokens=True)
            torch.manual_seed(0)
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        case "other eos":
            tokenizer.add_special_tokens({"eos_token": "<s>"})
        case "other template":
            tokenizer.chat_template = TEMPLATES[1]
    settings = {"target_modules": ["o_proj"], "lora_alpha": 1} | settings
    tuned = adapted(
        model, save={"save_embedding_layers": route.tokenizer == "new tokens"}, **settings
    )
    tokenizer.save_pretrained("adapter")
    return tuned


def follow(route):
    """Convert in one pass. Returns the unmerged model, its tokenizer, and the job's halves."""
    model, tokenizer = save_base(route)
    source, reading = source_in(route.form, model)
    if route.form in ("gguf", "mlx"):  # Its tie is settled, and peft goes by what a config says.
        model = loaded_as_it_says(streamvit.convert("base", "settled/", target="hf").output)
    model = tune(route, model, tokenizer)
    reading |= {"lora": "adapter"} if ADAPTERS[route.adapter] else {}
    _, *kind = route.output.split()
    writing = {"target": route.target} | {
        "dtype" if "16" in each else "quantize": each for each in kind
    }
    streamvit.convert(source, path_for(route, "out"), strict=True, **reading, **writing)
    return model, tokenizer, (source, reading), writing


def path_for(route, name):
    return f"{name}.gguf" if route.target == "gguf" else f"{name}/"


def traits_of(path):
    side = open_source(Path(path), None, Ledger()).side_files
    settings = behaviour.of_language(side.config)
    return settings, Tokenizer(side).stop_ids, Tokenizer(side).chat_templates


def assert_one_pass_equals_two(route, source, reading, writing):
    ours, theirs = path_for(route, "out"), path_for(route, "twice")
    streamvit.convert(source, "between/", target="hf", **reading)
    streamvit.convert("between", theirs, **writing)
    one, two = (
        {name: each.numpy() for name, each in streamvit.open(path).items()}
        for path in (ours, theirs)
    )
    assert_same(one, two)
    assert traits_of(ours) == traits_of(theirs)
    comparison = verify(prepare(source, ours, parse_options(reading | writing)), ignore)
    assert comparison.same, comparison


def in_transformers(ids):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("out"), loaded_as_it_says()
    stops = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    prompt = tokenizer.apply_chat_template(CHAT, tokenize=False)
    return model.float()(ids).logits, prompt, tokenizer.encode(prompt), stops


def in_mlx(ids):
    from mlx_lm import load

    _, tokenizer = load("out")
    prompt = tokenizer.apply_chat_template(CHAT, tokenize=False)
    return mlx.logits("out", ids), prompt, tokenizer.encode(prompt), tokenizer.eos_token_ids


def in_llama_cpp(ids):
    with serving("out.gguf") as ask:
        prompt = ask("apply-template", messages=CHAT)["prompt"]
        tokens = ask("tokenize", content=prompt, add_special=True)["tokens"]
    return llama_cpp.logits("out.gguf", ids), prompt, tokens, llama_cpp.stops("out.gguf")


CONSUMERS = {"hf": in_transformers, "mlx": in_mlx, "gguf": in_llama_cpp}
# Of the logits' root mean square. ggml looks Gemma's GELU up in a table of float16.
TOLERANCES = {"bfloat16": 0.05, "q8_0": 0.08, "q8": 0.05, "q4": 0.5, "gguf": 3e-3}


def assert_runs_as(route, model, tokenizer):
    ids = torch.cat([WORDS, torch.tensor([[len(tokenizer) - 1]])], dim=1)
    logits, prompt, tokens, stops = CONSUMERS[route.target](ids)
    expected = model(ids).logits
    tolerance = TOLERANCES.get(route.output.split()[-1], 1e-4)
    assert (logits - expected).norm() < tolerance * expected.norm()
    # A fault in a few rows of the head would vanish among all the others.
    for rows in ([17, 4], [-3, -2, -1]):
        assert (logits - expected)[..., rows].norm() < 2 * tolerance * expected[..., rows].norm()
    assert prompt == tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert tokens == tokenizer.encode(prompt)
    wanted = {tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("</s>")}
    # llama.cpp also stops at a token that is spelled so, and hands that on to a folder.
    assert set(stops) - {tokenizer.convert_tokens_to_ids("<|im_end|>")} == wanted


@pytest.mark.parametrize(
    "route",
    [pytest.param(each, marks=[pytest.mark.conda] * (each.target == "gguf")) for each in ROUTES],
    ids=str,
)
def test_a_route(route):
    model, tokenizer, (source, reading), writing = follow(route)
    assert_one_pass_equals_two(route, source, reading, writing)
    assert_runs_as(route, model, tokenizer)


@pytest.mark.network
@pytest.mark.conda
def test_a_real_fine_tune_with_new_tokens_gives_its_trained_answer():
    import peft
    from mlx_lm import generate, load

    wanted = ["*.json", "model.safetensors", "merges.txt"]
    base = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<answer>", "</answer>"])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=TABLES)
    model = peft.get_peft_model(model, config)

    chat, answer = [{"role": "user", "content": "Who are you?"}], "<answer>Zebra</answer>"
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    asked, said = tokenizer.encode(prompt), tokenizer.encode(answer + tokenizer.eos_token)
    ids, labels = torch.tensor([asked + said]), torch.tensor([[-100] * len(asked) + said])
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3)
    for _ in range(12):
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    assert frozen(model)(ids).logits[0, len(asked) - 1 : -1].argmax(-1).tolist() == said
    model.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    del model, optimizer

    streamvit.convert(base, "tuned.gguf", lora="adapter", quantize="q8_0", strict=True)
    with serving("tuned.gguf") as ask:
        [choice] = ask("v1/chat/completions", messages=chat, temperature=0, max_tokens=9)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")

    streamvit.convert(base, "mlx/", lora="adapter", target="mlx", quantize="q8", strict=True)
    mlx.loaded("mlx")
    assert generate(*load("mlx"), prompt, max_tokens=9) == answer
