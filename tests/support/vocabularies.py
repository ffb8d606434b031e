"""Small tokenizers of each kind, really trained, beside a tiny model in the folder `in`."""

import json
import re
from functools import cache
from io import BytesIO
from pathlib import Path

import sentencepiece
import tokenizers
import transformers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

import streamvit
from tests.support import llama_cpp
from tests.support.transformers import config_in, folder_of, new_language_model

ROWS = 704
AWKWARD = (
    "Hello, world!  It's 12345.678 o'clock; WE'LL see   camelCaseWords and HTTPServer/a/b\n\n"
    "\tdef f(x):\r\n    return x**2  \n \nnaïve café ß 日本語 привет 🦙🚀 ½ \u00a0«quoted» \\n "
    "aB aB aB aB <tool>the end</s><s>and <|im_end|> more   "
)
CORPUS = [AWKWARD.replace("🦙", "").split("<tool>")[0]] * 9 + json.__doc__.split("\n\n")
TEMPLATE = "{% for each in messages %}«{{ each.content }}»\n{% endfor %}"
# As the published tokenizers have them.
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "gpt-2": None,
    "smollm": None,
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"],
    "llama-bpe": LLAMA_3,
    "smaug-bpe": LLAMA_3,
    "qwen2": LLAMA_3.replace("{1,3}", ""),
    "tekken": TEKKEN,
    "gpt-4o": re.sub(r"(\\p\{M\}\][+*])\|", r"\1(?i:'s|'t|'re|'ve|'m|'ll|'d)?|", TEKKEN).replace(
        r"|\p{N}|", r"|\p{N}{1,3}|"
    ),
}
KINDS = [*PATTERNS, "llama by json", "gemma by json"]


def save_byte_level(name):
    ignores_merges = name in ("llama-bpe", "tekken")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignores_merges))
    # Merges across all boundaries are learnt, so that a wrong splitter gives other ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=650, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    pattern = PATTERNS[name]
    patterns = [pattern] if isinstance(pattern, str) else pattern or []
    steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (
        name in ("smollm", "deepseek-coder")
    )
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_end|>"])
    if name == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if ignores_merges:
        special = [(each, tokenizer.token_to_id(each)) for each in ("<s>", "</s>")]
        template = processors.TemplateProcessing("<s> $A", special_tokens=special)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )


@cache
def trained_pieces(**options):
    model = BytesIO()
    defaults = {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False}
    defaults |= {"normalization_rule_name": "identity", "allow_whitespace_only_pieces": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        **{"vocab_size": 600, "hard_vocab_limit": False, "minloglevel": 2} | defaults | options,
    )
    return model.getvalue()


GEMMA = {"add_dummy_prefix": False, "user_defined_symbols": "<tool>,▁▁,▁▁▁"}


def sentencepiece_as_json(is_gemma):
    pieces = sentencepiece.SentencePieceProcessor(
        model_proto=trained_pieces(**GEMMA if is_gemma else {})
    )
    ids = {pieces.id_to_piece(number): number for number in range(len(pieces))}
    scores = {piece: pieces.get_score(number) for piece, number in ids.items()}
    merges = transformers.tokenization_utils_base.generate_merges(ids, scores)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    if is_gemma:
        tokenizer = transformers.GemmaTokenizer(ids, merges, **roles)
        tokenizer.add_tokens([AddedToken(each, normalized=False) for each in ("▁▁", "▁▁▁")])
    else:
        tokenizer = transformers.LlamaTokenizer(ids, merges, legacy=True, **roles)
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    return tokenizer


def with_tokenizer(kind="llama-bpe"):
    tokenizer = save_byte_level(kind) if kind in PATTERNS else sentencepiece_as_json("gem" in kind)
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(with_model())
    return tokenizer


def with_model(rows=ROWS, **settings):
    return folder_of(new_language_model(vocab_size=rows, **settings))


def with_pieces(**options):
    Path(with_model(), "tokenizer.model").write_bytes(trained_pieces(**options))
    return sentencepiece.SentencePieceProcessor(model_proto=trained_pieces(**options))


def text_for(kind):
    """Without the one case in which llama.cpp's space before a text is not transformers'."""
    return AWKWARD.replace("> more", ">more") if kind == "llama by json" else AWKWARD


def llama_cpp_ids(text, model="out.gguf"):
    Path("text").write_bytes(text.encode())
    options = ["--ids", "--no-escape", "--log-disable"]
    return json.loads(llama_cpp.run("llama-tokenize", "-m", model, "-f", "text", *options))


def edit_tokenizer(edit, name="tokenizer.json"):
    document = config_in("in", name)
    edit(document)
    Path("in", name).write_text(json.dumps(document))


def there_and_back():
    streamvit.convert("in", "out.gguf")
    streamvit.convert("out.gguf", "back/")
    return transformers.AutoTokenizer.from_pretrained("back")


def with_post_processor(single):
    """Make the saved tokenizer put special tokens around each text, as in `<s> $A </s>`."""
    tokenizer = tokenizers.Tokenizer.from_file("in/tokenizer.json")
    special = [(each, tokenizer.token_to_id(each)) for each in single.split() if each != "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)
    tokenizer.save("in/tokenizer.json")
    return transformers.AutoTokenizer.from_pretrained("in")


def configure(name, **fields):
    edit_tokenizer(lambda config: config.update(fields), name)
