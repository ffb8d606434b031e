"""MLX itself is the oracle: its converters for the bits, and its classes for the logits."""

import importlib
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import mlx_vlm.utils
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import streamvit
from bench.samples import Stack, write_llama_and_adapter
from streamvit.engine.loop import ignore
from streamvit.jobs.convert import prepare
from streamvit.jobs.inspect import inspect
from streamvit.jobs.verify import verify
from streamvit.options import Options, parse_options
from streamvit.quantization import mlx
from tests.support import families
from tests.support.adapters import adapted
from tests.support.models import assert_close, images, pretrained, randomised
from tests.support.processes import peak_mebibytes
from tests.support.transformers import (
    IMAGE_TOKEN,
    WORDS,
    config_in,
    edit_config,
    folder_of,
    loaded_as_it_says,
    new_vit,
)

pytestmark = pytest.mark.slow

mx.disable_compile()  # On a CPU, that runs a C++ compiler.

# Rows of whole groups, but for those of the MLP's last matrix.
WIDE = {"hidden_size": 64, "num_attention_heads": 8, "intermediate_size": 96}
TOWER = {"hidden_size": 64, "num_attention_heads": 4}
OWN = {
    "mistral": {"sliding_window": None},
    "gemma2": {"sliding_window": 64, "max_position_embeddings": 64},
    "mixtral": {"intermediate_size": 128},
    "qwen3_moe": {"moe_intermediate_size": 64},
}
LANGUAGES = list(families.LANGUAGES)
TYPES, DTYPES = [None, "q4", "q8"], [torch.bfloat16, torch.float16, torch.float32]
TILES = {"image_grid_pinpoints": [[8, 16], [16, 8]]}


@pytest.fixture(autouse=True)
def _transformers_keeps_its_processors(monkeypatch):
    """mlx-vlm puts its own in their place, for the whole process."""
    auto = transformers.AutoProcessor
    monkeypatch.setattr(auto, "from_pretrained", vars(auto)["from_pretrained"])


def text(kind, **settings):
    return families.text(kind) | WIDE | OWN.get(kind, {}) | settings


def language(kind, **settings):
    config = transformers.AutoConfig.for_model(**text(kind, **settings))
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def composed(name, tower, kind, **fields):
    vision = families.tower(tower, **TOWER) if tower else families.VISION | TOWER
    parts = {"vision_config": vision, "text_config": text(kind)}
    return families.build(f"{name}ForConditionalGeneration", **parts, **fields)


def llava(name="Llava", tower="clip_vision_model", kind="llama", **fields):
    return composed(name, tower, kind, image_token_index=IMAGE_TOKEN, **fields)


def qwen2_5_vl():
    config = families.qwen2_5_vl().config
    config.text_config.update(WIDE)
    config.vision_start_token_id = WORDS[0, 0].item()  # mlx-vlm finds pictures by it.
    config.vision_config.out_hidden_size = 64
    return randomised(transformers.Qwen2_5_VLForConditionalGeneration(config))


VLMS = {
    "llava": llava,
    "llava, tied qwen2": lambda: llava(kind="qwen2", tie_word_embeddings=True),
    "llava_next": lambda: llava("LlavaNext", kind="mistral", **TILES),
    "llava_onevision": lambda: llava("LlavaOnevision", "siglip_vision_model", "qwen2", **TILES),
    "smolvlm": lambda: composed("SmolVLM", "", "llama", image_token_id=IMAGE_TOKEN, pad_token_id=0),
    "idefics3": lambda: composed(
        "Idefics3", "", "llama", image_token_id=IMAGE_TOKEN, pad_token_id=0
    ),
    "gemma3": lambda: llava("Gemma3", "siglip_vision_model", "gemma3_text", mm_tokens_per_image=4),
    "qwen2_5_vl": qwen2_5_vl,
}


def rope(kind, **scaling):
    parameters = {"rope_type": kind, "rope_theta": 70.0, **scaling}
    return {"rope_parameters": parameters, "max_position_embeddings": 64}


def convert(source="in", output="out", **options):
    return streamvit.convert(source, output, target="mlx", overwrite=True, **options)


def weights_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: each for file in files for name, each in load_file(file).items()}


def assert_same_bits(ours="out", theirs="theirs"):
    found, expected = weights_in(ours), weights_in(theirs)
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        assert (found[name].dtype, found[name].shape) == (each.dtype, each.shape), name
        assert torch.equal(found[name].view(torch.uint8), each.view(torch.uint8)), name
    for key in ("quantization", "quantization_config"):
        assert config_in(ours).get(key) == config_in(theirs).get(key)


def by_mlx(converter, source, quantize):
    shutil.rmtree("theirs", ignore_errors=True)
    converter(str(source), "theirs", quantize=bool(quantize), q_bits=int((quantize or "q4")[1]))


def readable_by_mlx(folder="in"):
    """Its converters want a tokenizer, and the fields that transformers 5 no longer saves."""
    convert(folder, "plain")
    shutil.copy("plain/config.json", folder)
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def logits_in_mlx(folder="out"):
    model, _ = mlx_lm.utils.load_model(Path(folder))
    return torch.tensor(np.array(model(mx.array(WORDS.numpy()))))


@pytest.mark.parametrize("quantize", TYPES)
@pytest.mark.parametrize("kind", LANGUAGES)
def test_the_tensors_are_those_of_mlx_lm(kind, quantize):
    """Each family meets each dtype, and so does each type."""
    dtype = DTYPES[(LANGUAGES.index(kind) + TYPES.index(quantize)) % len(DTYPES)]
    readable_by_mlx(folder_of(language(kind).to(dtype)))
    convert(quantize=quantize)
    by_mlx(mlx_lm.convert, "in", quantize)
    assert_same_bits()
    with safe_open(next(Path("out").glob("*.safetensors")), "pt") as file:
        assert file.metadata() == {"format": "mlx"}


@pytest.mark.network
def test_a_real_model_is_quantized_as_by_mlx_lm():
    name, patterns = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    source = snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*"])
    assert not convert(source, quantize="q4").warnings
    by_mlx(mlx_lm.convert, source, "q4")
    assert_same_bits()
    _, tokenizer = mlx_lm.load("out", lazy=True)
    assert "<|im_start|>" in tokenizer.chat_template


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_awkward_groups_in_many_pieces(dtype, bits):
    values = torch.randn(3, 700, 192, generator=torch.Generator().manual_seed(0))
    rows = values[0]
    rows[:8] = torch.tensor([0.0, -0.0, 1, -1, 1e-8, -3e-6, 6e4, -6e4])[:, None]
    rows[8:40], rows[40:70] = rows[8:40].abs(), -rows[40:70].abs()
    rows[70:99], rows[99:130] = rows[70:99].round(), rows[99:130].clamp(-1, 1)
    rows[130:160] *= 1e-7
    rows[160:170], rows[170:180] = rows[160:170].clamp(max=0), rows[170:180].clamp(min=-0.0)
    save_file({"weight": values.to(dtype)}, "in.safetensors")
    [tensor] = streamvit.stream("in.safetensors")
    expected = mx.quantize(mx.load("in.safetensors")["weight"], bits=bits)
    for ours, theirs in zip(mlx.quantized(tensor, bits), expected, strict=True):
        assert ours.numpy().tobytes() == np.array(theirs.view(mx.uint8)).tobytes()
        assert ours[1, 5:9, 1:].numpy().tobytes() == ours.numpy()[1, 5:9, 1:].tobytes()


SETTINGS = [
    *((kind, {}) for kind in LANGUAGES),
    *((kind, {"tie_word_embeddings": True}) for kind in ("llama", "phi3", "qwen3_moe")),
    ("gemma3_text", {"tie_word_embeddings": False}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
    ("llama", rope("linear", factor=2.0)),
    ("llama", rope("dynamic", factor=2.0)),
    ("llama", rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=16)),
    ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=16, mscale=3.0)),
    ("llama", rope("yarn", factor=4.0, mscale=3.0, mscale_all_dim=0.5)),
    ("phi3", rope("default", partial_rotary_factor=0.5)),
    ("llama", {"sliding_window": 4, "layer_types": ["sliding_attention"] * 2}),  # It has none.
]


@pytest.mark.parametrize(("kind", "settings"), SETTINGS, ids=str)
def test_mlx_lm_computes_as_transformers(kind, settings):
    model = language(kind, attn_implementation="eager", **settings)
    assert not convert(folder_of(model)).warnings
    assert_close(logits_in_mlx(), model(WORDS).logits, 1e-4)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gemma2"])
def test_a_config_may_leave_out_the_defaults_of_transformers(kind):
    def terse(config):
        usual = transformers.AutoConfig.for_model(kind).to_dict()
        return {key: each for key, each in config.items() if each != usual.get(key, ...)}

    usual = {"query_pre_attn_scalar": 256} if kind == "gemma2" else {"norm_topk_prob": False}
    model = language(kind, attn_implementation="eager", **usual)
    edit_config(folder_of(model), lambda config: terse(config) | {"model_type": kind})
    convert()
    assert_close(logits_in_mlx(), model(WORDS).logits, 1e-4)


def logits_in_mlx_vlm(model, folder="out"):
    """For the inputs that transformers gets. Returns both."""
    given = {}

    def record(module, arguments, keywords):
        given.update(keywords)
        if model.config.model_type == "gemma3":  # So that a picture's tokens see each other.
            keywords["token_type_ids"] = (keywords["input_ids"] == IMAGE_TOKEN).int()

    model.register_forward_pre_hook(record, with_kwargs=True)
    expected = families.result_of(model)
    inputs = {name: mx.array(each.numpy()) for name, each in given.items()}
    ids, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values")
    found = mlx_vlm.utils.load_model(Path(folder))(ids, pixels, mask=None, **inputs)
    return torch.tensor(np.array(found.logits)), expected


def test_llava_next_differs_only_in_the_order_of_its_tiles():
    model, picture = VLMS["llava_next"](), images(8)[:1]
    [warning] = convert(folder_of(model)).warnings
    assert "tiles" in warning
    ours = mlx_vlm.utils.load_model(Path("out"))
    words = ours.language_model(mx.array(WORDS.numpy())).logits
    assert_close(torch.tensor(np.array(words)), model(WORDS).logits, 1e-4)
    pixels = mx.array(picture.permute(0, 2, 3, 1).numpy())
    found = ours.multi_modal_projector(ours.vision_tower(pixels, output_hidden_states=True)[-1][-1])
    expected = model.model.multi_modal_projector(model.model.vision_tower(picture)[0])
    assert_close(torch.tensor(np.array(found)), expected, 1e-3)
    assert ours.image_newline.tolist() == model.model.image_newline.tolist()


@pytest.mark.parametrize("name", [name for name in VLMS if name != "llava_next"])
def test_mlx_vlm_computes_as_transformers(name):
    model = VLMS[name]()
    assert not convert(folder_of(model)).warnings
    assert_close(*logits_in_mlx_vlm(model), 2e-3)


@pytest.mark.parametrize("name", VLMS)
def test_the_tensors_are_those_of_mlx_vlm(name, monkeypatch):
    monkeypatch.setattr(mlx_vlm.utils, "load_processor", lambda *_, **__: None)
    streamvit.convert(folder_of(VLMS[name]().bfloat16(), "saved"), "in", target="hf")
    readable_by_mlx()
    if "tied" in name:  # Its converter refuses the copy.
        headless = {
            key: each.clone() for key, each in weights_in("in").items() if "lm_h" not in key
        }
        save_file(headless, next(Path("in").glob("*.safetensors")))
    for quantize in (None, "q4"):
        convert("saved", quantize=quantize)
        by_mlx(importlib.import_module("mlx_vlm.convert").convert, "in", quantize)
        assert_same_bits()
    mlx_vlm.utils.load_model(Path("out"))


def test_an_adapter_is_merged_before_quantizing():
    model = language("llama").bfloat16()
    folder_of(model)
    adapted(model)
    streamvit.convert("in", "merged", lora="adapter")
    readable_by_mlx("merged")
    by_mlx(mlx_lm.convert, "merged", "q4")
    convert(lora="adapter", quantize="q4")
    assert_same_bits()
    for lora in ("adapter", None):
        options = parse_options({"target": "mlx", "quantize": "q4", "lora": lora})
        assert verify(prepare("in", "out", options), ignore).same == bool(lora)


def test_a_cast_comes_before_quantizing_and_shards_load():
    model = language("mixtral")
    convert(folder_of(model), quantize="q8", dtype="float16", max_shard_size="50KB")
    readable_by_mlx(folder_of(model.half(), "half"))
    by_mlx(mlx_lm.convert, "half", "q8")
    assert_same_bits()
    assert torch.equal(logits_in_mlx(), logits_in_mlx("theirs"))


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_stored_head_goes_only_if_it_is_the_embedding(is_trained):
    model = language("qwen3")
    if not is_trained:
        model.lm_head.weight.data = model.model.embed_tokens.weight.clone()
    edit_config(folder_of(model), lambda config: config | {"tie_word_embeddings": True})
    assert ("lm_head.weight" in convert().dropped) != is_trained
    assert_close(logits_in_mlx(), model(WORDS).logits, 1e-4)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("layer", ["self_attn.q_proj", "mlp.down_proj", "input_layernorm"])
def test_a_weight_that_is_not_finite_is_refused_by_name(layer, value):
    model, name = language("llama").bfloat16(), f"model.layers.1.{layer}.weight"
    model.get_parameter(name).view(-1)[-5] = value
    with pytest.raises(streamvit.Error, match=f"'{name}' holds a NaN"):
        convert(folder_of(model), quantize="q4")
    assert not weights_in("out")


REFUSED = {
    "has no vit": new_vit,
    "takes a granite": lambda: randomised(
        transformers.GraniteForCausalLM(transformers.GraniteConfig(**families.LANGUAGE))
    ),
    "takes a mistral": lambda: llava(kind="mistral"),
    "and a qwen3. mlx has no place": lambda: llava(kind="qwen3"),
    "The source is a llava, of a siglip": lambda: llava(tower="siglip_vision_model"),
    "activation of 'relu'": lambda: language("llama", hidden_act="relu"),
    "of the type linear": lambda: language("mixtral", **rope("linear", factor=2.0)),
    "attention_factor=2": lambda: language(
        "llama", **rope("yarn", factor=2.0, attention_factor=2.0)
    ),
    "no biases": lambda: language("qwen3", attention_bias=True),
    "heads that add up": lambda: language("mixtral", head_dim=6),
    "embedding for its head": lambda: language("gemma2", tie_word_embeddings=False),
    "softcapping=null": lambda: language("gemma2", attn_logit_softcapping=None),
    "layer_types": lambda: language(
        "gemma3_text", layer_types=["full_attention", "sliding_attention"]
    ),
    "float64": lambda: language("llama").double(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_mlx_would_compute_otherwise_is_refused(message):
    with pytest.raises(streamvit.Error, match=message):
        convert(folder_of(REFUSED[message]()))


def test_the_language_model_of_a_composition():
    model = qwen2_5_vl()
    convert(folder_of(model), part="language")
    assert_close(logits_in_mlx(), model(WORDS).logits, 1e-4)


def test_a_mistral_with_some_full_blocks_keeps_its_window():
    kinds = {"layer_types": ["sliding_attention", "full_attention"]}
    edit_config(folder_of(language("mistral", sliding_window=4)), lambda config: config | kinds)
    assert not convert().warnings
    expected = pretrained(transformers.AutoModelForCausalLM, "in")(WORDS).logits
    assert_close(logits_in_mlx(), expected, 1e-4)


def test_one_file_is_a_warning():
    folder_of(language("llama"))
    assert any("only a folder" in each for each in convert("in", "one.safetensors").warnings)


@pytest.mark.parametrize("kind", ["mistral", "mixtral", "phi3", "gemma2"])
def test_a_window_that_mlx_lacks_becomes_the_context(kind):
    model = language(kind, sliding_window=5, attn_implementation="eager")
    report = convert(folder_of(model))
    assert config_in()["max_position_embeddings"] == 5
    assert "setting max_position_embeddings" in report.omitted
    assert_close(logits_in_mlx()[:, :5], model(WORDS).logits[:, :5], 1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"attention_bias": True}),
        ("qwen2", {}),
        ("phi3", rope("default", partial_rotary_factor=0.5)),
        ("qwen3", {}),  # Its class ignores the setting.
    ],
)
def test_a_source_with_rope_traditional(kind, settings):
    convert(folder_of(language(kind, **settings)), "theirs")
    edit_config("theirs", lambda config: config | {"rope_traditional": True})
    expected = logits_in_mlx("theirs")
    streamvit.convert("theirs", "back/", target="hf", strict=True)
    assert_close(loaded_as_it_says("back")(WORDS).logits, expected, 1e-4)
    assert verify(prepare("theirs", "back/", parse_options({"target": "hf"})), ignore).same
    convert("theirs")
    assert_close(logits_in_mlx(), expected, 1e-4)


@pytest.mark.parametrize("odd", [{"attention_factor": 1.5}, {"factor": 16.0}])
def test_a_longrope_of_another_strength_is_refused(odd):
    factors = dict.fromkeys(["long_factor", "short_factor"], (1.0, 2.0, 3.0, 4.0))
    settings = rope("longrope", **{key: [*each] for key, each in factors.items()}, **odd)
    folder_of(language("phi3", original_max_position_embeddings=16, **settings))
    with pytest.raises(streamvit.Error, match="attention_factor"):
        convert()


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3_moe", *VLMS])
def test_an_mlx_folder_is_read_as_one(name):
    model = VLMS[name]() if name in VLMS else language(name)
    convert(folder_of(model))
    assert inspect("in", Options()).dialect == "hf"
    assert inspect("out", Options()).dialect == ("hf" if name == "llama" else "mlx")
    assert not streamvit.convert("out", "back", target="hf").warnings
    assert_close(families.result_of(pretrained(type(model), "back")), families.result_of(model))


@pytest.mark.parametrize(("bits", "size"), [(4, 64), (3, 32), (6, 64)])
def test_a_quantized_folder_needs_dequantizing(bits, size):
    readable_by_mlx(folder_of(language("qwen3_moe")))
    mlx_lm.convert("in", "packed", quantize=True, q_bits=bits, q_group_size=size)
    with pytest.raises(streamvit.Error, match="Add --dequantize"):
        streamvit.convert("packed", "back", target="hf")
    assert "--target hf" in str(streamvit.convert("packed", "kept/", dequantize=True).warnings)
    streamvit.convert("packed", "back", target="hf", dequantize=True)
    assert not any("quantization" in key for key in config_in("back"))
    model = pretrained(transformers.Qwen3MoeForCausalLM, "back")
    assert_close(model(WORDS).logits, logits_in_mlx("packed"), 1e-4)


def test_memory_is_bounded():
    write_llama_and_adapter(Path("big"), Stack(1, 1024, 64, 8), vocabulary=64000)
    assert peak_mebibytes("big", "out", "--target", "mlx", "--quantize", "q4") < 100
