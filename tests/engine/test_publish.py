import errno
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import streamvit
from streamvit.engine.disk import work_folder
from streamvit.io import system
from streamvit.jobs.convert import convert
from streamvit.options import parse_options
from tests.support import processes
from tests.support.checkpoints import assert_same, filled, interrupt, read, refusal, save, snapshot

WEIGHTS = filled(dict.fromkeys("abcdefghijkl", (100,)))
OLDER = filled(dict.fromkeys("xyz", (200,)))
OUTPUTS = {"out.ckpt": {}, "out/": {"max_shard_size": 1000}}


def convert_calling(on_progress, source, output):
    return convert(source, output, parse_options({"overwrite": True, "threads": 1}), on_progress)


@pytest.fixture(params=OUTPUTS)
def older_output(request):
    streamvit.convert(save(OLDER), request.param, **OUTPUTS[request.param])
    return request.param


def test_an_older_output_is_replaced_only_on_request(older_output):
    assert "--overwrite" in refusal(save(WEIGHTS), older_output)
    streamvit.convert("in.safetensors", older_output, overwrite=True)
    assert_same(read(older_output), WEIGHTS)
    assert not list(Path().rglob(".*"))


@pytest.mark.parametrize("call", ["pwrite", "fsync", "preadv"])
def test_a_failure_leaves_the_older_output(older_output, call, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, call, fail)
    assert "Input/output error" in refusal(save(WEIGHTS), older_output, overwrite=True)
    assert "Input/output error" in refusal(save(WEIGHTS), "new/parents/out.ckpt")


def test_the_older_output_stands_until_the_end(older_output):
    seen = []
    convert_calling(lambda _: seen.append(set(read(older_output))), save(WEIGHTS), older_output)
    assert seen == [set(OLDER)] * len(WEIGHTS)


@pytest.mark.parametrize("output", OUTPUTS)
def test_data_is_on_disk_before_it_has_its_name(output, monkeypatch):
    synced = {}
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.update({os.fstat(file).st_ino: Path(output).exists()})
    )
    report = streamvit.convert(save(WEIGHTS), output, **OUTPUTS[output])
    assert {synced[os.stat(file).st_ino] for file in report.files} == {False}
    assert synced[os.stat(".").st_ino] is True


def older_and_newer(**options):
    """The folder is left with the older: an index and three shards."""
    streamvit.convert(save(WEIGHTS), "out/", **options)
    newer = snapshot()
    streamvit.convert(save(OLDER), "out/", max_shard_size=1000, overwrite=True)
    save(WEIGHTS)
    return snapshot(), newer


# Without Linux's exchange, the four older files move out, the new ones get ready, and the sixth
# rename decides.
@pytest.mark.parametrize("step", range(9))
def test_an_interrupted_swap_in_steps_is_undone_or_finished(step, monkeypatch):
    monkeypatch.setattr(system, "_LIBC", None)
    (older, newer), steps, rename = older_and_newer(), iter(range(99)), Path.rename

    def interrupted(origin, destination):
        rename(origin, destination)
        if next(steps) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        streamvit.convert("in.safetensors", "out/", overwrite=True)
    assert snapshot() == (older if step < 5 else newer)


KILLED_AT_A_RENAME = """
import os, sys, streamvit, streamvit.io.system
streamvit.io.system._LIBC = None
steps, rename = iter(range(99)), os.rename
os.rename = lambda *paths: os._exit(9) if next(steps) == int(sys.argv[1]) else rename(*paths)
streamvit.convert("in.safetensors", "out/", max_shard_size=1600, overwrite=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", range(11))
def test_the_next_run_settles_a_swap_in_steps_that_was_killed(step):
    older, newer = older_and_newer(max_shard_size=1600)  # They have the same names.
    assert subprocess.call([sys.executable, "-c", KILLED_AT_A_RENAME, str(step)]) == 9
    assert Path("out/model.safetensors.index.json").exists() == (step == 0)
    with pytest.raises(streamvit.Error, match="--overwrite"):
        streamvit.convert("in.safetensors", "out/")
    assert snapshot() == (older if step < 6 else newer)


def test_a_folder_keeps_what_is_not_the_checkpoint():
    streamvit.convert(save(OLDER), "out/", max_shard_size=1000)
    others = ["out/notes.json", "out/mine.safetensors", "out/model.ckpt"]
    for name in [*others, "out/model.safetensors"]:
        Path(name).write_text("older")
    report = streamvit.convert(save(WEIGHTS), "out/", overwrite=True)
    assert sorted(map(str, Path("out").iterdir())) == sorted([*others, *report.files])
    assert "also holds 'mine.safetensors', 'model.ckpt'" in report.warnings[0]


def test_a_private_output_stays_private():
    Path("out.ckpt").touch(0o600)
    streamvit.convert(save(WEIGHTS), "out.ckpt", overwrite=True)
    assert Path("out.ckpt").stat().st_mode & 0o777 == 0o600


def test_the_source_is_never_replaced():
    source = save(WEIGHTS, "in/model.safetensors")
    Path("alias").symlink_to("in")
    Path("in/config.json").write_text("{}")
    for output in [source, "alias/model.safetensors", "in/config.json", "in/"]:
        assert "is the source" in refusal(source, output, format="npz", overwrite=True)


def test_two_runs_cannot_share_an_output(older_output):
    def start_another(progress):
        with pytest.raises(streamvit.Error, match="Another run"):
            streamvit.convert("in.safetensors", older_output, overwrite=True)

    convert_calling(start_another, save(WEIGHTS), older_output)
    assert_same(read(older_output), WEIGHTS)


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 900), os.utime])
def test_a_source_that_changes_gives_no_output(change):
    source = save(WEIGHTS)
    os.utime(source, (0, 0))
    with pytest.raises(streamvit.Error, match="changed while"):
        convert_calling(lambda _: change(source), source, "out.ckpt")
    assert list(Path().iterdir()) == [source]


def test_a_source_that_is_rewritten_under_its_old_time_gives_no_output():
    source = save(WEIGHTS)
    os.utime(source, (0, 0))

    def rewrite(progress):
        if progress.done == progress.total:
            source.write_bytes(source.read_bytes()[:-1] + b"x")
            os.utime(source, (0, 0))

    with pytest.raises(streamvit.Error, match="changed while"):
        convert_calling(rewrite, source, "out.ckpt")
    assert list(Path().iterdir()) == [source]


def test_older_shards_that_are_links_keep_their_targets():
    streamvit.convert(save(OLDER), "blobs/")
    Path("out").mkdir()
    for blob in Path("blobs").iterdir():
        Path("out", blob.name).symlink_to(".." / blob)
    streamvit.convert(save(WEIGHTS), "out/", overwrite=True)
    assert_same(read("out"), WEIGHTS)
    assert_same(read("blobs"), OLDER)


def test_too_little_disk(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "has 1000 B free" in refusal(save(WEIGHTS))


def test_places_that_cannot_take_an_output():
    source = save(WEIGHTS)
    Path("file").touch()
    Path("folder.ckpt").mkdir()
    assert "file is not a folder" in refusal(source, "file/out.ckpt")
    assert "Cannot write" in refusal(source, "x" * 300 + ".ckpt")
    assert "not a folder" in refusal(source, "file", overwrite=True)
    assert "not a regular file" in refusal(source, "folder.ckpt", overwrite=True)


def test_missing_parents_are_created():
    streamvit.convert(save(WEIGHTS), "a/b/out.CKPT")
    assert_same(read("a/b/out.CKPT"), WEIGHTS)


def once(act):
    done = []
    return lambda progress: done or done.append(act())


def test_a_run_whose_work_was_deleted_leaves_the_next_runs_alone():
    def begin_again():
        [path] = Path("out").iterdir()
        shutil.rmtree(path)
        work = other.enter_context(work_folder.locked(path, "out"))
        work.new.mkdir()
        (work.new / "m.safetensors").write_text("half")

    with ExitStack() as other:
        with pytest.raises(streamvit.Error, match="was deleted"):
            convert_calling(once(begin_again), save(WEIGHTS), "out/m.safetensors")
        assert [path.read_text() for path in Path("out").rglob("m.*")] == ["half"]
        assert not Path("out/m.safetensors").exists()


def _make_the_folder():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")


def test_a_folder_that_is_made_midway_takes_the_output():
    convert_calling(once(_make_the_folder), save(WEIGHTS), "out/")
    assert_same(read("out"), WEIGHTS)
    assert Path("out/notes.txt").exists()
    assert not list(Path().rglob(".*"))


@pytest.mark.usefixtures("small_units")
def test_a_folder_that_is_made_between_two_runs_takes_over_the_work():
    weights = filled(dict.fromkeys("abcdef", (30_000,)))
    interrupt(save(weights), "out/")
    _make_the_folder()
    assert streamvit.convert("in.safetensors", "out/").bytes_resumed > 0
    assert_same(read("out"), weights)


@pytest.mark.slow
def test_an_older_tree_that_is_read_only_wedges_nothing():
    plain = ["setpriv", "--bounding-set=-dac_override,-fowner"] if os.geteuid() == 0 else []
    command = [
        *plain,
        *processes.COMMAND,
        "run",
        save(OLDER),
        "out",
        "--format=orbax",
        "--overwrite",
    ]
    streamvit.convert("in.safetensors", "out", format="orbax")
    for mode, status in [(0o555, 2), (0o755, 0)]:
        for path in filter(Path.is_dir, Path("out").iterdir()):
            path.chmod(mode)
        assert subprocess.run(command, capture_output=True).returncode == status
        assert_same(read("out"), OLDER)
        assert not list(Path("out").glob(".streamvit*"))


@pytest.mark.parametrize(
    "act", [lambda path: os.link(path, "backup"), lambda path: path.chmod(0o400)]
)
def test_a_link_to_the_source_or_a_new_mode_is_no_change(act):
    source = save(WEIGHTS)
    convert_calling(once(lambda: act(source)), source, "out.ckpt")
    assert_same(read("out.ckpt"), WEIGHTS)


@pytest.mark.parametrize("replace", [os.replace, shutil.copy2])
def test_a_handle_notices_another_file_of_the_same_size_and_time(replace):
    negated = {name: -each for name, each in WEIGHTS.items()}
    for path in (save(WEIGHTS), save(negated, "other")):
        os.utime(path, (1, 1))
    checkpoint = streamvit.open("in.safetensors")
    time.sleep(0.02)  # A file system's clock ticks every few milliseconds.
    replace("other", "in.safetensors")
    with pytest.raises(streamvit.Error, match="changed while"):
        checkpoint["b"].numpy()


def test_the_work_folder_is_removed_once_its_lock_is_closed(monkeypatch):
    """NFS would keep the open lock in it, under another name."""
    rmdir, held = Path.rmdir, []

    def watching(path):
        held.extend(
            each for each in Path("/proc/self/fd").iterdir() if "/lock" in os.path.realpath(each)
        )
        rmdir(path)

    monkeypatch.setattr(Path, "rmdir", watching)
    streamvit.convert(save(WEIGHTS), "out.ckpt")
    assert (held, list(Path().glob(".*"))) == ([], [])
