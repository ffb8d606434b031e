"""[rewrite] recipes, held against what NumPy makes of the same arrays."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file

import streamvit
from bench import samples
from tests.support import processes
from tests.support.batches import batch, statuses, write_jobs
from tests.support.checkpoints import assert_same, filled, read, refusal, save, timm_vit

FUSE = '"qkv.{i}" = { fuse = ["q.{i}", "k.{i}", "v.{i}"], layout = "out in -> in out" }'
QKV = filled({f"{letter}.{i}": (4, 3) for letter in "vqk" for i in (0, 1)})
FUSED = {f"qkv.{i}": np.concatenate([QKV[f"{each}.{i}"] for each in "qkv"]).T for i in (0, 1)}


def recipe(*rules):
    """The first rule is on line 2."""
    Path("mine.toml").write_text("\n".join(["[rewrite]", *rules]))
    return "mine.toml"


def assert_both_ways(rules, source, expected):
    other = filled({"other.0": (2,)})
    for given_one, wanted, reverse in [(source, expected, False), (expected, source, True)]:
        stored = save({name: each.copy() for name, each in (given_one | other).items()})
        options = {"recipe": recipe(rules), "reverse": reverse, "strict": True, "overwrite": True}
        streamvit.convert(stored, "out.safetensors", **options)
        assert_same(load_file("out.safetensors"), wanted | other)


def test_rename_with_several_numbers_and_lists():
    source = filled({f"enc.{s}.fc1.{i}.{w}": (2,) for s in (0, 11) for i in (0, 2) for w in "wb"})
    expected = {
        f"layer{i}/stage{s}/{word}": source[f"enc.{s}.fc1.{i}.{word[0]}"]
        for s in (0, 11)
        for i in (0, 2)
        for word in ("weight", "bias")
    }
    rule = '"layer{i}/stage{s}/{weight,bias}" = "enc.{s}.fc1.{i}.{w,b}"'
    assert_both_ways(rule, source, expected)


def test_rules_act_at_once_so_numbers_can_shift():
    source = filled({f"a.{n}": (2,) for n in range(3)})
    expected = {f"a.{n + 1}": source[f"a.{n}"] for n in range(3)}
    assert_both_ways('"a.{1,2,3}" = "a.{0,1,2}"', source, expected)


def test_a_number_that_is_written_out_prevails():
    source = filled({"a.0": (2,), "a.1": (2,)})
    expected = {"stem": source["a.0"], "b.1": source["a.1"]}
    assert_both_ways('"b.{i}" = "a.{i}"\n"stem" = "a.0"', source, expected)


def test_any_alias_is_read_and_the_first_is_written():
    source, name = filled({"gamma": (2,)}), recipe('"scale" = "(weight|gamma)"')
    written = read(source, recipe=name)
    assert_same(written, {"scale": source["gamma"]})
    assert_same(read(written, recipe=name, reverse=True), {"weight": source["gamma"]})


def test_fuse_and_then_transpose():
    assert_both_ways(FUSE, QKV, FUSED)


def test_fuse_unequal_parts():
    source = filled({"q": (8, 3), "k": (2, 3), "v": (2, 3)})
    expected = {"qkv": np.concatenate(list(source.values()))}
    assert_both_ways('qkv = { fuse = ["q", "k", "v"], shares = [4, 1, 1] }', source, expected)


@pytest.mark.parametrize(("shares", "cuts"), [("", [4, 8]), (", shares = [4, 1, 1]", [8, 10])])
def test_transpose_and_then_split(shares, cuts):
    source = filled({"qkv.w": (5, 12), "qkv.u": (2, 12)})
    expected = {
        f"{letter}.{word}": part
        for word in "wu"
        for letter, part in zip("qkv", np.split(source[f"qkv.{word}"].T, cuts), strict=True)
    }
    rule = '"{q,k,v}.{w,u}" = { split = "qkv.{w,u}", layout = "in out -> out in"' + shares + " }"
    assert_both_ways(rule, source, expected)


def test_a_layout_with_factors():
    source = filled({"a": (6, 4)})
    expected = {"a": source["a"].reshape(2, 3, 4).transpose(2, 1, 0).reshape(1, 4, 6)}
    rule = 'a = { is = "a", layout = "(h d) in -> 1 in (d h)", sizes = { h = 2 } }'
    assert_both_ways(rule, source, expected)


def test_stack_goes_by_number_and_not_by_the_order_of_names():
    source = filled({f"{i}.expert.{e}": (2, 3) for i in (0, 1) for e in range(12)})
    stacked = {f"{i}.all": np.stack([source[f"{i}.expert.{e}"] for e in range(12)]) for i in (0, 1)}
    assert_both_ways('"{i}.all" = { is = "{i}.expert.{e}", stack = "e" }', source, stacked)
    assert_both_ways('"{i}.expert.{e}" = { is = "{i}.all", stack = "e" }', stacked, source)


def test_add():
    source = {"a": np.array([-1.5, 0.25, 3], "float16")}
    expected = {"b": np.array([-0.5, 1.25, 4], "float16")}
    assert_both_ways('b = { is = "a", add = 1 }', source, expected)
    report = streamvit.convert(source, "added.npz", recipe="mine.toml")
    assert report.changed == {"b": "1 is added to it"}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_sum_is_rounded_once_to_the_outputs_dtype(dtype):
    source = filled({"a": (500,)}, ml_dtypes.bfloat16)
    written = read(source, recipe=recipe('a = { is = "a", add = 1 }'), dtype=dtype)
    assert_same(written, {"a": (source["a"].astype("float64") + 1).astype(dtype)})


def test_drop():
    source = filled({"0.cache": (2,), "1.cache": (2,), "kept.cache": (2,)})
    name = recipe('"*.cache" = { drop = "it is rebuilt" }', '"kept" = "kept.cache"')
    report = streamvit.convert(source, "out.npz", recipe=name)
    assert report.dropped == {"0.cache": "it is rebuilt", "1.cache": "it is rebuilt"}
    back = streamvit.convert("out.npz", "back.npz", recipe=name, reverse=True, strict=True)
    assert_same(dict(np.load("back.npz")), {"kept.cache": source["kept.cache"]})
    assert "--reverse cannot bring back what the recipe drops: '*.cache'." in back.notes


@settings(max_examples=60)
@given(
    shares=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    layers=st.integers(0, 3),
    addend=st.sampled_from([0, 1, -0.5]),
    dtype=st.sampled_from(["float16", "float32", "float64"]),
    random=st.randoms(),
)
def test_any_rule_and_its_opposite(shares, shape, layers, addend, dtype, random):
    """No layers stands for no stack. Small whole numbers make every sum exact."""
    values = np.random.default_rng(0)
    number = ".{e}" if layers else ""
    names = [f"{letter}{number}" for letter in "abc"[: len(shares)]]
    order = random.sample(range(len(shape)), len(shape))
    parts, wholes = {}, []
    for e in range(layers or 1):
        layer = [values.integers(-99, 99, (n * shape[0], *shape[1:])).astype(dtype) for n in shares]
        parts |= {name.format(e=e): each for name, each in zip(names, layer, strict=True)}
        wholes.append(np.concatenate(layer).transpose(order) + addend)
    parts = dict(random.sample(list(parts.items()), len(parts)))
    whole = {"whole": np.stack(wholes) if layers else wholes[0]}

    axes, moved = " ".join("xyz"[: len(shape)]), " ".join("xyz"[axis] for axis in order)
    common = f"shares = {shares}" + ', stack = "e"' * bool(layers)
    joining = f'whole = {{ fuse = {names}, layout = "{axes} -> {moved}", add = {addend}'
    left, action = (f"{{{','.join('abc'[: len(shares)])}}}", "split") if shares[1:] else ("a", "is")
    parting = (
        f'"{left}{number}" = {{ {action} = "whole", layout = "{moved} -> {axes}", add = {-addend}'
    )
    for rule, source, expected in [(joining, parts, whole), (parting, whole, parts)]:
        name = recipe(f"{rule}, {common} }}")
        assert_same(read(source, recipe=name), expected)
        assert_same(read(expected, recipe=name, reverse=True), source)


def test_rewrites_come_after_rename_and_before_a_target():
    source = {name.replace("head.", "top."): each for name, each in timm_vit().items()}
    name = recipe('"head.{weight,bias}" = "last.{weight,bias}"')
    written = read(source, rename="top.=last.", recipe=name, target="hf")
    assert_same(written, read(timm_vit(), target="hf"))


def test_a_rule_that_matches_nothing_is_a_warning():
    name = recipe(FUSE, '"x.{weight,bias}" = "nrom.{weight,bias}"')
    source = save(QKV | filled({"norm.weight": (2,)}))
    assert "line 3 of mine.toml" in refusal(source, recipe=name, strict=True)
    [warning] = streamvit.convert(source, "out.npz", recipe=name).warnings
    assert warning == (
        "The rule on line 3 of mine.toml matches no tensor: it looks for 'nrom.weight', and the "
        "nearest name is 'norm.weight'."
    )


def test_many_idle_rules_are_counted():
    name = recipe(*(f'"b{n}" = "a{n}"' for n in range(25)))
    warnings = streamvit.convert(QKV, "out.npz", recipe=name).warnings
    assert warnings[10:] == ["15 more rules match no tensor."]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("a = 3", "must be text"),
        ('a.weight = "b"', "needs quotes"),
        ('a = { is = "b", layuot = "x -> x" }', "perhaps for 'layout'"),
        ('a = { layout = "x -> x" }', "just one of"),
        ('a = { is = "b", drop = "no" }', "just one of"),
        ('a = { drop = "no", add = 1 }', "does not go with"),
        ("a = { fuse = [] }", "not be empty"),
        ('a = { fuse = ["b", "b"] }', "different names"),
        ('a = { split = "b" }', "needs a list on the left"),
        ('a = { fuse = ["b", "c"], shares = [1] }', "each of the 2 parts"),
        ('a = { fuse = ["b", "c"], shares = [1, 0] }', "above zero"),
        ('a = { is = "b", layout = "x y -> x" }', "each axis once"),
        ('a = { is = "b", layout = "transpose" }', "not of the form"),
        ('a = { is = "b", layout = "(x y) -> x y", sizes = { z = 2 } }', "not in its layout"),
        ('a = { is = "b", add = nan }', "must be a number"),
        ('a = { is = "b.{e}", stack = "{e}" }', "takes the letter"),
        ('a = { is = "b", stack = "e" }', "to stack over"),
        ('a = "b.{e}"', 'stack = "e"'),
        ('"a.{x,y}" = "b.{x,y,z}"', "same length"),
        ('"a.{layer}" = "b.{layer}"', "numbers as {i}"),
        ('"a.{i}.{i}" = "b.{i}"', "numbers once"),
        ('"a.{i}{j}" = "b.{i}.{j}"', "touches another digit"),
        ('"a.*" = "b.*"', "only `drop` takes a *"),
        ('a = "first"', "has a rule already, on line 2"),
        ("a = b", "not TOML"),
    ],
)
def test_a_mistake_in_the_recipe_names_its_line(rule, cause):
    name = recipe('"x.a.y" = { fuse = [', '  "first", # a = "', '  "a"] }', rule, 'y = "z"')
    message = refusal(QKV, recipe=name)
    assert "mine.toml" in message
    assert "line 5" in message
    assert cause in message


@pytest.mark.parametrize(
    ("rule", "shapes", "cause"),
    [
        ('x = { fuse = ["a", "b"] }', {"a": (2,)}, "lacks 'b'"),
        ('x = { fuse = ["a", "b"] }', {"a": (4,), "b": (2,)}, "shares = [2, 1]"),
        ('x = { fuse = ["a", "b"] }', {"a": (2, 2), "b": (2, 3)}, "cannot be fused"),
        ('x = { fuse = ["a", "b"] }', {"a": (), "b": ()}, "cannot be fused"),
        ('"{x,y}" = { split = "a" }', {"a": (3,)}, "2 equal parts"),
        ('x = { is = "a", layout = "p q -> q p" }', {"a": (3,)}, "has the shape [3]"),
        ('x = { is = "a", layout = "(p q) -> q p" }', {"a": (6,)}, "sizes = { p = N }"),
        ('x = { is = "a.{e}", stack = "e" }', {"a.0": (2,), "a.2": (2,)}, "lacks 'a.1'"),
        ('x = { is = "a.{e}", stack = "e" }', {"a.0": (2,), "a.1": (3,)}, "are [2] and [3]"),
        ('"x.{e}" = { is = "a", stack = "e" }', {"a": ()}, "a stack of up to"),
        ('x = "(a|b)"', {"a": (2,), "b": (2,)}, "two of its aliases"),
    ],
)
def test_a_rule_that_does_not_fit_names_its_line(rule, shapes, cause):
    message = refusal(filled(shapes), recipe=recipe("", rule))
    assert "The rule on line 3 of mine.toml does not fit" in message
    assert cause in message


def test_other_refusals():
    assert "both become 'q.0'" in refusal(QKV, recipe=recipe('"q.0" = "k.0"'))
    assert "int64" in refusal({"a": np.arange(2)}, recipe=recipe('a = { is = "a", add = 1 }'))
    assert "drops every tensor" in refusal(QKV, recipe=recipe('"*" = { drop = "no use" }'))
    assert "--reverse needs --recipe" in refusal(QKV, reverse=True)
    Path("dialect.toml").write_text('extends = "timm"')
    assert "this recipe has none" in refusal(QKV, recipe="dialect.toml", reverse=True)


def test_parts_of_different_dtypes_need_one_to_be_chosen():
    source = {"a": np.ones(2, "float16"), "b": np.zeros(2, "float32")}
    name = recipe('x = { fuse = ["a", "b"] }')
    assert "--dtype" in refusal(source, recipe=name)
    assert_same(read(source, recipe=name, dtype="fp16"), {"x": np.array([1, 1, 0, 0], "float16")})


@pytest.mark.slow
def test_a_dry_run_and_verify():
    job = [save(QKV), "out.npz", "--recipe", recipe(FUSE)]
    dry = json.loads(processes.streamvit("run", *job, "--dry-run", "--json").stdout)
    assert (dry["tensors_read"], dry["fused"]) == (6, 2)
    assert not Path("out.npz").exists()
    streamvit.convert(*job[:2], recipe="mine.toml")
    assert processes.streamvit("verify", *job).returncode == 0
    back = ["out.npz", "back.npz", *job[2:], "--reverse"]
    assert [processes.streamvit(verb, *back).returncode for verb in ("run", "verify")] == [0, 0]
    recipe(FUSE.replace('"q.{i}", "k.{i}"', '"k.{i}", "q.{i}"'))
    assert processes.streamvit("verify", *job).returncode == 1


def test_a_batch_follows_its_recipe():
    np.savez("fused.npz", **FUSED)
    jobs = [
        {"source": str(save(QKV)), "output": "there.npz"},
        {"source": "fused.npz", "output": "back.npz", "reverse": True},
    ]
    write_jobs(jobs, {"recipe": recipe(FUSE)})
    assert not batch()["failed"]
    assert_same(dict(np.load("there.npz")), FUSED)
    assert_same(dict(np.load("back.npz")), QKV)
    assert set(statuses(batch()).values()) == {"skipped"}
    recipe(FUSE.replace('in out"', 'in out", add = 2'))
    batch()
    assert_same(dict(np.load("there.npz")), {name: each + 2 for name, each in FUSED.items()})


@pytest.mark.slow
def test_experts_are_stacked_and_unstacked_in_100_mib(is_full):
    count = 64 if is_full else 12  # Of 32 MiB each.
    shapes = {f"{e}.{word}": (2048, 2048) for e in range(count) for word in ("gate", "up")}
    samples.write_npz(Path("in.npz"), shapes)
    options = ["--recipe", recipe('all = { fuse = ["{e}.gate", "{e}.up"], stack = "e" }')]
    assert processes.peak_mebibytes("in.npz", "all.safetensors", *options) <= 100
    assert processes.peak_mebibytes("all.safetensors", "back.npz", *options, "--reverse") <= 100
    source, back = np.load("in.npz"), np.load("back.npz")
    assert sorted(back) == sorted(shapes)
    with safe_open("all.safetensors", "numpy") as file:
        stacked = file.get_slice("all")
        assert stacked.get_shape() == [count, 4096, 2048]
        for e in (0, 10, count - 1):
            pair = {name: source[name] for name in (f"{e}.gate", f"{e}.up")}
            assert np.array_equal(stacked[e], np.concatenate(list(pair.values())))
            assert_same({name: back[name] for name in pair}, pair)
