"""The manual's table of which family goes to which target is made from the registries.

To write it anew:

    .venv/bin/python -m tests.test_table_of_families
"""

import re
from pathlib import Path

from streamvit.dialects.catalogue import built_in
from streamvit.dialects.fit import holds
from streamvit.models.family import built_in_families

PAGE = Path(__file__).parents[1] / "docs/dialects.md"
HEADING = "| model | family | `--target` | also read from |\n|---|---|---|---|\n"

# What a reader calls the models of each family, in the order of the rows.
MODELS = {
    "vit": "ViT, MAE, DeiT III, DINOv2, and the towers of CLIP and SigLIP",
    "deit": "distilled DeiT",
    "dinov3": "DINOv3's ViTs",
    "clip": "CLIP",
    "siglip": "SigLIP, SigLIP 2",
    "llama": "Llama, Mistral, Qwen2, Phi-3",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3-MoE",
    "mixtral": "Mixtral",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3 without pictures",
    "gpt2": "GPT-2",
    "gemma3": "Gemma 3 with pictures",
    "llava": "LLaVA",
    "llava_next": "LLaVA-NeXT",
    "llava_onevision": "LLaVA-OneVision",
    "smolvlm": "SmolVLM, Idefics 3",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen_vision": "Qwen2.5-VL's tower alone",
    "text": "CLIP's text tower alone",
    "siglip_text": "SigLIP's text tower alone",
}


def row(name):
    family, dialects = built_in_families().get(name), built_in().values()
    targets = [each.name for each in dialects if holds(each, family)]
    known = [each.name for each in dialects if any(t.family.name == name for t in each.tables)]
    lists = [name], targets, set(known) - set(targets)
    cells = (", ".join(f"`{each}`" for each in sorted(names)) for names in lists)
    return f"| {' | '.join([MODELS[name], *cells])} |\n"


def current_page():
    table = HEADING + "".join(map(row, MODELS))
    page, count = re.subn(rf"{re.escape(HEADING)}(\|.*\n)*", table, PAGE.read_text())
    assert count == 1
    return page


def test_every_family_has_a_row():
    assert set(MODELS) == set(built_in_families().whole)


def test_the_table_is_current():
    assert PAGE.read_text() == current_page(), "Run python -m tests.test_table_of_families"


def test_every_dialect_is_described():
    section = PAGE.read_text().partition("## The dialects")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([\w-]+)` \|", section, re.M)) == set(built_in())


if __name__ == "__main__":
    PAGE.write_text(current_page())
