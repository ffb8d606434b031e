import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import streamvit
from tests.support.checkpoints import (
    assert_same,
    filled,
    read,
    refusal,
    save,
    timm_vit,
    within,
    without,
)

ROOT = Path(__file__).parents[2]
EXAMPLES = dict(
    re.findall(r"```toml\n# (\S+)\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)
)


def recipe(text, name="mine.toml"):
    Path(name).write_text(text)
    return name


def example(name):
    return recipe(EXAMPLES[name], name)


def test_the_manuals_extra_rules():
    weights = {name.replace("head.", "classifier."): value for name, value in timm_vit().items()}
    weights |= filled({"blocks.0.attn.cache": (2,), "temperature": ()})
    report = streamvit.convert(
        save(weights), "out.npz", target="timm", recipe=example("extras.toml")
    )
    assert_same(dict(np.load("out.npz")), timm_vit() | {"temperature": weights["temperature"]})
    assert report.dropped == {"blocks.0.attn.cache": "a cache, which is rebuilt"}
    assert (
        "no place"
        in streamvit.convert(
            "in.safetensors", "seg.npz", target="mmseg", recipe="extras.toml"
        ).dropped["classifier.bias"]
    )


def test_the_manuals_variant():
    expected = {
        name.replace("patch_embed.proj", "stem"): value for name, value in timm_vit().items()
    }
    expected["stem.weight"] = expected["stem.weight"].transpose(0, 2, 3, 1)
    written = read(timm_vit(), target="our-timm", recipe=example("our-timm.toml"))
    assert_same(written, expected)
    assert_same(read(written, target="timm", recipe="our-timm.toml"), timm_vit())


def test_the_manuals_new_dialect():
    options = {"recipe": example("tiny.toml"), "heads": 3}
    report = streamvit.convert(save(timm_vit()), "out.npz", target="tiny", **options)
    written = dict(np.load("out.npz"))
    qkv = timm_vit()["blocks.1.attn.qkv.weight"]
    np.testing.assert_array_equal(
        written["layer1/qkv/w"], qkv.reshape(3, 3, 4, 12).transpose(3, 0, 1, 2)
    )
    assert "Build it with 2 layers of width 12." in report.notes
    assert_same(read(written, target="timm", recipe="tiny.toml"), without(timm_vit(), "head."))


def test_names_that_two_dialects_read_differently():
    text = """
        extends = "timm"
        [parts.attention.tensors]
        "attn.qkv.weight".fuse = ["k.weight", "q.weight", "v.weight"]
    """
    options = {"target": "hf", "recipe": recipe(text)}
    assert "--source" in refusal(save(timm_vit()), **options)
    swapped, plain = (read(timm_vit(), source_dialect=name, **options) for name in ("mine", "timm"))
    name = "vit.encoder.layer.0.attention.attention.{}.weight"
    np.testing.assert_array_equal(swapped[name.format("query")], plain[name.format("key")])


@pytest.mark.parametrize("section", ["tensors", "models.vit.tensors"])
@pytest.mark.parametrize(
    ("pattern", "rule", "cause"),
    [
        ("a", '"nowhere"', "not a canonical tensor"),
        ("a.{x,y,z}", '"norm.{weight,bias}"', "same length"),
        ("a", '"block.{i}.q.bias"', "written back"),
        ("a.*", '"norm.bias"', "written back"),
        ("a.{j}", '"norm.bias"', "must be text with"),
        ("a.(b", '"norm.bias"', "must be text with"),
        ("a" + "(b|c)" * 30, '"norm.bias"', "more than 64"),
        ("a", '{ is = "norm.bias", optinal = true }', "perhaps for 'optional'"),
        ("a", '{ is = "norm.bias", drop = "no" }', "just one of"),
        ("a", '{ drop = "no", layout = "a -> a" }', "does not go with"),
        ("a", "{ drop = true }", "must be text"),
        ("a", "3", "must be text"),
        ("a", "{ fuse = [] }", "not be empty"),
        ("a", '{ fuse = ["norm.bias", "positions"] }', "cannot be joined"),
        ("a", '{ is = "norm.bias", pad = { axis = 1, to = [4] } }', "no axis 1"),
        ("a", '{ is = "norm.bias", pad = { axis = 0 } }', "needs the key 'to'"),
        ("a", '{ constant = "os.system" }', "must be one of"),
        ("a", '{ is = "norm.bias", layout = "a b -> a" }', "each axis once"),
        ("a", '{ is = "norm.bias", layout = "(a b -> a b" }', "not of the form"),
    ],
)
def test_a_mistake_is_reported_with_its_rule(section, pattern, rule, cause):
    name = recipe(f'[{section}]\n"{pattern}" = {rule}')
    message = refusal(save(timm_vit()), target="hf", recipe=name)
    assert cause in message
    assert name in message
    assert repr(pattern) in message or f"tensors.{pattern}" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no [tensors]"),
        ("a = ", "not TOML"),
        ("a = " + "[\n" * 5000, "nested too deeply"),
        ("a" + ".a" * 5000 + " = 1", "a line of more than"),
        ("#\n" * 200_000, "limit"),
        ('extends = "tim"', "Did you mean timm"),
        ('[tensors]\nstem.weight = "patch.weight"', "needs quotes"),
        ("[models.resnet]", "needs the key 'model'"),
        ('[models.vit]\ninclude = [{ part = "nothing" }]', "'nothing'"),
        (
            '[parts.a]\ninclude = [{ part = "a" }]\n[models.vit]\ninclude = [{ part = "a" }]',
            "itself",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_other_mistakes(text, cause):
    assert cause in refusal(save(timm_vit()), target="hf", recipe=recipe(text))


def test_a_recipe_cannot_shadow_a_dialect_or_be_missing():
    source = save(timm_vit())
    assert "built-in" in refusal(source, target="hf", recipe=recipe('extends = "hf"', "timm.toml"))
    assert "Check the path" in refusal(source, target="hf", recipe="absent.toml")


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["aitemplate", "timesformer", "big-vision", "mmpretrain"])
def test_a_mangled_dialect_is_refused_or_gives_the_weights_back(dialect):
    text = (ROOT / f"streamvit/dialects/tables/{dialect}.toml").read_text()
    words, generator = list(re.finditer(r"[\w{}]+", text)), random.Random(0)
    weights = {name: value.astype("float16") for name, value in timm_vit(1).items()}
    outcomes = Counter()
    for _ in range(100):
        old, new = generator.choices(words, k=2)
        name = recipe(text[: old.start()] + new[0] + text[old.end() :])
        try:
            written = read(weights, target="mine", recipe=name, heads=3)
            back = read(written, target="timm", recipe=name, source_dialect="mine")
        except streamvit.Error:
            outcomes["refused"] += 1
            continue
        outcomes["returned"] += 1
        blocks = within("blocks.", weights)
        assert_same({name: back[f"blocks.{name}"] for name in blocks}, blocks)
    assert min(outcomes["refused"], outcomes["returned"]) >= 10
