"""Tiny models with the settings that llama.cpp can hold, and GGUF files read by its own library."""

import struct

import gguf
import tokenizers
import transformers

from tests.support.families import build, text
from tests.support.models import randomised
from tests.support.transformers import IMAGE_TOKEN, LANGUAGE


def _rope(kind, **scaling):
    parameters = {"rope_type": kind, "rope_theta": 70.0, **scaling}
    return {"rope_parameters": parameters, "max_position_embeddings": 64}


_ORIGINAL = {"original_max_position_embeddings": 16}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16}
_LONG = {"long_factor": [1.0, 2.0, 3.0, 4.0], "short_factor": [1.0, 2.0, 3.0, 4.0]}
LANGUAGES = {
    "llama": text("llama"),
    "llama, tied": text("llama") | {"tie_word_embeddings": True, "head_dim": 6},
    "llama, biases": text("llama") | {"attention_bias": True, "mlp_bias": True},
    "llama, linear": text("llama") | _rope("linear", factor=3.0),
    "llama, llama3": text("llama")
    | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    "mistral": text("mistral") | {"sliding_window": None},
    "qwen2": text("qwen2"),
    "qwen2, narrow heads": text("qwen2") | {"head_dim": 6},  # It fits only `llama`.
    "qwen2, yarn": text("qwen2") | _rope("yarn", factor=4.0, **_ORIGINAL),
    "qwen3": text("qwen3"),
    "phi3": text("phi3"),
    "phi3, longrope": text("phi3") | _rope("longrope", **_LONG) | _ORIGINAL,
    "phi3, partial": text("phi3") | _rope("default", partial_rotary_factor=0.5),
    "mixtral": text("mixtral"),
    "qwen3_moe": text("qwen3_moe") | {"mlp_only_layers": []},
    "gemma2": text("gemma2") | _GEMMA,
    "gemma3_text": text("gemma3_text") | _GEMMA,
}
_LETTERS = [*"abcdefghijklmnopqrstuvwxyz<>|_-12Ċ", "ab"]
QWEN_TOWER = {"depth": 4, "hidden_size": 64, "intermediate_size": 40, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 32, "fullatt_block_indexes": [1, 3]}


def language(name, **settings):
    config = transformers.AutoConfig.for_model(**LANGUAGES[name] | settings)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def qwen2_5_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 50.0}
    text = LANGUAGE | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2}
    parts = {"text_config": text, "vision_config": dict(QWEN_TOWER)}
    return build("Qwen2_5_VLForConditionalGeneration", **parts, image_token_id=IMAGE_TOKEN)


class _Reader(gguf.GGUFReader):
    """The library makes two arrays for each text, which takes seconds for a real vocabulary."""

    def _get_field_parts(self, start, kind):
        if kind == gguf.GGUFValueType.ARRAY:
            inner, count = struct.unpack_from("<IQ", self.data, start)
            end = start + 12
            for _ in range(count):
                if inner == gguf.GGUFValueType.STRING:
                    end += 8 + struct.unpack_from("<Q", self.data, end)[0]
                else:
                    end += self.gguf_scalar_to_np[inner]().itemsize
            return end - start, [], [], []
        return super()._get_field_parts(start, kind)


def tensors_in(path):
    """The type, the shape and the bytes of each."""
    return {
        each.name: (each.tensor_type.name, each.shape.tolist(), each.data.tobytes())
        for each in _Reader(path).tensors
    }


def written_by_the_library(path, tensors, architecture="llama", alignment=32):
    """Each tensor is its values and None, or its blocks and their type."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_custom_alignment(alignment)
    for name, (values, kind) in tensors.items():
        writer.add_tensor(name, values, raw_dtype=kind)
    return _finished(writer, path)


def _finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def keys_in(path):
    """The types and the value of each."""
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (each.types, each.contents()) for key, each in fields if key[:5] != "GGUF."}


def values_in(path):
    return {key: value for key, (_, value) in keys_in(path).items()}


def with_keys(path, changes, output="edited.gguf"):
    """A copy by llama.cpp's library. Each change is a value, or the names of its types and that."""
    keys = keys_in(path)
    for key, change in changes.items():
        if isinstance(change, tuple):
            keys[key] = [gguf.GGUFValueType[each] for each in change[0].split()], change[1]
        else:
            keys[key] = [gguf.GGUFValueType.get_type(change)], change
    writer = gguf.GGUFWriter(output, keys.pop("general.architecture")[1])
    writer.data_alignment = keys.get("general.alignment", (None, 32))[1]
    for key, (types, value) in keys.items():
        writer.add_key_value(key, value, *types)
    for tensor in gguf.GGUFReader(path).tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return _finished(writer, output)


def add_tokenizer(folder):
    """llama.cpp spells the marks around a picture as text, so it needs a vocabulary of letters."""
    letters = tokenizers.models.BPE({letter: n for n, letter in enumerate(_LETTERS)}, [("a", "b")])
    tokenizer = tokenizers.Tokenizer(letters)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(f"{folder}/tokenizer.json")
