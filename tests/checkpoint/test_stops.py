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
from streamvit.checkpoint.vocabulary import stop_ids
from streamvit.ledger import Ledger
from tests.support import llama_cpp
from tests.support.vocabularies import edit_tokenizer, with_model, with_pieces, with_tokenizer

SPELLINGS = [
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<eos>", "<EOT>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "_<EOT>", "[EOT]"),
    *("[EOS]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|fim_pad|>", "<|repo_name|>"),
    *("<|file_sep|>", "<\uff5cend▁of▁sentence\uff5c>", "<|EOT|>", "<|fim_prefix|>", "<|user|>"),
]


def stops_of(path):
    return stop_ids(open_source(Path(path), None, Ledger()).side_files)


def stop_at(ids):
    edit_tokenizer(lambda config: config.update(eos_token_id=ids), "generation_config.json")


@pytest.mark.conda
@pytest.mark.parametrize("seed", range(6))
def test_the_stops_of_a_gguf_are_those_of_llama_cpp(seed):
    tokenizer = with_tokenizer("gpt-2")
    tokenizer.add_tokens(random.Random(seed).sample(SPELLINGS, len(SPELLINGS) - 4 * seed))
    tokenizer.save_pretrained("in")
    streamvit.convert("in", "out.gguf")
    assert stops_of("out.gguf") == llama_cpp.stops("out.gguf")


def test_a_folder_stops_at_its_generation_config_or_else_its_config_and_at_its_eos_token():
    with_model(eos_token_id=7)
    stop_at([8, 9])
    assert stops_of("in") == {8, 9}
    side = SideFiles(Path("in"), written={"generation_config.json": {"eos_token_id": 5}})
    assert stop_ids(side) == {5}
    Path("in/generation_config.json").unlink()
    assert stops_of("in") == {7}
    eos = with_tokenizer().eos_token_id
    assert stops_of("in") == {2, eos}
    Path("in/tokenizer.json").write_text("{")
    assert stops_of("in") == {2}
    assert stop_ids(SideFiles()) == set()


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
