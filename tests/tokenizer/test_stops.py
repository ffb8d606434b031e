"""Where generation stops, in transformers and in llama.cpp."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
import transformers

import streamvit
from streamvit.checkpoint.side_files import SideFiles
from streamvit.checkpoint.source import open_source
from streamvit.ledger import Ledger
from streamvit.tokenizer import Tokenizer
from tests.support import llama_cpp
from tests.support.adapters import adapted
from tests.support.doubts import accepting
from tests.support.gguf import values_in
from tests.support.transformers import WORDS, config_in, loaded_as_it_says
from tests.support.vocabularies import (
    configure,
    edit_tokenizer,
    save_byte_level,
    with_model,
    with_pieces,
    with_tokenizer,
)

SPELLINGS = [
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<eos>", "<EOT>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "_<EOT>", "[EOT]"),
    *("[EOS]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|fim_pad|>", "<|repo_name|>"),
    *("<|file_sep|>", "<\uff5cend▁of▁sentence\uff5c>", "<|EOT|>", "<|fim_prefix|>", "<|user|>"),
]


def stops_of(path):
    return Tokenizer(open_source(Path(path), None, Ledger()).side_files).stop_ids


def stop_at(ids):
    configure("generation_config.json", eos_token_id=ids)


def generate_stops(folder, candidates):
    """Those of the candidates at which transformers really stops."""
    model = loaded_as_it_says(folder)
    forced = {
        n: model.generate(WORDS, max_new_tokens=2, sequence_bias=[[[n], 1e4]]) for n in candidates
    }
    return {n for n, ids in forced.items() if ids.shape[1] == WORDS.shape[1] + 1}


@pytest.mark.conda
@pytest.mark.parametrize("seed", range(6))
def test_the_stops_of_a_gguf_are_those_of_llama_cpp(seed):
    tokenizer = with_tokenizer("gpt-2")
    tokenizer.add_tokens(random.Random(seed).sample(SPELLINGS, len(SPELLINGS) - 4 * seed))
    tokenizer.save_pretrained("in")
    streamvit.convert("in", "out.gguf", accept=["other-stops"])  # Some draws disarm "</s>".
    assert stops_of("out.gguf") == llama_cpp.stops("out.gguf")


def test_a_folder_stops_at_its_generation_config_or_else_its_config_and_at_its_eos_token():
    with_model(eos_token_id=7)
    stop_at([8, 9])
    assert stops_of("in") == {8, 9}
    side = SideFiles(Path("in"), written={"generation_config.json": {"eos_token_id": 5}})
    assert Tokenizer(side).stop_ids == {5}
    Path("in/generation_config.json").unlink()
    assert stops_of("in") == {7}
    eos = with_tokenizer().eos_token_id
    assert stops_of("in") == {2, eos}
    Path("in/tokenizer.json").write_text("{")
    assert stops_of("in") == {2}
    assert Tokenizer(SideFiles()).stop_ids == set()


def _unigram():
    model = tokenizers.models.Unigram([("<unk>", 0.0), ("a", -1.0), ("c", -2.0), ("b", -3.0)], 0)
    tokenizers.Tokenizer(model).save(f"{with_model()}/tokenizer.json")
    return "TokenizersBackend"


def _pieces():
    with_pieces()
    return "LlamaTokenizer"


def _plain():
    Path(with_model(), "vocab.json").write_text('{"<unk>": 0, "a": 1, "c": 2, "b": 3}')
    Path("in/merges.txt").write_text("")
    return "GPT2Tokenizer"


def _lines():
    Path(with_model(), "vocab.txt").write_text("<unk>\n[SEP]\n[PAD]\n[CLS]\n[MASK]\nb\n")
    return "BertTokenizer"


@pytest.mark.parametrize("eos", ["b", "<new>"])
@pytest.mark.parametrize("save", [_unigram, _pieces, _plain, _lines])
def test_the_eos_token_is_found_in_a_vocabulary_of_any_kind(save, eos):
    config = {"tokenizer_class": save(), "eos_token": eos, "bos_token": "<first>"}
    Path("in/tokenizer_config.json").write_text(json.dumps(config | {"unk_token": "<unk>"}))
    assert stops_of("in") == {2, transformers.AutoTokenizer.from_pretrained("in").eos_token_id}


@pytest.mark.conda
def test_a_folder_from_a_gguf_stops_wherever_llama_cpp_does():
    tokenizer = with_tokenizer()
    tokenizer.add_tokens(["<|eot_id|>"], special_tokens=True)
    tokenizer.save_pretrained("in")
    stop_at(None)
    streamvit.convert("in", "out.gguf")
    streamvit.convert("out.gguf", "out/", strict=True)
    expected = llama_cpp.stops("out.gguf")
    assert tokenizer.convert_tokens_to_ids("<|eot_id|>") in expected
    assert generate_stops("out", {*expected, 2, tokenizer.bos_token_id}) == expected


@pytest.mark.conda
def test_two_further_stops_have_keys_and_a_third_is_a_doubt():
    known = set(with_tokenizer().convert_tokens_to_ids(["</s>", "<|im_end|>"]))
    stop_at([*known, 5, 700, 9000])
    streamvit.convert("in", "out.gguf", strict=True)
    assert llama_cpp.stops("out.gguf") == {*known, 5, 700}
    stop_at([5, 6, 7])
    assert "the ids '7'" in accepting("other-stops", "in", "lacking.gguf")[0]
    assert llama_cpp.stops("lacking.gguf") == {*known, 5, 6}


def test_a_tokenizer_that_nothing_ends_is_a_doubt_until_it_has_an_eos_token():
    save_byte_level("gpt-2").save_pretrained(with_model(eos_token_id=None))
    edit_tokenizer(lambda document: document.update(added_tokens=[]))
    Path("in/tokenizer_config.json").write_text("{}")
    assert "eos_token" in accepting("other-stops", "in", "endless.gguf")[0]
    configure("tokenizer_config.json", eos_token="<done>")
    streamvit.convert("in", "out.gguf", strict=True)
    assert stops_of("out.gguf") == {transformers.AutoTokenizer.from_pretrained("in").eos_token_id}


def _adapter_that_ends_otherwise():
    """The ids that the base and the adapter end with."""
    tokenizer = with_tokenizer()
    stop_at(7)
    configure("generation_config.json", do_sample=True, temperature=0.5)
    adapted(loaded_as_it_says("in"))
    tokenizer.eos_token = "<tool>"
    tokenizer.save_pretrained("adapter")
    return {7, tokenizer.eos_token_id}


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_folder_stops_at_the_eos_token_of_its_adapter_too(has_generation_config):
    expected = _adapter_that_ends_otherwise()
    if not has_generation_config:
        Path("in/generation_config.json").unlink()
        configure("config.json", eos_token_id=7)
    streamvit.convert("in", "out/", lora="adapter")
    assert generate_stops("out", {*expected, 2}) == expected
    written = config_in("out", "generation_config.json")
    assert (written["pad_token_id"], "temperature" in written) == (0, has_generation_config)


def test_mlx_stops_at_the_eos_token_of_its_adapter_too():
    import mlx_lm

    expected = _adapter_that_ends_otherwise()
    streamvit.convert("in", "out/", lora="adapter", target="mlx")
    assert expected <= mlx_lm.load("out")[1].eos_token_ids


@pytest.mark.conda
def test_llama_cpp_stops_at_the_eos_token_of_its_adapter_too():
    expected = _adapter_that_ends_otherwise()
    streamvit.convert("in", "out.gguf", lora="adapter")
    assert expected <= llama_cpp.stops("out.gguf")
    assert values_in("out.gguf")["general.sampling.temp"] == 0.5
