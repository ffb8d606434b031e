import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import streamvit
from streamvit.dialects import syntax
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
from tests.support.recipes import EXAMPLES, MANUAL, example, mixture, recipe

ROOT = Path(__file__).parents[2]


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


def test_the_manuals_rewrite_rules():
    shapes = {"fc.0.weight": (2, 3), "attn.0.q": (4, 3), "attn.0.k": (1, 3), "attn.0.v": (1, 3)}
    shapes |= {"ffn.0.gate_up": (4, 3), "moe.0.expert.0": (2,), "moe.0.expert.1": (2,)}
    source = filled(shapes | {"norm.offset": (3,), "attn.0.cache": (1,)})
    expected = {
        "mlp.0.kernel": source["fc.0.weight"].T,
        "attn.0.qkv": np.concatenate([source[f"attn.0.{each}"] for each in "qkv"]),
        "ffn.0.gate": source["ffn.0.gate_up"][:2],
        "ffn.0.up": source["ffn.0.gate_up"][2:],
        "moe.0.experts": np.stack([source["moe.0.expert.0"], source["moe.0.expert.1"]]),
        "norm.scale": source["norm.offset"] + 1,
    }
    assert_same(read(source, recipe=example("rules.toml"), strict=True), expected)


def test_the_manual_has_every_key():
    forms = [syntax._DOCUMENT, syntax._REWRITE, syntax._RULE, syntax._PART, syntax._INCLUSION]
    keys = {key for form in [*forms, syntax._FAMILY, syntax._SETTING] for key in form}
    assert keys - set(re.findall(r"`\[?(\w+)", MANUAL.partition("## Reference")[2])) == set()


def served():
    expected = {}
    for i in (0, 1):
        block = within(f"layers.{i}.", mixture())
        w1, w2, w3 = (
            np.stack([block[f"experts.{e}.w{n}.weight"] for e in range(11)]) for n in (1, 2, 3)
        )
        expected |= {
            f"blk.{i}.norm_offset": block["norm.weight"] - 1,
            f"blk.{i}.router": block["router.weight"],
            f"blk.{i}.gate_up": np.concatenate([w1, w3], axis=1),
            f"blk.{i}.down": w2.transpose(0, 2, 1),
        }
    return expected


def test_the_manuals_family_adds_and_stacks_both_ways():
    options = {"recipe": example("moe.toml"), "target": "moe", "strict": True}
    report = streamvit.convert(save(mixture()), "out.npz", **options)
    assert (report.model, report.source_dialect) == ("moe", "moe")
    assert_same(dict(np.load("out.npz")), served())
    assert_same(read(served(), set="names=training", **options), mixture())


def test_a_dialect_adds_before_it_rounds():
    norm = np.array([1.001, 1.002, 0.999, 1.003], "float32")
    source = mixture() | {"layers.0.norm.weight": norm}
    written = read(source, recipe=example("moe.toml"), target="moe", dtype="bfloat16")
    np.testing.assert_array_equal(written["blk.0.norm_offset"], (norm - 1).astype("bfloat16"))


def test_a_family_is_not_taken_for_the_built_in_one_of_its_name():
    text = """
        [families.vit.shapes]
        "norm.{weight,bias}" = "length"
        [models.vit.tensors]
        "{g,b}" = "norm.{weight,bias}"
    """
    own, name = filled({"g": (2,), "b": (2,)}), recipe(text)
    assert_same(read(own, recipe=name, target="mine"), own)
    assert "has no vit" in refusal(own, recipe=name, target="timm")
    assert "has no vit" in refusal(timm_vit(), recipe=name, target="mine")


def test_a_family_with_names_that_are_only_read():
    text = EXAMPLES["moe.toml"].partition("[models.moe]")[0]
    text += """
        [models.old]
        model = "moe"
        target = false
        include = [{ part = "training" }]
        [models.moe]
        include = [{ part = "serving" }]
    """
    options = {"recipe": recipe(text), "target": "mine"}
    assert_same(read(mixture(), **options), served())
    assert "'layers.1.experts.3.w2.weight'" in refusal(
        without(mixture(), "1.experts.3.w2"), **options
    )


def test_a_family_checks_its_source():
    options = {"recipe": example("moe.toml"), "target": "moe"}
    assert "'blk.1.down'" in refusal(without(mixture(), "1.experts.3.w2"), **options)
    assert "'extra'" in refusal(mixture() | filled({"extra": (1,)}), **options)
    assert "width" in refusal(mixture() | filled({"layers.1.norm.weight": (5,)}), **options)
    assert "experts" in refusal(without(mixture(), "experts.10."), **options)
    assert "has no moe" in refusal(mixture(), recipe="moe.toml", target="hf")


def test_a_dialect_fuses_unequal_parts_both_ways():
    text = """
        [families.pair.shapes]
        "a" = "long width"
        "{b,c}" = "short width"
        "out" = "width long"
        [models.pair.tensors]
        abc = { fuse = ["a", "b", "c"], unless = "form=apart" }
        "{x,y,z}" = { is = "{a,b,c}", when = "form=apart" }
        out = "out"
        [settings.form]
        help = "Whether to fuse."
        choices = ["fused", "apart"]
    """
    options = {"recipe": recipe(text), "target": "mine"}
    apart = filled({"x": (6, 2), "y": (3, 2), "z": (3, 2), "out": (2, 6)})
    fused = {"abc": np.concatenate([apart[each] for each in "xyz"]), "out": apart["out"]}
    assert_same(read(apart, **options), fused)
    assert_same(read(fused, set="form=apart", **options), apart)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('counts = { e = "experts" }', 'count = { e = "experts" }', "perhaps for 'counts'"),
        ('counts = { e = "experts" }', 'extends = ["lama"]', "no family 'lama'"),
        ('counts = { e = "experts" }', 'extends = ["moe"]', "a part of itself"),
        ('counts = { e = "experts" }', 'parts = { a = "nothing" }', "no family 'nothing'"),
        ('counts = { e = "experts" }', 'tied = { "block.{i}.norm" = "b" }', "has no shape"),
        ('"block.{i}.norm" = "width"', '"block.{layer}.norm" = "width"', "numbers as {i}"),
        ('"block.{i}.norm" = "width"', '"block.{i}.norm" = 4', "must be text"),
        ('in out", stack = "e"', 'in out"', "either in the name or in `stack`"),
        ("add = -1", "add = inf", "must be a number"),
        ('= "block.{i}.router"', '= "block.{i}.gate"', "not a canonical tensor of a moe"),
        ('part = "serving"', 'part = "saving"', "'saving'"),
        ('part = "serving"', 'part = "serving", any = true', "needs the key 'model'"),
        ('when = "names=serving"', 'wen = "names=serving"', "perhaps for 'when'"),
        ("[models.moe]", "[models.mo]", "needs the key 'model'"),
    ],
)
def test_a_mistake_in_a_family_or_its_dialect_names_its_line(old, new, cause):
    text = EXAMPLES["moe.toml"]
    line = text[: text.index(old)].count("\n") + 1
    message = refusal(mixture(), target="mine", recipe=recipe(text.replace(old, new)))
    assert f"on line {line}:" in message
    assert cause in message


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
        ("a.{j}", '"norm.bias"', "written back"),
        ("a.{block}", '"norm.bias"', "must be text with"),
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
    assert f"{name} has a mistake on line 2:" in message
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
