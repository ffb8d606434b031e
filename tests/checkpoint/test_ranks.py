"""What real ranks of DeepSpeed and FSDP saved is rebuilt exactly, or refused."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import streamvit
from bench.samples import Stack, write_zero
from streamvit.cli.commands import app
from tests.support import faults, processes
from tests.support.batches import batch, statuses, write_jobs
from tests.support.checkpoints import refusal
from tests.support.doubts import accepting
from tests.support.transformers import WORDS, loaded_as_it_says

pytestmark = pytest.mark.slow

ZEROS = ["zero1", "zero2", "zero2-aligned", "zero3", "zero2-wrapped", "zero3-wrapped"]
ZEROS += ["checkpoint-5000"]
OF_NET = [
    *("fsdp1", "fsdp1-mesh", "fsdp1-hybrid", "fsdp2", "fsdp2-hybrid", "fsdp2-nested"),
    *("dcp-uncoordinated", "dcp-safetensors", "safetensors", "safetensors-in-two"),
]
TRUTHS = (
    {name: name for name in [*ZEROS, "grid"]}
    | dict.fromkeys(OF_NET, "net")
    | dict.fromkeys(["verl", "safetensors-llama"], "llama")
)
LLAMAS = ["checkpoint-5000", "verl", "safetensors-llama"]

FSDP = "model_world_size_4_rank_{}.pt"
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
ROUNDED = "mp_rank_00_model_states.pt"

WITHOUT_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["torch", "deepspeed", "transformers"]))
import streamvit
for number, source in enumerate(sys.argv[1:]):
    unknown_ranks = "/safetensors" in source and "llama" not in source
    streamvit.convert(source, f"{number}.safetensors", accept=["partial-source"] * unknown_ranks)
"""


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """One launch serves all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "trained"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            made = tmp_path_factory.mktemp("training")
            script = Path(faults.__file__).with_name("trainers.py")
            # Without -P, the transformers.py beside it would hide the library.
            subprocess.run([sys.executable, "-P", script, made], check=True, timeout=600)
            made.rename(folder)
    return folder


@pytest.fixture
def copied(trained):
    return lambda name: Path(shutil.copytree(trained / name, name))


@pytest.fixture
def truth(trained):
    return lambda name: torch.load(trained / f"{TRUTHS[name]}.truth")


def assert_exact(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def converted(source, **options):
    streamvit.convert(source, "out.safetensors", overwrite=True, **options)
    return load_file("out.safetensors")


def ranks_files(folder):
    step = folder / (folder / "latest").read_text() if (folder / "latest").exists() else folder
    return sorted(path for path in step.iterdir() if path.is_file() and path.suffix != ".json")


def test_the_folder_or_any_file_gives_the_whole_without_the_libraries(trained, truth):
    sources = {
        source: name
        for name in TRUTHS
        for source in [trained / name, *ranks_files(trained / name)]
        if source.name != ROUNDED
    }
    subprocess.run([sys.executable, "-c", WITHOUT_LIBRARIES, *sources], check=True)
    for number, (source, name) in enumerate(sources.items()):
        print(source)
        assert_exact(load_file(f"{number}.safetensors"), truth(name))


@pytest.mark.parametrize("name", LLAMAS)
def test_transformers_loads_it(name, copied, truth):
    folder = copied(name)
    for state in ("training_args.bin", "scheduler.pt", "rng_state_0.pth"):
        torch.save({"state": torch.ones(1)}, folder / state)
    streamvit.convert(folder, "out/", target="hf", dtype="bf16", strict=True)
    model = loaded_as_it_says().to(torch.bfloat16)
    assert_exact(model.state_dict(), {key: x.bfloat16() for key, x in truth(name).items()})
    assert model(WORDS).logits.isfinite().all()
    assert not [path for path in Path("out").iterdir() if path.suffix in (".pt", "", ".py")]


@pytest.mark.parametrize("name", sorted(TRUTHS.keys() - {"safetensors", "safetensors-in-two"}))
def test_each_missing_file_is_named(name, copied):
    for path in ranks_files(folder := copied(name)):
        path.rename("away")
        assert path.name in refusal(folder)
        Path("away").rename(path)


def test_an_unknown_number_of_ranks_is_a_doubt_until_a_config_settles_it(copied, trained):
    (copied("safetensors-llama") / "config.json").unlink()
    assert "with --config" in refusal("safetensors-llama")
    streamvit.convert("safetensors-llama", "whole/", config=trained / "base", strict=True)

    folder = copied("safetensors")
    message, _ = accepting("partial-source", folder)
    assert ("how many ranks" in message, "--config" in message) == (True, False)
    # Only a run insists.
    assert "embed.weight" in streamvit.open(folder)
    assert "how many ranks" in " ".join(
        CliRunner().invoke(app, ["inspect", "safetensors"]).stdout.split()
    )
    assert CliRunner().invoke(app, ["diff", "safetensors", "out"]).exit_code == 0
    (second := ranks_files(folder)[1]).unlink()
    assert second.name in refusal(folder)


@pytest.mark.parametrize("name", ["safetensors-llama", "verl", "checkpoint-5000", "fsdp1"])
def test_a_file_that_is_alone_or_renamed_is_refused(name, copied):
    first, *others = ranks_files(copied(name))
    for path in others:
        path.rename(path.name)
    assert "missing" in refusal(first)
    renamed = others[-1].with_stem("renamed").name
    Path(others[-1].name).rename(renamed)
    assert "--key ." in refusal(renamed)


@pytest.mark.parametrize(
    ("name", "file"),
    [("zero2", OPTIMIZER), ("zero3", f"bf16_{OPTIMIZER}"), ("zero3", MODEL)],
)
def test_a_rank_of_another_step_is_named(name, file, copied):
    folder, file = copied(name), file.format(2)
    shutil.copy(folder / "global_step1" / file, folder / "global_step2")
    message = refusal(folder)
    assert (file in message, "step (1, against 2)" in message) == (True, True)


@pytest.mark.parametrize(
    ("name", "other", "file"),
    [
        ("zero3/global_step1", "checkpoint-5000/global_step1", f"bf16_{OPTIMIZER}"),
        ("zero3/global_step1", "checkpoint-5000/global_step1", MODEL),
        ("zero1/global_step1", "zero2/global_step1", OPTIMIZER),
        ("fsdp2", "verl", FSDP),
    ],
)
def test_a_rank_of_another_run_is_named(name, other, file, copied, trained):
    shutil.copy(trained / other / file.format(2), copied(name))
    assert file.format(2) in refusal(name)


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2", "fsdp2-hybrid"])
def test_one_rank_in_the_place_of_another_is_named(name, copied):
    shutil.copy(copied(name) / FSDP.format(0), Path(name, FSDP.format(1)))
    assert FSDP.format(1) in refusal(name)


def test_latest_is_followed_and_a_whole_model_comes_first(copied, truth):
    folder = copied("zero3")
    earlier = converted(folder / "global_step1")
    assert not earlier["middle.weight"].equal(truth("zero3")["middle.weight"])
    (folder / "latest").write_text("global_step1\n")
    assert_exact(converted(folder), earlier)
    (folder / "latest").write_text("global_step9")
    assert "'global_step9', which is not there" in refusal(folder, "other.pth")

    torch.save({"whole": torch.ones(2)}, folder / "pytorch_model.bin")
    report = streamvit.convert(folder, "whole.safetensors")
    assert list(load_file("whole.safetensors")) == ["whole"]
    assert "global_step2" in report.notes[0]


def test_the_model_file_of_stage_1_is_whole_in_itself(copied, truth):
    rounded = {key: x.bfloat16() for key, x in truth("zero1").items()}
    for path in sorted(copied("zero1").rglob("*optim_states.pt")):
        assert_exact(converted(path.with_name(ROUNDED)), rounded)
        path.unlink()
    assert_exact(converted("zero1"), rounded)


@pytest.mark.parametrize("name", ["zero1", "zero3", "safetensors"])
def test_the_first_file_under_another_name_does_not_pass(name, trained):
    first = ranks_files(trained / name)[0]
    renamed = shutil.copy(first, f"renamed{first.suffix}")
    assert re.search("ranks' pieces|but training state", refusal(renamed))


@pytest.mark.parametrize("name", ["zero1-unfrozen", "zero3-unfrozen"])
def test_frozen_weights_that_were_left_out_are_a_doubt(name, trained):
    message, _ = accepting("partial-source", trained / name, "out.safetensors")
    assert "exclude_frozen_parameters" in message
    assert "frozen.weight" not in load_file("out.safetensors")


@pytest.mark.parametrize("name", ["zero1", "zero1-llama"])
def test_stage_1_with_all_its_weights_is_no_doubt(name, trained):
    assert_exact(converted(trained / name, strict=True), torch.load(trained / f"{name}.truth"))


@pytest.mark.parametrize("has_latest", [True, False])
def test_the_ranks_are_joined_in_place_of_a_stub(has_latest, copied, trained, truth):
    folder = copied("checkpoint-5000")
    shutil.copy(trained / "stub/model.safetensors", folder)
    if not has_latest:
        (folder / "latest").unlink()
    report = streamvit.convert(folder, "out/", target="hf", dtype="fp32", strict=True)
    assert "model.safetensors was saved without gathering" in report.notes[0]
    assert_exact(loaded_as_it_says().state_dict(), truth("checkpoint-5000"))


def test_a_stub_without_its_ranks_is_refused(copied):
    stub = copied("stub") / "model.safetensors"
    for source in (stub, "stub"):
        assert "is a stub" in refusal(source, dtype="fp32")
    Path("stub/latest").write_text("global_step1")  # Its step was deleted, to save room.
    assert "is a stub" in refusal("stub")
    assert_exact(converted(stub, key="."), load_file(stub))


def test_several_steps_without_latest(copied, truth):
    (copied("zero3") / "latest").unlink()
    assert "such as zero3/global_step2." in refusal("zero3")
    assert_exact(converted("zero3/global_step2"), truth("zero3"))


@pytest.mark.parametrize("has_stub", [False, True])
@pytest.mark.parametrize("name", ["zero2-adapter", "fsdp-adapter"])
def test_peft_loads_an_adapter_that_lay_in_the_ranks(name, has_stub, copied, trained):
    import peft

    folder = copied(name)
    if has_stub:
        save_file({}, folder / "adapter_model.safetensors")
    streamvit.convert(folder, "out/", strict=True)
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]
    base = AutoModelForCausalLM.from_pretrained(trained / "base")
    found = peft.PeftModel.from_pretrained(base, "out").state_dict()
    assert_exact(found, torch.load(trained / f"{name}.truth"))


def test_files_of_ranks_that_do_not_say_how_they_fit():
    for rank in range(2):
        torch.save({"w": torch.full((2,), rank)}, f"rank_{rank}.pt")
    assert "several ranks' files" in accepting("partial-source", "rank_1.pt")[0]
    assert converted("rank_1.pt", key=".", strict=True)["w"].tolist() == [1, 1]


def test_only_batch_norms_may_differ_between_ranks(copied):
    def give_each_its_own(name):
        for rank in range(4):
            path = Path("fsdp2", FSDP.format(rank))
            state = torch.load(path, weights_only=False)
            torch.save(state | {name: torch.full((2,), rank + 1.0)}, path)

    copied("fsdp2")
    give_each_its_own("bn.running_mean")
    assert converted("fsdp2")["bn.running_mean"].tolist() == [1, 1]
    give_each_its_own("later.weight")
    assert "'later.weight'" in accepting("mixed-ranks", "fsdp2")[0]


@pytest.mark.parametrize(("name", "why"), [("fsdp1-local", "LOCAL_STATE"), ("partial", "Partial")])
def test_what_cannot_be_joined(name, why, trained):
    assert why in refusal(trained / name)


@pytest.mark.parametrize("pattern", ["rank_{}.pt", "model-rank{:02}-final.bin", "part{}.pth"])
def test_files_of_other_names(pattern, copied, truth):
    folder = copied("fsdp2")
    for rank in range(4):
        (folder / FSDP.format(rank)).rename(folder / pattern.format(rank))
    assert_exact(converted(folder / pattern.format(3)), truth("fsdp2"))
    if "rank" in pattern:
        assert_exact(converted(folder), truth("fsdp2"))


def test_a_step_of_verl(trained, truth):
    shutil.copytree(trained / "verl", "step/actor")
    torch.save({"state": torch.ones(1)}, "step/actor/optim_world_size_4_rank_0.pt")
    assert_exact(converted("step"), truth("verl"))


def test_one_piece_on_request(trained, truth):
    piece = converted(trained / "fsdp2" / FSDP.format(1), key=".")
    assert piece["embed.weight"].equal(truth("fsdp2")["embed.weight"][3:6])


@pytest.mark.usefixtures("small_units")
@pytest.mark.parametrize("name", LLAMAS)
def test_it_resumes_after_a_kill(name, trained, truth):
    keywords = {"source": str(trained / name), "output": "out.safetensors"}

    steps = faults.steps_of(keywords)
    Path("out.safetensors").unlink()
    writes = [number for number, call in enumerate(steps, 1) if call == "pwrite"]
    assert faults.run_with("kill", writes[len(writes) * 3 // 4], keywords) == -signal.SIGKILL
    assert streamvit.convert(**keywords).bytes_resumed
    assert_exact(load_file("out.safetensors"), truth(name))


@pytest.mark.parametrize("name", LLAMAS)
def test_inspect_a_dry_run_verify_and_a_batch(name, copied, truth):
    def run(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    first, *_, last = ranks_files(copied(name))
    assert "333" in run("inspect", str(last)).stdout
    plan = streamvit.convert(name, "out/", dry_run=True).plan
    assert {each.name for each in plan.sources} >= truth(name).keys()
    assert not Path("out").exists()

    jobs = write_jobs([{"source": name, "output": "out/"}])
    assert [statuses(batch(jobs))["out/"] for _ in range(2)] == ["converted", "skipped"]
    assert run("verify", name, "out/").exit_code == 0
    first.touch()
    assert statuses(batch(jobs)) == {"out/": "converted"}

    [output] = Path("out").glob("*.safetensors")
    output.write_bytes(output.read_bytes()[:-4] + b"0000")
    assert run("verify", name, "out/").exit_code == 1


@pytest.mark.parametrize("options", [[], ["--target", "mindspore", "--dtype", "float16"]])
def test_memory(options):
    write_zero(Path("in"), Stack(1, 1024, 1024, 8))
    assert processes.peak_mebibytes("in", "out/", *options) <= 100
