"""DeepSpeed's ZeRO. The float32 weights lie end to end in vectors, of which each rank has a piece.

Those pieces are in the optimizer's files. The model's file has the names and the shapes, and in
stages 1 and 2 also a rounded copy of every weight.
"""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from streamvit.checkpoint import diagnosis, side_files
from streamvit.checkpoint.ranks import frozen_weights, series
from streamvit.checkpoint.ranks.series import JUST_THIS_PIECE, NUMBER, Series, Whole, unwrapped
from streamvit.errors import DamagedError, Error, NotFoundError, UsageError, listing
from streamvit.formats import Entry, torch
from streamvit.formats.common import headers
from streamvit.formats.common.pickles import Instance, items_of
from streamvit.io import limits
from streamvit.io.files import File
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array, Joined, as_type
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import DType

_FILE = re.compile(rf"(?:(?:bf16_)?zero_pp_rank_{NUMBER}_)?mp_rank_\d+_(model|optim)_states\.pt")
# Those of tensor parallelism, of pipelines and of experts.
_OF_PARALLEL_MODELS = re.compile(r"(.*mp_rank_0*[1-9]\d*_|layer_\d+[-_]|expp_rank_).*_states\.pt")
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER_ENDING = "_mp_rank_00_optim_states.pt"
_LATEST = "latest"
_STEP = re.compile(r"global_step[0-9]+")

Shapes = Mapping[str, Shape]


@dataclass(frozen=True)
class _Partition:
    """One rank's piece of the float32 weights."""

    vectors: Sequence[Array]
    ranks: int
    paddings: Any
    step: Hashable
    settings: Hashable


def _steps_in(folder: Location) -> list[Location]:
    paths = (path for path in folder.iterdir() if _STEP.fullmatch(path.name) and path.is_dir())
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def latest_step(folder: Location) -> Location | None:
    """Find the step that the file `latest` names, or without that file the only one."""
    if not (folder / _LATEST).is_file():
        steps = _steps_in(folder)
        if len(steps) > 1:
            raise UsageError(
                f"{folder} has no file {_LATEST!r} to choose among DeepSpeed's steps. Name one of "
                f"them, such as {steps[-1]}."
            )
        return next(iter(steps), None)
    file = File.at(folder / _LATEST)
    tag = diagnosis.head_of(file, limits.MOST_NAME_BYTES).decode(errors="replace").strip()
    step = headers.path_inside(folder, tag, file)
    if not (tag and step.is_dir()):
        raise NotFoundError(
            f"{file} names the step {tag!r}, which is not there. Name a step's own folder."
        )
    return step


def has_steps(folder: Location) -> bool:
    return (folder / _LATEST).is_file() or bool(_steps_in(folder))


def mention_masters(folder: Location, ledger: Ledger) -> None:
    if steps := listing(map(str, reversed(_steps_in(folder)))):
        ledger.note(
            f"Read the model that is saved in {folder}. For DeepSpeed's float32 weights, name "
            f"{steps}."
        )


def join(folder: Location, names: Sequence[str], ledger: Ledger) -> Whole | None:
    if not any(_FILE.fullmatch(name) or _OF_PARALLEL_MODELS.fullmatch(name) for name in names):
        return None
    beside = sorted({*names, *(path.name for path in folder.iterdir())})
    if parallel := listing(filter(_OF_PARALLEL_MODELS.fullmatch, beside)):
        raise _parallel_error(folder, f"it has {parallel}")
    models = Series(folder, "zero_pp_rank_", "_mp_rank_00_model_states.pt")
    is_stage_3 = bool(models.present())
    if is_stage_3 and _WHOLE_MODEL in beside:
        raise DamagedError(
            f"{folder} has the files of ZeRO 3, so {_WHOLE_MODEL!r} is from another run, or they "
            "are. Copy the files of one checkpoint into a folder of their own."
        )
    first = models.path(0) if is_stage_3 else folder / _WHOLE_MODEL
    series.check_none_missing(folder, range(1), [0] * first.is_file(), lambda _: first.name)
    model = series.open_torch(first)
    state = items_of(model.root) or {}
    if type(count := state.get("mp_world_size")) is int and count > 1:
        raise _parallel_error(folder, f"its mp_world_size is {count}")
    optimizers = _optimizers(folder)
    frozen_weights.doubt_if_left_out(folder, state, is_stage_3, ledger)
    is_named = list(names) == [_WHOLE_MODEL]
    if not is_stage_3 and (is_named or not (state.get("param_shapes") and optimizers.present())):
        if state.get("param_shapes"):
            ledger.note(
                f"{first} has the weights in the dtype of their training. For the float32 ones, "
                "name its folder, with the optimizer's files of all ranks in it."
            )
        return Whole(torch.FORMAT, model.entries(), [first], _model_folder(folder))
    if not optimizers.present():
        raise NotFoundError(
            f"{folder} is a checkpoint of DeepSpeed's ZeRO 3, whose weights lie in the optimizer's "
            f"files, and it has no '*{_OPTIMIZER_ENDING}'. Gather those of all ranks there."
        )

    partitions = _partitions(optimizers, is_stage_3)
    groups = [_shapes(model, each) for each in _list(model, state.get("param_shapes"))]
    paths = list(partitions)
    if is_stage_3:
        paths += models.paths(len(partitions))
        weights = _frozen(paths[len(partitions) :]) | dict(_of_stage_3(groups, partitions))
    else:
        paths.append(first)
        weights = dict(_of_stages_1_and_2(groups, partitions))
    ledger.note(f"Joined the float32 weights of {len(partitions)} ranks of ZeRO in {folder}.")
    entries = list(_entries(model, weights, is_stage_3))
    return Whole(torch.FORMAT, entries, paths, _model_folder(folder), key="module")


def _parallel_error(folder: Location, sign: str) -> Error:
    return Error(
        f"{folder} holds a model that is divided among several ranks by its tensors, layers or "
        f"experts: {sign}. streamvit joins only ZeRO's partitions, so merge it with its trainer's "
        f"own tool. {JUST_THIS_PIECE}"
    )


def _model_folder(step: Location) -> Location:
    """Find the folder with the config, which transformers' Trainer saves beside the step's."""
    step = step.absolute()
    is_step = step.name.startswith("global_step") or (step.parent / _LATEST).is_file()
    return step.parent if is_step and not side_files.config_in(step, "model") else step


def _optimizers(folder: Location) -> Series:
    both = [Series(folder, f"{each}zero_pp_rank_", _OPTIMIZER_ENDING) for each in ("", "bf16_")]
    found = {each.path(ranks[0]): each for each in both if (ranks := each.present())}
    series.check_alike("their dtype", {path: each.before for path, each in found.items()})
    return next(iter(found.values()), both[0])


def _partitions(files: Series, is_stage_3: bool) -> dict[Location, _Partition]:
    found = {path: _partition(path, is_stage_3) for path in map(files.path, files.present())}
    series.check_alike("their number of ranks", {path: each.ranks for path, each in found.items()})
    files.paths(max((each.ranks for each in found.values()), default=1))
    series.check_alike("their optimizer's step", {path: each.step for path, each in found.items()})
    series.check_alike("their settings", {path: each.settings for path, each in found.items()})
    return found


def _partition(path: Location, is_stage_3: bool) -> _Partition:
    contents = series.open_torch(path)
    top = items_of(contents.root) or {}
    state = items_of(top.get("optimizer_state_dict")) or {}
    listed = state.get("fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups")
    count = state.get("partition_count")
    counts: list[Any] = count if isinstance(count, list) else [count]
    if not (listed and isinstance(listed, list) and all(listed) and counts):
        raise Error(
            f"{path} lacks the float32 weights of ZeRO {'3' if is_stage_3 else '1 and 2'}. It is "
            "from another run, or they were offloaded to NVMe. Save the checkpoint again."
        )
    if not all(headers.is_count(each) and each for each in counts):
        raise contents.file.damaged("it does not say how many ranks there were")
    if len(set(counts)) > 1:
        raise _parallel_error(path.parent, "its groups have different numbers of ranks")
    vectors = [_flat(contents.tensor(each, "the float32 weights")) for each in listed]
    inner = items_of(state.get("base_optimizer_state") or state.get("optimizer_state_dict")) or {}
    settings = items_of(top.get("ds_config")) or {}
    plain = frozenset(item for item in settings.items() if isinstance(item[1], str | int | float))
    paddings = state.get("param_alignment_paddings")
    kinds = len(vectors), frozenset(vector.dtype for vector in vectors)
    return _Partition(vectors, counts[0], paddings, _step(contents, inner), (plain, kinds))


def _step(contents: torch.Contents, optimizer: Mapping[Any, Any]) -> int | None:
    """Read the step. torch's optimizers count it for each weight, and apex's for each group."""
    states, groups = items_of(optimizer.get("state")) or {}, optimizer.get("param_groups")
    for holder in [*states.values(), *(groups if isinstance(groups, list) else ())]:
        match (items_of(holder) or {}).get("step"):
            case int(step):
                return step
            case Instance() as node if (array := contents.tensor(node, "step")).shape == ():
                value = float(Tensor("step", as_type(array, DType.FLOAT32), ()).numpy())
                return int(value) if value.is_integer() else None
    return None


def _of_stages_1_and_2(
    groups: Sequence[Shapes], partitions: Mapping[Location, _Partition]
) -> Iterator[tuple[str, Array]]:
    """Yield the weights of each group, whose vector is cut wherever the cuts may fall."""
    path, first = next(iter(partitions.items()))
    if len(first.vectors) != len(groups):
        raise _misfit_error(path)
    for number, shapes in enumerate(groups):
        vector = _joined([each.vectors[number] for each in partitions.values()])
        paddings = _paddings(path, first, number, len(shapes))
        needed, unit = sum(map(prod, shapes.values())) + sum(paddings), 2 * len(partitions)
        if not needed <= vector.shape[0] <= needed + -needed % unit:
            raise _misfit_error(path)
        start = 0
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            yield name, _shaped(vector.crop((range(start, start + prod(shape)),)), shape)
            start += prod(shape) + padding


def _paddings(path: Location, partition: _Partition, group: int, count: int) -> list[int]:
    """List the padding that follows each weight, with the option `parameter_alignment`."""
    if partition.paddings is None:
        return [0] * count
    match partition.paddings[group:] if isinstance(partition.paddings, list) else None:
        case [list(own), *_] if len(own) == count and all(map(headers.is_count, own)):
            return own
    raise _misfit_error(path)


def _of_stage_3(
    groups: Sequence[Shapes], partitions: Mapping[Location, _Partition]
) -> Iterator[tuple[str, Array]]:
    """Yield the weights, each cut evenly among ranks whose vectors need not match the groups."""
    vectors = {path: _joined(each.vectors) for path, each in partitions.items()}
    listed = [item for shapes in groups for item in shapes.items()]
    count = len(listed) * len(vectors)
    limits.check_limit(next(iter(vectors)).parent, "chunks", count, limits.MOST_CHUNKS_IN_ALL)
    needed = sum(_per_rank(prod(shape), len(vectors)) for _, shape in listed)
    for path, vector in vectors.items():
        if vector.shape != (needed,):
            raise _misfit_error(path)
    start = 0
    for name, shape in listed:
        own = range(start, start + _per_rank(prod(shape), len(vectors)))
        yield name, _shaped(_joined([each.crop((own,)) for each in vectors.values()]), shape)
        start = own.stop


def _frozen(paths: Sequence[Location]) -> dict[str, Array]:
    """Join the untrained weights of stage 3, of which each rank's model file has a piece."""
    steps, layouts, pieces = {}, {}, {}
    for path in paths:
        contents = series.open_torch(path)
        state = items_of(contents.root) or {}
        frozen = _shapes(contents, state.get("frozen_param_shapes") or {})
        trained = [_shapes(contents, each) for each in _list(contents, state.get("param_shapes"))]
        fragments = items_of(state.get("frozen_param_fragments")) or {}
        pieces[path] = {name: _flat(contents.tensor(fragments.get(name), name)) for name in frozen}
        lengths = [(_per_rank(prod(shape), len(paths)),) for shape in frozen.values()]
        if [piece.shape for piece in pieces[path].values()] != lengths:
            raise _misfit_error(path)
        steps[path] = step if type(step := state.get("global_steps")) is int else None
        dtypes = tuple(piece.dtype for piece in pieces[path].values())
        layouts[path] = hash(tuple(tuple(each.items()) for each in [frozen, *trained])), dtypes
    series.check_alike("their step", steps)
    series.check_alike("their weights' names or shapes", layouts)
    return {
        name: _shaped(_joined([own[name] for own in pieces.values()]), shape)
        for name, shape in frozen.items()
    }


def _entries(model: torch.Contents, joined: dict[str, Array], is_stage_3: bool) -> Iterator[Entry]:
    """Yield the entries of the model's file, with the joined weights in the place of its own."""
    state = items_of(model.root) or {}
    weights = {unwrapped(name): array for name, array in joined.items()}
    named, frozen = items_of(state.get("module")) or {}, set()
    for alias, owner in (items_of(state.get("shared_params")) or {}).items():
        if not (isinstance(alias, str) and isinstance(owner, str)):
            continue
        if unwrapped(owner) in weights:
            weights.setdefault(unwrapped(alias), weights[unwrapped(owner)])
        elif is_stage_3 and owner not in named and unwrapped(owner) not in named:
            # exclude_frozen_parameters takes out only the first name of a tied weight.
            frozen.add(unwrapped(alias))
    listed = _list(model, state.get("buffer_names", []))
    buffers = {unwrapped(name) for name in listed if type(name) is str}
    for entry in model.entries():
        match entry.keys:
            case ["module", name] if unwrapped(name) in weights:
                yield _entry(name, weights.pop(unwrapped(name)))
            case ["module", name] if unwrapped(name) in frozen:
                pass
            case ["module", name] if (
                is_stage_3 and entry.make_array and unwrapped(name) not in buffers
            ):
                is_state = name.endswith("_extra_state")
                yield entry if is_state else Entry(entry.keys, partial(_refuse, model.file, name))
            case ["frozen_param_fragments", *_]:
                pass
            case _:
                yield entry
    yield from (_entry(name, array) for name, array in weights.items())


def _entry(name: str, array: Array) -> Entry:
    return Entry(("module", name), lambda: array)


def _refuse(file: File, name: str) -> Array:
    raise Error(
        f"{file} names {name!r}, and no rank has saved its values. That befalls a weight that the "
        "optimizer was not given, and in old versions of DeepSpeed a frozen or shared one. "
        "Save the model again, with save_16bit_model."
    )


def _misfit_error(path: Location) -> Error:
    return DamagedError(
        f"The weights in {path} do not fit the shapes that the model's file lists. Check that all "
        "files in its folder are from one run."
    )


def _list(contents: torch.Contents, node: Any) -> list[Any]:
    if not isinstance(node, list):
        raise contents.file.damaged("it lacks the lists of a checkpoint of DeepSpeed's ZeRO")
    return node


def _shapes(contents: torch.Contents, node: Any) -> Shapes:
    shapes = {}
    for name, size in (items_of(node) or {}).items():
        match name, size:
            case str(), Instance(arguments=[[*shape]]) | [*shape]:
                headers.check_shape(contents.file, name, DType.FLOAT32, shape)
                shapes[name] = tuple(shape)
            case _:
                raise contents.file.damaged("it has a shape that is not valid")
    return shapes


def _per_rank(count: int, ranks: int) -> int:
    """Count the values in each rank's piece. The last is padded to the size of the others."""
    return -(-count // ranks)


def _flat(array: Array) -> Array:
    return array.reshape((prod(array.shape),))


def _joined(vectors: Sequence[Array]) -> Array:
    return vectors[0] if len(vectors) == 1 else Joined(tuple(vectors), 0)


def _shaped(vector: Array, shape: Shape) -> Array:
    """Shape a vector, less its padding. Pieces of whole rows stay apart, for a quick transpose."""
    vector, row = vector.crop((range(prod(shape)),)), prod(shape[1:])
    if isinstance(vector, Joined) and not any(piece.shape[0] % row for piece in vector.members):
        pieces = [piece.reshape((piece.shape[0] // row, *shape[1:])) for piece in vector.members]
        return _joined(pieces)
    return vector.reshape(shape)
