"""What a message says is true, and the remedy that it names works."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import streamvit
from streamvit.cli.commands import app
from tests.dialects.test_recipes import example
from tests.support.checkpoints import (
    clip,
    filled,
    jax_vit,
    llava,
    read,
    refusal,
    save,
    save_shards,
    timm_vit,
    without,
)
from tests.support.doubts import accepting
from tests.support.models import assert_close, randomised
from tests.support.quantized import quantized_llava
from tests.support.transformers import (
    LANGUAGE,
    VISION,
    WORDS,
    config_in,
    folder_of,
    loaded_as_it_says,
    new_language_model,
    new_llava,
    new_vit,
    result_of,
)

pytestmark = pytest.mark.slow

SOURCE = Path(streamvit.__file__).parent


def command(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def new(name, **settings):
    model_class = getattr(transformers, name)
    return randomised(model_class(model_class.config_class(**settings)))


OTHER_MODELS = {
    "paligemma": lambda: new(
        "PaliGemmaForConditionalGeneration",
        text_config=LANGUAGE | {"head_dim": 8},
        vision_config=dict(VISION),
        projection_dim=LANGUAGE["hidden_size"],
    ),
    "idefics2": lambda: new(
        "Idefics2ForConditionalGeneration",
        text_config=dict(LANGUAGE),
        vision_config=dict(VISION),
        perceiver_config={"resampler_depth": 1, "resampler_head_dim": 4},
    ),
    "olmoe": lambda: new_language_model("olmoe", num_experts=2, num_experts_per_tok=1),
}


@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_another_model_is_called_by_its_own_name_and_divided_by_its_numbers(kind):
    source = folder_of(OTHER_MODELS[kind]())
    shown = command(f"inspect {source}").stdout
    assert re.search(rf"Model +{kind}\b", shown)
    assert "incomplete" not in shown
    assert json.loads(command(f"inspect {source} --json").stdout)["model"] == kind
    for target in ("timm", "mindspore"):
        assert f"this is a {kind!r}, which streamvit does not know" in refusal(
            source, target=target
        )

    streamvit.convert(source, "out/", pipeline="auto:2", strict=True)
    stages = config_in("out", "device_map.json")
    towers = {stage for name, stage in stages.items() if "vis" in name or "embed" in name}
    assert (towers, set(stages.values())) == ({0}, {0, 1})
    assert read("out").keys() == read(source).keys()


def test_the_language_model_beside_a_tower_that_has_no_rules():
    model = OTHER_MODELS["idefics2"]()
    streamvit.convert(folder_of(model), "out/", part="language", strict=True)
    assert_close(result_of(loaded_as_it_says()), model(WORDS).logits)


def test_heads_of_the_one_part_that_is_left():
    options = {"only": "language_model.*", "target": "hf", "heads": 2}
    accepting("unstated-settings", save(llava()), **options)
    assert config_in()["num_attention_heads"] == 2


def test_no_advice_is_to_drop_what_has_no_rule():
    source = save(timm_vit(blocks__0__gain=(12,)))
    assert "drop" not in refusal(source, target="hf")
    [*_, warning] = streamvit.convert(source, "out.pth", target="timm", unmapped="drop").warnings
    assert "does not get 'blocks.0.gain'" in warning


def test_a_name_on_the_hub():
    assert "hf://google/vit-base-patch16-224." in refusal("google/vit-base-patch16-224")
    assert "hf://" not in refusal("runs/last.pth")


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (llava(), {"global_pool": True, "target": "hf", "only": "language_model.*"}),
        (llava(), {"heads": "vision=2", "target": "hf", "only": "language_model.*"}),
        (timm_vit(), {"heads": "bogus=7"}),
        (timm_vit(), {"unmapped": "keep"}),
        (timm_vit(), {"unmapped": "drop", "target": "timm"}),
    ],
    ids=lambda each: next(iter(each))[:11],
)
def test_an_option_that_does_nothing(weights, options):
    warnings = streamvit.convert(save(weights), "out.npz", **options).warnings
    assert f"--{next(iter(options)).replace('_', '-')} does nothing" in " ".join(warnings)


@pytest.fixture
def sources():
    save(timm_vit(), "vit.safetensors")
    save(timm_vit(stray=(2,)), "stray.safetensors")
    save(timm_vit(pos_embed=(1, 13, 12)), "oblong.safetensors")
    save(timm_vit(patch_embed__backbone__stem__weight=(4,)), "hybrid.safetensors")
    save(without(timm_vit(pos_embed=(1, 16, 12)), "cls_token"), "plain.safetensors")
    save(read(jax_vit(), target="big-vision"), "jax.safetensors")
    save(clip(), "clip.safetensors")
    save(llava(), "llava.safetensors")
    save(without(llava(), "vision_tower", "projector"), "half.safetensors")
    save(quantized_llava("GPTQ"), "gptq.safetensors")
    save(filled({"a": (2,), "b": (2,)}), "other.safetensors")
    save({"a": np.float32([7e4])}, "large.safetensors")
    save({"a": np.complex64([1])}, "complex.safetensors")
    save(
        read(timm_vit(), target="hf")
        | {"vit.encoder.layer.0.attention.attention.key.bias": np.ones(12, "f2")},
        "mixed.safetensors",
    )
    save_shards(llava(), "shards")
    torch.save({"optimizer": {"state": {"a": torch.ones(1)}}}, "optimizer.pth")
    torch.save({"module": {"a": torch.ones(0)}, "param_shapes": [1]}, "zero.pt")
    Path("taken.pth").touch()
    Path("rules.toml").write_text('[tensors]\nstray = { drop = "no weight" }')
    Path("swapped.toml").write_text(
        'extends = "timm"\n[parts.attention.tensors]\n'
        '"attn.qkv.weight".fuse = ["k.weight", "q.weight", "v.weight"]'
    )
    Path("odd.toml").write_text(
        Path(example("tiny.toml")).read_text().replace("heads head_width", "a b")
    )
    Path("sized.toml").write_text(
        Path("odd.toml").read_text().replace("facts = {", "facts = { three = 3, a = 3,")
    )
    Path("channels.json").write_text('{"num_channels": 3}')


@pytest.fixture
def folders():
    folder_of(new_vit(), "vit-hf")
    folder_of(new_vit(hidden_act="relu"), "relu-hf")
    folder_of(new_llava(), "llava-hf")


# The arguments of `run`; the remedy in its message; and what to take out and put in to follow it.
# A group in the remedy is the message's own suggestion, for \1.
REMEDIES = [
    (
        "half.safetensors out.pth --target hf --only * --grid 2x2",
        "Leave --grid out",
        "--grid 2x2",
        "",
    ),
    (
        "half.safetensors out.pth --target hf --only * --image-size 8",
        "Leave --image-size out",
        "--image-size 8",
        "",
    ),
    (
        "llava.safetensors out/ --only vision_tower.* --target mindspore --pipeline 1,1",
        "Leave --pipeline out",
        "--pipeline 1,1",
        "",
    ),
    ("vit.safetensors out.pth --rename a=*", r"Take one out", "a=*", "head=top"),
    (
        "vit.safetensors out.pth --resize bilinear",
        "needs --image-size. Add that",
        "",
        "--image-size 8",
    ),
    ("vit.safetensors out.pth --heads 3", "does nothing without a --target", "", "--target hf"),
    ("other.safetensors out.pth --part vision", "leave --part out", "--part vision", ""),
    ("vit.safetensors taken.pth", "Use --overwrite", "", "--overwrite"),
    ("vit.safetensors out.onnx", "Choose one with --format", "", "--format npz"),
    ("vit.safetensors out.onnx", "end the name with a slash", "out.onnx", "out.onnx/"),
    (
        "vit.safetensors out.pth --max-shard-size 1KB",
        r"write to (\S+) with (--format \w+)",
        "out.pth",
        r"\1 \2",
    ),
    (
        "vit.safetensors out/ --format orbax --pipeline 1,1",
        "Leave --pipeline out",
        "--pipeline 1,1",
        "",
    ),
    (
        "vit.safetensors out/ --pipeline 1,1 --max-shard-size 1",
        "Leave --max-shard-size out",
        "--max-shard-size 1",
        "",
    ),
    ("vit.safetensors out/ --pipeline 3,3", r"use (--pipeline auto:\d)", "--pipeline 3,3", r"\1"),
    ("other.safetensors out/ --pipeline 1,1", "Leave --pipeline out", "--pipeline 1,1", ""),
    ("vit.safetensors out.pth --target tim", r"Did you mean (\w+)", "--target tim", r"--target \1"),
    ("vit.safetensors out.pth --global-pool", "needs --target. Add that", "", "--target timm"),
    ("vit.safetensors out.pth --source timm", "Add a --target", "", "--target hf"),
    ("vit.safetensors out.pth --target torchvision --set a=b", "Leave --set out", "--set a=b", ""),
    (
        "vit.safetensors out.pth --target torchvision --global-pool",
        "Leave --global-pool out",
        "--global-pool",
        "",
    ),
    ("vit.safetensors out/ --target hf", "Give it with --heads N", "", "--heads 3"),
    (
        "clip.safetensors out/ --target hf",
        "--heads N,text=N",
        "",
        "--heads 3,text=3 --set activation=gelu",
    ),
    (
        "clip.safetensors out.ckpt --target mindspore",
        "dialect with --source",
        "",
        "--source openai-clip",
    ),
    ("vit.safetensors out/ --target timm", "Give it with --heads N", "", "--heads 3"),
    ("vit.safetensors out.npz --target jax", "Give it with --heads", "", "--heads 3"),
    (
        "vit.safetensors out.npz --recipe tiny.toml --target tiny",
        "Give it with --heads",
        "",
        "--heads 3",
    ),
    (
        "vit.safetensors out.npz --recipe odd.toml --target odd",
        "facts = { three = N }",
        "--recipe odd.toml --target odd",
        "--recipe sized.toml --target sized",
    ),
    (
        "plain.safetensors out.pkl --target aitemplate --set batch=1",
        "Give it with --heads",
        "",
        "--heads 3",
    ),
    (
        "vit.safetensors out/ --target hf --heads 3",
        r"with --set epsilon=",
        "",
        "--set epsilon=1e-6",
    ),
    (
        "vit.safetensors out/ --target timm --heads 3",
        r"with --set activation=",
        "",
        "--set activation=gelu",
    ),
    (
        "clip.safetensors out/ --target open-clip --heads 3,text=3",
        r"or --set activation=",
        "",
        "--set activation=gelu",
    ),
    ("oblong.safetensors out.pth --image-size 8", "in patches with --grid", "", "--grid 3x4"),
    (
        "oblong.safetensors out.pth --target torchvision --grid 3x4",
        "Choose a square --image-size",
        "",
        "--image-size 8",
    ),
    (
        "vit.safetensors out.pth --image-size 18",
        r"such as (\d+x\d+)",
        "--image-size 18",
        r"--image-size \1",
    ),
    ("other.safetensors out.pth --image-size 8", "leave --image-size out", "--image-size 8", ""),
    ("hybrid.safetensors out.pth --image-size 8", "leave --image-size out", "--image-size 8", ""),
    ("hybrid.safetensors out.pth --target timm", "leave --target out", "--target timm", ""),
    ("other.safetensors out.pth --target timm", "leave --target out", "--target timm", ""),
    ("vit.safetensors out.pth --frames 2", "add (--target timesformer)", "", r"\1"),
    ("stray.safetensors out.pth --target timm", "rules with --recipe", "", "--recipe rules.toml"),
    ("stray.safetensors out.pth --target timm", "leave --target out", "--target timm", ""),
    ("stray.safetensors out.pth --target timm", "use (--unmapped keep)", "", r"\1"),
    (
        "vit.safetensors out.pth --target hf --recipe swapped.toml",
        "which it is with --source",
        "",
        "--source timm",
    ),
    (
        "half.safetensors out.pth --target hf",
        "parts that it has with --only",
        "",
        "--only *",
    ),
    ("llava.safetensors out.pth --target timm", "add (--part vision)", "", r"\1"),
    (
        "llava.safetensors out.pth --target timm",
        "that have are: .*(hf)",
        "--target timm",
        r"--target \1",
    ),
    (
        "llava.safetensors out.pth --target timm --part language",
        "that have one are: .*(hf)",
        "--target timm",
        r"--target \1",
    ),
    (
        "llava.safetensors out.pth --part text",
        r"Choose (\w+) or vision with --part",
        "--part text",
        r"--part \1",
    ),
    ("vit.safetensors out.pth --part text", "Leave --part out", "--part text", ""),
    ("other.safetensors out.pth --rename a=b", "Leave one of them out with --drop", "", "--drop b"),
    ("mixed.safetensors out.pth --target timm", "choose one with --dtype", "", "--dtype fp32"),
    ("large.safetensors out.pth --dtype fp16", "Use (--dtype bfloat16)", "--dtype fp16", r"\1"),
    ("complex.safetensors out.ckpt", r"These can: (\w+)", "", r"--format \1"),
    ("gptq.safetensors out.pth --dtype bf16", "leave --dtype out", "--dtype bf16", ""),
    (
        "gptq.safetensors out.pth --dtype bf16",
        "not quantized with --only",
        "",
        "--only vision_tower.*",
    ),
    (
        "gptq.safetensors out.pth --target hf",
        "not quantized with --only",
        "",
        "--only vision_tower.*",
    ),
    ("gptq.safetensors out.pth --target hf", "leave --target out", "--target hf", ""),
    ("optimizer.pth out.pth", r"take all with (--key \.)", "", r"\1"),
    ("zero.pt out.pth", r"give (--key \.)", "", r"\1"),
    (
        "shards/model-00001-of-00003.safetensors out.pth",
        "name their folder",
        "/model-00001-of-00003.safetensors",
        "",
    ),
    (
        "vit.safetensors out.pth --like other.safetensors",
        "Add --dry-run to list",
        "--like other.safetensors",
        "--like vit.safetensors --dry-run",
    ),
]
OF_FOLDERS = [
    (
        "vit-hf out/ --rename vit.=ours.",
        "a file that fits with --config",
        "",
        "--config vit-hf/config.json",
    ),
    (
        "vit-hf out/ --target timm --config larger",
        r"add (--image-size \S+ --resize \w+)",
        "",
        r"\1",
    ),
    ("bare.pth out.pth --config vit-hf", "does nothing without a --target", "", "--target hf"),
    ("llava-hf out/ --only language_model.*", "add a --target", "", "--target hf"),
    ("vit-hf out/ --config relu-hf", r"give (--config \S+json)", "--config relu-hf", r"\1"),
    ("vit-hf out/ --target timm", "own folder with --config", "", "--config pixels"),
    (
        "vit-hf out/ --max-shard-size 9KB --target timm",
        "leave --format, --max-shard-size",
        "--max-shard-size 9KB",
        "",
    ),
    ("bare.pth out/ --target hf --heads 3", "its config with --config", "", "--config vit-hf"),
    (
        "words.pth out/ --target hf --heads 4",
        "its own config with --config",
        "",
        "--config llava-hf",
    ),
    ("words.pth out/ --target hf", "give that with --config", "", "--config llava-hf"),
    ("bare.pkl out.pth --target timm", "give --config a JSON file", "", "--config channels.json"),
]


def follow(arguments, remedy, old, new):
    """The message may be a refusal or a warning. Followed, it is gone, and the job is done."""
    named = re.search(remedy, command(f"run {arguments} --quiet").stderr)
    assert named
    assert old in arguments
    edited = (
        arguments.replace(old, named.expand(new)) if old else f"{arguments} {named.expand(new)}"
    )
    result = command(f"run {edited} --quiet {'--overwrite' * ('taken' not in arguments)}")
    assert result.exit_code == 0, result.stderr
    assert not re.search(remedy, result.stderr)


@pytest.mark.usefixtures("sources")
@pytest.mark.parametrize("row", REMEDIES, ids=lambda row: row[1])
def test_a_remedy_works(row):
    follow(*row)


@pytest.mark.usefixtures("folders")
@pytest.mark.parametrize("row", OF_FOLDERS, ids=lambda row: row[1])
def test_a_remedy_for_a_folder_works(row):
    streamvit.convert("vit-hf", "bare.pth")
    streamvit.convert("vit-hf", "bare.pkl", target="aitemplate")
    streamvit.convert("llava-hf", "words.pth", part="language")
    new_vit().config.save_pretrained("pixels")
    Path("pixels/preprocessor_config.json").write_text('{"size": 8}')
    Path("channels.json").write_text('{"num_channels": 3}')
    shutil.copytree("pixels", "larger")
    Path("larger/preprocessor_config.json").write_text('{"size": 12}')
    follow(*row)


def test_every_option_that_a_message_names_exists():
    texts = (path.read_text() for path in SOURCE.rglob("*") if path.suffix in (".py", ".toml"))
    named = {flag for text in texts for flag in re.findall(r"(?<![\w-])--[a-z][a-z_-]+", text)}
    commands = (each.name for each in app.registered_commands)
    shown = "".join(command(f"{name} --help").stdout for name in ("", *commands))
    of_maes_scripts = {"--finetune", "--resume", "--global_pool"}
    named.remove("--x-s")  # A directory bucket's name ends in --x-s3.
    assert named - set(re.findall(r"--[a-z-]+", shown)) == of_maes_scripts
