"""Faults are planted in the plan, where comparing the output with that plan cannot find them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import streamvit
from streamvit.dialects.configs.gguf import language as gguf_language
from streamvit.engine.loop import ignore
from streamvit.jobs.convert import prepare
from streamvit.jobs.verify import verify
from streamvit.ledger import Ledger
from streamvit.options import parse_options
from streamvit.steps import ties, translate
from streamvit.targets import mlx, traits
from streamvit.targets.gguf import metadata
from streamvit.targets.plain import configs
from streamvit.tensor.in_memory import held
from tests.support.adapters import adapted
from tests.support.gguf import language
from tests.support.transformers import folder_of, new_vit
from tests.support.vocabularies import with_tokenizer

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 64, "num_attention_heads": 8, "intermediate_size": 128}
OUTPUTS = [
    ("out.gguf", {}),
    ("out.gguf", {"quantize": "q8_0"}),
    ("out/", {"target": "mlx", "quantize": "q4"}),
    ("out/", {"target": "hf", "dtype": "bfloat16"}),
]


def faults(output, source="in", **options):
    """What `verify` finds in an output that is exactly as planned."""
    streamvit.convert(source, output, overwrite=True, **options)
    comparison = verify(prepare(source, output, parse_options(options)), ignore)
    assert not [*comparison.differences, *comparison.only_in_first, *comparison.only_in_second]
    assert comparison.same == (not comparison.faults)
    return " ".join(comparison.faults)


def after(monkeypatch, module, name, edit):
    """Have a function's result pass through `edit`."""
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **named: edit(function(*given, **named)))


def without_the_ledgers_checks(monkeypatch):
    def entering(self, tensors):
        self.written.extend(tensors := list(tensors))
        return iter(tensors)

    monkeypatch.setattr(Ledger, "account", entering)
    monkeypatch.setattr(traits, "account", lambda *_: None)


@pytest.mark.parametrize(("output", "options"), OUTPUTS[:3], ids=str)
def test_a_lost_head(output, options, monkeypatch):
    folder_of(model := language("qwen2", tie_word_embeddings=True, **WIDE))
    adapted(model, modules_to_save=["embed_tokens", "lm_head"])
    options = options | {"lora": "adapter"}
    assert not faults(output, **options)

    monkeypatch.setattr(ties, "omits_head", lambda *_: True)
    with pytest.raises(streamvit.Error, match=r"would lose 'lm_head\.weight'"):
        streamvit.convert("in", output, overwrite=True, **options)
    without_the_ledgers_checks(monkeypatch)
    found = faults(output, **options)
    assert "ties the head to the embedding" in found
    assert "differs in 'head'" in found


def _with_another_base(fields):
    return {
        key: 1e4 if key.endswith(("freq_base", "rope_theta")) else fields[key] for key in fields
    }


@pytest.mark.parametrize(
    ("output", "options", "module", "function"),
    [(*OUTPUTS[1], gguf_language, "keys_of"), (*OUTPUTS[2], mlx, "adapted")],
)
def test_a_wrong_rotary_base(output, options, module, function, monkeypatch):
    folder_of(language("llama", **WIDE))
    assert not faults(output, **options)

    def edit(fields):
        return _with_another_base({key: fields[key] for key in fields if key != "rope_parameters"})

    after(monkeypatch, module, function, edit)
    said = "The setting rope_theta is 10000.0, where the source has 70.0."
    with pytest.raises(streamvit.Error, match=said) as refusal:
        streamvit.convert("in", output, overwrite=True, **options)
    assert refusal.value.kind == "internal"
    without_the_ledgers_checks(monkeypatch)
    assert faults(output, **options) == said


@pytest.mark.parametrize(
    "name", ["llama, linear", "llama, llama3", "qwen2, yarn", "phi3, longrope"]
)
def test_a_lost_rotary_scaling(name, monkeypatch):
    folder_of(language(name))
    assert not faults("out.gguf")
    scaling = re.compile(r"rope\.scaling|rope_f")
    after(
        monkeypatch,
        gguf_language,
        "keys_of",
        lambda old: {k: old[k] for k in old if not scaling.search(k)},
    )
    with pytest.raises(streamvit.Error, match="lacks the source's setting"):
        streamvit.convert("in", "lost.gguf")


@pytest.mark.parametrize(("output", "options"), OUTPUTS, ids=str)
def test_two_matrices_that_are_swapped(output, options, monkeypatch):
    def swapped(tensors):
        twins = {"block.1.k.weight": "block.1.v.weight", "block.1.v.weight": "block.1.k.weight"}
        return (replace(each, name=twins.get(each.name, each.name)) for each in tensors)

    folder_of(language("llama", **WIDE))
    after(monkeypatch, ties, "for_target", swapped)
    assert "differs in 'block.1.k.weight', 'block.1.v.weight' by" in faults(output, **options)


def test_a_vit_in_one_file_that_is_transposed(monkeypatch):
    def transposed(tensors):
        for each in tensors:
            is_hit = each.name == "blocks.0.attn.proj.weight"
            yield replace(each, array=each.array.permute((1, 0))) if is_hit else each

    folder_of(new_vit())
    assert not faults("out.pth", target="timm", image_size=12)
    after(monkeypatch, translate, "write", transposed)
    assert "differs in 'block.0.out.weight'" in faults("out.pth", target="timm", image_size=12)


@pytest.mark.parametrize(
    ("key", "said"),
    [
        (r"\.eo._token_id", "stop token"),
        ("tokenizer.chat_template", "chat template default"),
    ],
)
def test_a_lost_stop_token_or_template(key, said, monkeypatch):
    stop = with_tokenizer("gpt-2").convert_tokens_to_ids("<tool>")
    Path("in/generation_config.json").write_text(json.dumps({"eos_token_id": [stop]}))
    assert not faults("out.gguf")
    after(
        monkeypatch,
        metadata,
        "of_language",
        lambda old: {k: old[k] for k in old if not re.search(key, k)},
    )
    with pytest.raises(streamvit.Error, match=f"lacks the source's {said}"):
        streamvit.convert("in", "lost.gguf")
    without_the_ledgers_checks(monkeypatch)
    assert f"lacks the source's {said}" in faults("out.gguf")


def test_a_lost_key_of_a_gguf(monkeypatch):
    streamvit.convert(folder_of(language("llama")), "in.gguf")
    assert streamvit.convert("in.gguf", "out/").omitted["key general.type"]
    after(monkeypatch, metadata, "of_language", lambda old: {**old, "general.type": "other"})
    with pytest.raises(streamvit.Error, match=r"The key general\.type is 'other'"):
        streamvit.convert("in.gguf", "out.gguf")


def test_a_wrong_activation_of_a_tower(monkeypatch):
    def edit(description):
        config = description.configs["config.json"] | {"hidden_act": "gelu"}
        return replace(description, configs={"config.json": config})

    after(monkeypatch, configs, "_following_options", edit)
    with pytest.raises(streamvit.Error, match="activation is 'gelu', where the source has 'relu'"):
        streamvit.convert(folder_of(new_vit(hidden_act="relu")), "out/", target="hf")


def test_a_lost_tensor_that_was_generated(monkeypatch):
    after(monkeypatch, translate, "write", lambda old: (t for t in old if not t.generated))
    with pytest.raises(streamvit.Error, match=r"would lose .*\(generated\)"):
        streamvit.convert(folder_of(new_vit()), "out.pth", target="timesformer", frames=2)


@pytest.mark.parametrize("options", [{"quantize": "q4_0"}, {"target": "mlx", "quantize": "q4"}])
def test_a_matrix_at_half_its_size_is_no_rounding_even_in_four_bits(options, monkeypatch):
    def halved(tensors):
        for each in tensors:
            is_hit = each.name == "block.0.down.weight"
            yield replace(each, array=held(each.numpy() / 2)) if is_hit else each

    folder_of(language("llama", **WIDE))
    after(monkeypatch, ties, "for_target", halved)
    output = "out/" if "target" in options else "out.gguf"
    assert "differs in 'block.0.down.weight' by" in faults(output, **options)


@pytest.mark.parametrize("target", ["hf", None])
def test_blocks_that_the_user_drops_are_no_fault(target):
    folder_of(language("gemma3_text"))
    assert not faults("out/", target=target, drop="*layers.1.*")


def test_a_rotary_base_that_float32_rounds_is_no_fault():
    folder_of(language("llama", rope_parameters={"rope_type": "default", "rope_theta": 283461213}))
    assert not faults("out.gguf")


def test_a_tokenizers_key_that_changes_from_gguf_to_gguf(monkeypatch):
    with_tokenizer("gpt-2")
    streamvit.convert("in", "in.gguf")
    wrong = {"tokenizer.ggml.pre": "qwen2"}
    after(monkeypatch, metadata.vocabulary, "keys_of", lambda old: old | wrong)
    with pytest.raises(streamvit.Error, match=r"tokenizer\.ggml\.pre is 'qwen2'"):
        streamvit.convert("in.gguf", "out.gguf")
