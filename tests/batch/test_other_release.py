"""A job that an earlier release finished is kept if its output is right, and redone if not."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

import streamvit
from streamvit.batch import tasks
from streamvit.ledger import Ledger
from streamvit.steps import ties
from streamvit.targets import mlx
from streamvit.targets.gguf import tower
from tests.support.adapters import adapted
from tests.support.batches import batch, files_in, statuses, write_jobs
from tests.support.gguf import language, qwen2_5_vl, tensors_in
from tests.support.transformers import config_in, folder_of

pytestmark = pytest.mark.slow

LEDGER = Path("jobs.toml.ledger")


@contextmanager
def as_an_earlier_release():
    """Its ledger accounted for less, and its lines name no release."""

    def entering(self, tensors):
        self.written.extend(tensors := list(tensors))
        return iter(tensors)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ledger, "account", entering)
        patch.setattr("streamvit.targets.traits.account", lambda *_: None)
        patch.setattr("streamvit.engine.plan.__version__", "0.1.0")
        yield patch
        assert not batch()["failed"]
    lines = map(json.loads, LEDGER.read_text().splitlines())
    older = ({key: line[key] for key in line if key != "release"} for line in lines)
    LEDGER.write_text("".join(f"{json.dumps(line)}\n" for line in older))


@pytest.mark.parametrize("size", ["5GB", "10KB"])
def test_a_folder_that_repeats_its_tied_head_is_kept_and_checked_only_once(size, monkeypatch):
    folder_of(language("llama, tied"))
    job = {"source": "in", "output": "out/", "target": "hf", "max_shard_size": size}
    write_jobs([job])
    with as_an_earlier_release() as patch:
        patch.setattr(ties, "for_target", lambda tensors, *_, **__: tensors)
    before = files_in("out")
    assert "lm_head.weight" in streamvit.open("out")
    assert statuses(batch()) == {"out/": "skipped"}
    monkeypatch.setattr(tasks, "is_still_right", lambda *_: pytest.fail("It is checked again."))
    assert statuses(batch()) == {"out/": "skipped"}
    assert files_in("out") == before

    write_jobs([job | {"dtype": "bf16"}])
    assert statuses(batch()) == {"out/": "converted"}
    assert "lm_head.weight" not in streamvit.open("out")


def test_a_gguf_that_lost_its_head_is_redone():
    folder_of(model := language("qwen2", tie_word_embeddings=True))
    adapted(model, modules_to_save=["lm_head"])
    write_jobs([{"source": "in", "output": "out.gguf", "lora": "adapter"}])
    with as_an_earlier_release() as patch:
        patch.setattr(
            ties, "for_target", lambda old, *_, **__: (t for t in old if t.name != "head")
        )
    assert "output.weight" not in tensors_in("out.gguf")
    assert statuses(batch()) == {"out.gguf": "converted"}
    assert "output.weight" in tensors_in("out.gguf")


def test_a_folder_whose_config_was_wrong_is_redone():
    folder_of(language("mistral", sliding_window=4))
    write_jobs([{"source": "in", "output": "out/", "target": "mlx"}])
    with as_an_earlier_release() as patch:
        patch.setattr(mlx.config, "_with_window", lambda config, *_, **__: config)
    assert statuses(batch()) == {"out/": "converted"}
    assert config_in()["max_position_embeddings"] == 4


def test_a_job_that_has_got_a_config_since_is_redone():
    folder_of(language("llama"))
    job = {"source": str(Path("in/model.safetensors").rename("bare.safetensors")), "output": "out/"}
    write_jobs([job])
    with as_an_earlier_release():
        pass
    write_jobs([job | {"config": "in"}])
    assert statuses(batch()) == {"out/": "converted"}
    assert config_in()["model_type"] == "llama"


@pytest.mark.parametrize(("mean", "status"), [(None, "skipped"), ([0.1] * 3, "converted")])
def test_the_keys_of_an_mmproj_count(mean, status):
    folder_of(qwen2_5_vl())
    write_jobs([{"source": "in", "output": "out.gguf"}])
    keys_of = tower.keys_of
    with as_an_earlier_release() as patch:
        wrong = {"clip.vision.image_mean": mean} if mean else {}
        patch.setattr(tower, "keys_of", lambda *given: keys_of(*given) | wrong)
    assert statuses(batch()) == {"out.gguf": status}


def test_a_job_whose_source_has_changed_since_is_redone():
    folder_of(model := language("llama"))
    write_jobs([{"source": "in", "output": "out.gguf"}])
    with as_an_earlier_release():
        pass
    model.model.norm.weight[-1] += 1
    folder_of(model)
    assert statuses(batch()) == {"out.gguf": "converted"}
