"""A tokenizer in a GGUF gives the ids of transformers, and so does the one made from a GGUF."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import streamvit
from bench.tokenizer import GEMMA_TOKENS, write_tokenizer
from streamvit.checkpoint.side_files import SideFiles
from streamvit.formats import gguf
from streamvit.io.files import File
from streamvit.ledger import Ledger
from streamvit.targets.gguf import vocabulary
from streamvit.tokenizer import to_folder
from tests.support import llama_cpp
from tests.support.checkpoints import refusal
from tests.support.doubts import accepting
from tests.support.gguf import values_in, with_keys
from tests.support.models import assert_close
from tests.support.processes import peak_mebibytes
from tests.support.transformers import WORDS, config_in, loaded_as_it_says
from tests.support.vocabularies import (
    AWKWARD,
    GEMMA,
    KINDS,
    PATTERNS,
    ROWS,
    TEMPLATE,
    configure,
    edit_tokenizer,
    llama_cpp_ids,
    save_byte_level,
    text_for,
    there_and_back,
    with_model,
    with_pieces,
    with_post_processor,
    with_tokenizer,
)


def keys_of(rows=ROWS, ledger=None):
    metadata = vocabulary.keys_of(
        SideFiles(Path("in"), "model.safetensors"), rows, ledger or Ledger()
    )
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): v for key, v in metadata.items()}


def said(rows=ROWS):
    keys_of(rows, ledger := Ledger())
    return " ".join(ledger.notes), " ".join(ledger.warnings)


@pytest.mark.conda
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_ids_of_transformers(kind):
    tokenizer = with_tokenizer(kind)
    streamvit.convert("in", "out.gguf", strict=True)
    assert llama_cpp_ids(text_for(kind)) == tokenizer.encode(text_for(kind))


@pytest.mark.conda
@pytest.mark.parametrize("options", [{}, GEMMA])
def test_llama_cpp_gives_the_ids_of_sentencepiece(options):
    pieces = with_pieces(**options)
    back, text = there_and_back(), AWKWARD.split("</s>")[0]
    assert llama_cpp_ids(text) == pieces.encode(text, add_bos=True)
    assert llama_cpp_ids(AWKWARD) == back.encode(AWKWARD)


@pytest.mark.conda
@pytest.mark.network
def test_smollm2():
    patterns = ["*.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    Path("in").symlink_to(folder)
    back, original = there_and_back(), transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": AWKWARD}]
    text = original.apply_chat_template(chat, tokenize=False)
    assert back.apply_chat_template(chat, tokenize=False) == text
    as_filed = tokenizers.Tokenizer.from_file("in/tokenizer.json")
    assert llama_cpp_ids(text) == as_filed.encode(text).ids == back.encode(text)
    # GPT2Tokenizer drops the file's step that cuts off digits, which shows at a space before "½".
    text = text.replace(" ½", "")
    assert llama_cpp_ids(text) == original.encode(text)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_comes_back_from_a_gguf(kind):
    original, text = with_tokenizer(kind), text_for(kind)
    back = there_and_back()
    assert keys_of()["pre"] == (kind if kind in PATTERNS else "default")
    assert back.get_vocab() == original.get_vocab()
    ids = original.encode(text)
    assert back.encode(text) == ids
    for skips in (False, True):
        decoded = original.decode(ids, skip_special_tokens=skips)
        assert back.decode(ids, skip_special_tokens=skips) == decoded
    assert (back.bos_token, back.eos_token, back.chat_template) == ("<s>", "</s>", TEMPLATE)


def test_the_text_tells_all_pre_tokenizers_apart():
    found = [save_byte_level(name).tokenize(AWKWARD) for name in PATTERNS if name != "smaug-bpe"]
    assert len(set(map(tuple, found))) == len(found)


def test_types_and_padding():
    ids = with_tokenizer("gemma by json").get_vocab()
    keys = keys_of()
    texts, kinds = list(keys["tokens"].texts()), keys["token_type"].numbers()
    expected = {"<unk>": 2, "<s>": 3, "<|im_end|>": 3, "<tool>": 4, "<0x0A>": 6, "▁▁": 1, "e": 1}
    assert {token: kinds[ids[token]] for token in expected} == expected
    assert texts[len(ids) :] == [b"[PAD%d]" % number for number in range(len(ids), ROWS)]
    assert set(kinds[len(ids) :]) == {5}
    assert keys["scores"].count == ROWS
    assert keys["add_space_prefix"] is False


def test_the_older_files_beside_a_sentencepiece_model():
    count = len(with_pieces())
    files = {
        "added_tokens.json": {"<stop>": count + 1, "<plain>": count},
        "special_tokens_map.json": {"eos_token": {"content": "<stop>"}},
        "tokenizer_config.json": {"add_bos_token": False},
    }
    for name, content in files.items():
        Path("in", name).write_text(json.dumps(content))
    keys = keys_of()
    assert list(keys["tokens"].texts())[count : count + 2] == [b"<plain>", b"<stop>"]
    assert keys["token_type"].numbers()[count : count + 2].tolist() == [4, 3]
    assert (keys["bos_token_id"], keys["eos_token_id"]) == (1, count + 1)
    assert keys["add_bos_token"] is False


def test_a_token_that_only_the_config_adds_has_the_id_that_transformers_gives_it():
    with_tokenizer()
    late = {"added_tokens_decoder": {"700": {"content": "<late>", "special": True}}}
    edit_tokenizer(lambda config: config.update(late, pad_token="<late>"), "tokenizer_config.json")
    expected = transformers.AutoTokenizer.from_pretrained("in").pad_token_id
    assert keys_of()["padding_token_id"] == expected != 700
    assert "'<late>' ids that do not follow" in said()[1]


@pytest.mark.conda
@pytest.mark.parametrize("kind", ["qwen2", "gemma by json"])
@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_special_tokens_that_only_a_config_names_get_the_ids_of_transformers(kind, name):
    with_tokenizer(kind)
    edit_tokenizer(lambda it: it.pop("extra_special_tokens", None), "tokenizer_config.json")
    named = {"additional_special_tokens": ["<b>", "<tool>", "<a>"], "pad_token": "<fill>"}
    named |= {"eos_token": "<done>", "image_token": "<picture>"}
    Path("in/special_tokens_map.json").write_text("{}")
    configure(name, **named)
    tokenizer, text = (
        transformers.AutoTokenizer.from_pretrained("in"),
        "<a>a<b><fill><picture><done>",
    )
    streamvit.convert("in", "out.gguf", strict=True)
    assert len(tokenizer.tokenize(text)) == 6
    assert llama_cpp_ids(text) == tokenizer.encode(text)
    assert tokenizer.eos_token_id in llama_cpp.stops("out.gguf")


def test_a_sentencepiece_model_that_no_config_speaks_of_has_its_usual_special_tokens():
    with_pieces()
    for name in ("config.json", "generation_config.json"):
        configure(name, bos_token_id=None, eos_token_id=None)
    keys = keys_of()
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == (1, 2, True)


@pytest.mark.conda
def test_a_tokenizer_that_ends_each_text_gives_a_gguf_that_generates():
    with_tokenizer()
    tokenizer = with_post_processor("<s> $A </s>")
    assert "as for training" in str(streamvit.convert("in", "out.gguf", strict=True).notes)
    ids = llama_cpp.completed("out.gguf", "Hello", 3, "--ignore-eos")
    assert ids[:-3] == tokenizer.encode("Hello")[:-1]


@pytest.mark.conda
def test_what_goes_before_each_text_is_followed_or_is_a_doubt():
    with_tokenizer()
    tokenizer = with_post_processor("<|im_end|> $A")
    streamvit.convert("in", "out.gguf", strict=True)
    assert llama_cpp_ids("Hello") == tokenizer.encode("Hello")
    with_post_processor("<s> <tool> $A")
    assert "only the bos token" in accepting("other-token-ids", "in", "two.gguf")[0]


TURNS = "<s><|user|>\nHello<|end|>\n<|assistant|>\n the</s> end<|endoftext|> of<s> it"


def with_turn_tokens(strips, plain=()):
    """Phi-3's tokenizer as it is published, or one that is like it but does not strip."""
    with_tokenizer("llama by json")
    tokenizer = tokenizers.Tokenizer.from_file("in/tokenizer.json")
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer, tokenizer.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    turns = ["<|user|>", "<|assistant|>", "<|end|>", "</s>", "<|im_end|>", "<tool>"]
    tokenizer.add_special_tokens([tokenizers.AddedToken(each, rstrip=strips) for each in turns])
    tokenizer.add_special_tokens(["<|endoftext|>", *plain])
    roles = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "unk_token": "<unk>"}
    saved = transformers.TokenizersBackend(tokenizer_object=tokenizer, **roles)
    saved.chat_template = TURNS
    saved.save_pretrained("in")
    return transformers.AutoTokenizer.from_pretrained("in")


@pytest.mark.conda
def test_phi3_strips_after_its_turn_tokens_by_every_route():
    unstripped, expected = (with_turn_tokens(each).encode(TURNS) for each in (False, True))
    assert len(expected) < len(unstripped)
    assert there_and_back().encode(TURNS) == llama_cpp_ids(TURNS) == expected
    streamvit.convert("out.gguf", "half.gguf", dtype="float16", strict=True)
    assert llama_cpp_ids(TURNS, "half.gguf") == expected

    with_turn_tokens(True, plain=["<|new|>"])
    report = streamvit.convert("in", "tuned.gguf")
    assert "the rstrip of '<|new|>', so" in str(report.warnings)
    assert llama_cpp_ids(TURNS, "tuned.gguf") == expected


@pytest.mark.conda
@pytest.mark.parametrize(("strips", "name"), [(False, "My PHI3 merge"), (True, "Mine")])
def test_a_name_that_does_not_fit_the_tokenizer_is_changed(strips, name):
    expected = with_turn_tokens(strips).encode(TURNS)
    streamvit.convert("in", "out.gguf")
    assert llama_cpp_ids(TURNS) == expected
    named = with_keys("out.gguf", {"general.name": name})
    streamvit.convert(named, "back/")
    back = transformers.AutoTokenizer.from_pretrained("back")
    assert back.encode(TURNS) == llama_cpp_ids(TURNS, named) != expected
    streamvit.convert(named, "mended.gguf", config="in")
    assert llama_cpp_ids(TURNS, "mended.gguf") == expected
    assert values_in("mended.gguf")["general.name"].startswith(name[:4])


@pytest.mark.parametrize("as_files", [False, True])
def test_named_chat_templates(as_files):
    tokenizer = with_tokenizer()
    Path("in/chat_template.jinja").unlink()
    tokenizer.chat_template = templates = {"default": TEMPLATE, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained("in", save_jinja_files=as_files)
    assert there_and_back().chat_template == templates
    assert list(keys_of()["chat_templates"].texts()) == [b"tool_use"]


def test_more_tokens_than_rows():
    tokenizer = with_tokenizer()
    rows = len(tokenizer)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)  # As in Gemma 3 1B.
    tokenizer.save_pretrained("in")
    assert keys_of(rows)["tokens"].count == rows
    assert "leaves out the special '<image_soft_token>'" in said(rows)[0]

    with pytest.raises(streamvit.Error, match="embedding was resized"):
        keys_of(rows - 1)
    Path("in/chat_template.jinja").write_text("<image_soft_token>")
    with_model(rows)
    assert f"{rows + 1} tokens, and the model's embedding only {rows}" in refusal("in", "out.gguf")


def test_where_llama_cpp_departs():
    tokenizer = with_tokenizer("qwen2")
    apart = unicodedata.normalize("NFD", "café")
    assert there_and_back().encode(apart) == tokenizer.encode("café")
    notes, warnings = said()
    assert "NFC" in notes
    assert not warnings
    edit_tokenizer(lambda document: document["added_tokens"][0].update(rstrip=True))
    assert "the rstrip of '<s>'" in said()[1]
    edit_tokenizer(lambda document: document["added_tokens"][1].update(lstrip=True))
    assert "lstrip and single_word of '</s>'" in said()[1]
    edit_tokenizer(lambda document: document["model"].update(ignore_merges=True))
    assert "ignore_merges" in said()[1]


def test_the_space_after_an_added_token_is_noted():
    with_tokenizer("llama by json")
    assert "after each added token" in said()[0]
    assert not said()[1]
    edit_tokenizer(lambda document: document["pre_tokenizer"].update(prepend_scheme="first"))
    assert "each turn of a chat" in said()[1]


def test_a_post_processor_beats_the_config_as_in_transformers():
    with_tokenizer("gpt-2")
    edit_tokenizer(lambda config: config.update(add_bos_token=True), "tokenizer_config.json")
    assert transformers.AutoTokenizer.from_pretrained("in").encode("") == []
    assert keys_of()["add_bos_token"] is False
    assert "contradicts the add_bos_token" in said()[0]


@pytest.mark.parametrize(
    ("kind", "path", "value", "message"),
    [
        ("qwen2", "pre_tokenizer.pretokenizers.0.pattern.Regex", r"\w+", "the pre_tokenizer"),
        ("gpt-2", "pre_tokenizer.pretokenizers.0.add_prefix_space", True, "the pre_tokenizer"),
        ("gpt-2", "pre_tokenizer", None, "the pre_tokenizer null"),
        ("gpt-2", "normalizer", {"type": "Lowercase"}, "the normalizer"),
        ("gpt-2", "post_processor", {"type": "BertProcessing"}, "the post_processor"),
        ("gpt-2", "model.type", "WordPiece", "the type 'WordPiece'"),
        ("gpt-2", "model", {"type": "Unigram", "vocab": [["a", 0.0]]}, "the type 'Unigram'"),
        ("gpt-2", "model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("gpt-2", "model.vocab.new", 5, "two of its tokens have the id 5"),
        ("gpt-2", "model.vocab.new", "5", "no whole number"),
        ("gpt-2", "model.vocab.new", 10**12, "reads 1,000,000 at most"),
        ("gpt-2", "model.vocab." + "a" * 1025, 650, "1,025 bytes in a token"),
        ("gpt-2", "model.merges.0", ["qq", "zz"], "'qq zz' makes no token"),
        ("gpt-2", "model.merges", None, "wrong type"),
        ("gpt-2", "version", "a" * 1_200_000, "characters or more in a value"),
        ("gpt-2", "version", json.loads("[" * 101 + "]" * 101), "levels of nesting"),
        ("llama by json", "pre_tokenizer.split", True, "the pre_tokenizer"),
        ("llama by json", "normalizer", {"type": "NFKC"}, "the normalizer"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_what_is_unknown_or_damaged_is_refused(kind, path, value, message):
    def edit(node):
        *parents, last = (int(each) if each.isdigit() else each for each in path.split("."))
        for key in parents:
            node = node[key]
        node[last] = value

    with_tokenizer(kind)
    edit_tokenizer(edit)
    assert message in refusal("in", "out.gguf")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram"}, "another algorithm"),
        ({"byte_fallback": False}, "single bytes"),
        ({"normalization_rule_name": "nmt_nfkc"}, "replaces characters"),
        ({"remove_extra_whitespaces": True}, "removes spaces"),
    ],
)
def test_other_sentencepiece_models_are_refused(options, message):
    with_pieces(**options)
    assert message in refusal("in", "out.gguf")


@pytest.mark.conda
def test_a_tokenizer_that_llama_cpp_cannot_express_is_left_out_if_that_is_accepted():
    with_tokenizer()
    edit_tokenizer(lambda document: document.update(normalizer={"type": "Lowercase"}))
    assert "only token ids" in accepting("no-tokenizer", "in", "out.gguf")[0]
    assert_close(llama_cpp.logits("out.gguf", WORDS), loaded_as_it_says("in")(WORDS).logits, 1e-4)


def test_no_tokenizer_is_a_warning_and_config_supplies_one():
    with_tokenizer()
    shutil.copytree("in", "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "has no tokenizer" in str(streamvit.convert("bare", "bare.gguf").warnings)
    assert values_in("bare.gguf")["tokenizer.ggml.model"] == "none"
    assert "holds no tokenizer" in str(streamvit.convert("bare.gguf", "none/").warnings)
    streamvit.convert("bare.gguf", "out.gguf", config="in", strict=True)
    assert values_in("out.gguf")["tokenizer.ggml.pre"] == "llama-bpe"


def test_a_tokenizer_in_another_form_converts_once_it_is_saved_anew():
    with_tokenizer("gpt-2").backend_tokenizer.model.save("in")
    Path("in/tokenizer.json").unlink()
    configure("tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert "save_pretrained" in refusal("in", "out.gguf")
    transformers.AutoTokenizer.from_pretrained("in").save_pretrained("in")
    streamvit.convert("in", "out.gguf")
    assert values_in("out.gguf")["tokenizer.ggml.pre"] == "gpt-2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["llama-bpe", "gemma by json"])
def test_other_spellings_of_the_same_json(kind, encoding):
    with_tokenizer(kind)
    expected, document = keys_of(), config_in("in", "tokenizer.json")
    document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]
    Path("in/tokenizer.json").write_text(json.dumps(document, sort_keys=True), encoding)
    assert keys_of() == expected


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_damaged_file_gives_no_other_exception(name):
    with_tokenizer("gemma by json") if name == "tokenizer.json" else with_pieces()
    whole = Path("in", name).read_bytes()
    places = st.integers(0, 3000) | st.integers(0, len(whole)) | st.integers(-300, -1)
    fillers = st.binary(max_size=3) | st.sampled_from([b"[", b"{", b'"', b"null", b"-", b"\\ud800"])

    @settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
    @given(places, st.sampled_from([0, 1, 4, len(whole)]), fillers)
    def check(place, count, filler):
        Path("in", name).write_bytes(whole[:place] + filler + whole[place:][count:])
        try:
            keys = keys_of(ledger=(ledger := Ledger()))
            assert name in str(ledger.doubts) or keys["tokens"].count == ROWS
        except streamvit.Error as error:
            assert name in str(error)  # noqa: PT017

    check()


def stored(path):
    metadata = gguf.read_header(File.at(Path(path))).metadata
    return {key: each for key, each in metadata.items() if key.startswith("tokenizer.")}


def test_from_gguf_to_gguf_the_tokenizer_is_unchanged():
    with_tokenizer("llama by json")
    streamvit.convert("in", "out.gguf")
    shutil.rmtree("in")
    streamvit.convert("out.gguf", "half.gguf", dtype="float16")
    before, after = (
        {key: each.load() if isinstance(each, gguf.Items) else each for key, each in keys.items()}
        for keys in map(stored, ["out.gguf", "half.gguf"])
    )
    assert "tokenizer.ggml.scores" in before
    assert after == before


@pytest.mark.parametrize(
    ("kind", "key", "value", "message"),
    [
        ("gpt-2", "model", "t5", "kind of tokenizer, 't5'"),
        ("gpt-2", "pre", "falcon", "pre-tokenizer, 'falcon'"),
        ("gpt-2", "tokens", 7, "tokens is missing or damaged"),
        ("gpt-2", "merges", gguf.Items.of_texts([b"qq zz"]), "merge of tokens that it lacks"),
        ("gpt-2", "tokens", gguf.Items.of_texts([b"a"] * ROWS), "'a' twice"),
        ("gpt-2", "tokens", gguf.Items.of_texts(b"\xff%d" % n for n in range(ROWS)), "UTF-8"),
        ("llama by json", "scores", gguf.Items.of_numbers(np.ones(3)), "scores is missing"),
        ("llama by json", "scores", gguf.Items.of_numbers(np.ones(ROWS)), "one score"),
    ],
    ids=lambda each: str(each)[:16],
)
def test_what_cannot_be_rebuilt_is_a_doubt(kind, key, value, message):
    with_tokenizer(kind)
    metadata = vocabulary.keys_of(SideFiles(Path("in")), ROWS, Ledger())
    side = SideFiles(metadata={**metadata, f"tokenizer.ggml.{key}": value})
    files = to_folder.files_for(side, ledger := Ledger())
    [doubt] = ledger.doubts
    assert message in doubt
    assert ("tokenizer.json" in files) == (message == "one score")


def test_the_folder_of_config_supplies_a_tokenizer_that_cannot_be_rebuilt():
    tokenizer = with_tokenizer()
    streamvit.convert("in", "out.gguf")
    source = with_keys("out.gguf", {"tokenizer.ggml.pre": "falcon"})
    assert "--config" in accepting("no-tokenizer", source, "bare/")[0]
    streamvit.convert(source, "out/", config="in", strict=True)
    supplied = transformers.AutoTokenizer.from_pretrained("out")
    assert supplied.encode(AWKWARD) == tokenizer.encode(AWKWARD)


@pytest.mark.slow
@pytest.mark.parametrize("is_byte_level", [False, True])
def test_a_tokenizer_of_gemmas_size_fits_in_memory(is_byte_level):
    with_model(GEMMA_TOKENS)
    write_tokenizer(Path("in"), is_byte_level=is_byte_level)
    assert Path("in/tokenizer.json").stat().st_size > 33_000_000
    assert peak_mebibytes("in", "out.gguf", "--quantize", "q8_0") < 100
    assert stored("out.gguf")["tokenizer.ggml.tokens"].count == GEMMA_TOKENS
    if not is_byte_level:
        assert peak_mebibytes("out.gguf", "back/", "--dequantize") < 100
        assert Path("back/tokenizer.json").stat().st_size > 10_000_000
