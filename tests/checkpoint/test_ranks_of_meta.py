"""Meta's files, cut from a small Llama as its model-parallel layers cut it."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import assert_same, filled, read, refusal
from tests.support.doubts import accepting

AXES = {"wq": 0, "wk": 0, "wv": 0, "w1": 0, "w3": 0, "output": 0, "wo": 1, "w2": 1}
LAYER = {
    **dict.fromkeys(["attention.wq", "attention.wo"], (32, 32)),
    **dict.fromkeys(["attention.wk", "attention.wv"], (16, 32)),
    **dict.fromkeys(["feed_forward.w1", "feed_forward.w3"], (48, 32)),
    "feed_forward.w2": (32, 48),
    **dict.fromkeys(["attention_norm", "ffn_norm"], (32,)),
}
SHAPES = {f"layers.0.{name}": shape for name, shape in LAYER.items()}
SHAPES |= {"tok_embeddings": (40, 32), "output": (40, 32), "norm": (32,)}
WHOLE = filled({f"{name}.weight": shape for name, shape in SHAPES.items()})


def saved(ranks, embedding_axis=0, folder="in", weights=WHOLE):
    Path(folder).mkdir()
    params = {"dim": 32, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5}
    Path(folder, "params.json").write_text(json.dumps(params))

    def piece(name, values, rank):
        kind = name.split(".")[-2]
        axis = (AXES | {"tok_embeddings": embedding_axis}).get(kind)
        count = min(ranks, 2) if kind in ("wk", "wv") else ranks
        return values if axis is None else values.chunk(count, axis)[rank * count // ranks].clone()

    paths = [Path(folder, f"consolidated.{rank:02}.pth") for rank in range(ranks)]
    for rank, path in enumerate(paths):
        torch.save({key: piece(key, torch.tensor(x), rank) for key, x in weights.items()}, path)
    return paths


@pytest.mark.parametrize("embedding_axis", [0, 1], ids=["Llama 3", "Llama 2"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_folder_or_any_file_gives_the_whole(ranks, embedding_axis):
    saved(1, folder="one")
    for source in ["in", *saved(ranks, embedding_axis)]:
        assert_same(read(source), WHOLE)
        assert_same(read(source, target="hf"), read("one", target="hf"))


def test_each_missing_file_is_named():
    for path in (paths := saved(4)):
        path.rename("away")
        assert path.name in refusal("in")
        Path("away").rename(path)
    for path in paths[1:]:
        path.unlink()
    assert "consolidated.03.pth" in refusal(paths[0])


def test_a_file_of_another_run_is_named():
    other = saved(2, folder="other", weights={name: 2 * x for name, x in WHOLE.items()})
    other[1].replace(saved(2)[1])
    assert "consolidated.01.pth has other values" in accepting("mixed-ranks", "in")[0]


def test_a_tensor_whose_cut_is_unknown_is_refused():
    saved(2, weights=WHOLE | filled({"layers.0.experts.weight": (4, 4)}))
    assert "'layers.0.experts.weight'" in refusal("in")
