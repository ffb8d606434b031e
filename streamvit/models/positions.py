"""Position embeddings: their grid, their size, and their rows for the tokens before the patches.

Each edit has two halves. One gives the model as it will be, or refuses. The other is the stage
that makes the tensors so, from the model before and after.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import isqrt, prod

from streamvit.errors import Error, UsageError
from streamvit.models.model import Model, square_or_pair
from streamvit.tensor import Tensor, in_memory, resampling
from streamvit.tensor.arrays import Array, Joined, wide_enough
from streamvit.tensor.dtypes import CASTABLE, DType

Pair = tuple[int, int]

ASK_FOR_GRID = "Give its height and width in patches with --grid, such as --grid 16x12."

_PREFIX_TOKENS = ("class_token", "distillation_token", "registers")


@dataclass(frozen=True)
class Positions:
    """How a dialect treats position embeddings."""

    rows: Sequence[str] = ("all",)  # The prefix tokens that may have rows: all, class or none.
    resize: str = "bicubic"
    square: bool = False


def with_grid(model: Model, convention: Positions, given: Pair | None) -> Model:
    """Learn the grid and the number of prefix rows, unless the shapes leave them open."""
    if not _has_positions(model):
        if given:
            raise UsageError(f"This {model.family} has no grid of patches. Leave --grid out.")
        return model
    tower = model.family.tower
    tokens = model.facts[f"{tower}tokens"]
    counts = _row_counts(model, convention)
    squares = [(isqrt(tokens - rows),) * 2 for rows in counts if rows < tokens]
    for grids in [[given]] if given else [_configured_grids(model), squares]:
        fitting = {grid for grid in grids if tokens - prod(grid) in counts}
        if len(fitting) == 1:
            [(height, width)] = fitting
            return _on_grid(model, (height, width), tokens - height * width)
    if given:
        raise UsageError(
            f"{model.headers[f'{tower}positions'].origin!r} has {tokens} rows, and not a grid "
            f"of {_show(given)} and {' or '.join(map(str, counts))} more. Check --grid."
        )
    return model.knowing({f"{tower}prefix_rows": counts[0]} if len(counts) == 1 else {})


def at_image_size(model: Model, image: Pair) -> Model:
    """Give the model the grid for pictures of this size, or refuse the size."""
    if not _has_positions(model):
        raise UsageError(f"This {model.family} has no position embeddings. Leave --image-size out.")
    old = model.of_tower("grid")
    if old is None:
        raise _open_grid_error(model)
    patch = _patch(model)
    new = image[0] // patch[0], image[1] // patch[1]
    if image[0] % patch[0] or image[1] % patch[1]:
        raise UsageError(
            f"An image of {_show(image)} is no whole number of {_show(patch)} patches. Choose "
            f"another --image-size, such as {_show(_pixels(model, (new[0] or 1, new[1] or 1)))}."
        )
    # A projector may merge a square of patches, or average them down to a square of tokens.
    step = max(model.count("merged_side"), isqrt(max(model.count("pooled_tokens"), 1)))
    if new[0] % step or new[1] % step:
        nearest = _pixels(model, (max(new[0] // step, 1) * step, max(new[1] // step, 1) * step))
        raise UsageError(
            f"This {model.family} needs a multiple of {step} patches a side, and {_show(image)} "
            f"has {_show(new)}. Choose another --image-size, such as {_show(nearest)}."
        )
    if max(*old, *new) > resampling.LONGEST_AXIS:
        raise UsageError(
            f"From {_show(old)} patches to {_show(new)} is past the limit of "
            f"{resampling.LONGEST_AXIS} a side. Check --image-size and --grid."
        )
    for name in _embeddings(model):
        model = _with_more_rows(model, name, prod(new) - prod(old))
    return _on_grid(model, new, model.of_tower("prefix_rows"))


def resized_names(before: Model, after: Model) -> list[str]:
    return _embeddings(after) if before.of_tower("grid") != after.of_tower("grid") else []


def widen(
    tensors: Iterable[Tensor], before: Model, after: Model, dtype: DType | None
) -> Iterator[Tensor]:
    """Widen the tensors that `resize` and `move_prefix_rows` will do arithmetic on."""
    names = resized_names(before, after)
    if (after.of_tower("prefix_rows") or 0) < (before.of_tower("prefix_rows") or 0):
        names += [*_token_rows(after), f"{after.family.tower}positions"]
    for tensor in tensors:
        is_changing = tensor.name in names
        yield (replace(tensor, array=wide_enough(tensor.array, dtype)) if is_changing else tensor)


def resize(tensors: Iterable[Tensor], before: Model, after: Model, method: str) -> Iterator[Tensor]:
    names, old, new = resized_names(before, after), before.of_tower("grid"), after.of_tower("grid")
    for tensor in tensors:
        yield _resized(tensor, old, new, method) if tensor.name in names else tensor


def conformed(model: Model, source: Positions, target: Positions, dialect: str) -> Model:
    """Give the model the prefix rows that the target expects. Its function stays the same."""
    if not _has_positions(model):
        return model
    grid = model.of_tower("grid")
    if target.square and (grid[0] != grid[1] if grid else not source.square):
        raise Error(
            f"{dialect} takes only a square grid of patches for this model, and this one is "
            f"{_show(grid) if grid else 'not square'}. Choose a square --image-size."
        )
    allowed = _row_counts(model, target)
    rows = model.of_tower("prefix_rows")
    if rows is None and _row_counts(model, source)[0] not in allowed:
        raise _open_grid_error(model)
    if rows is None or rows in allowed:
        return model
    wanted = max((count for count in allowed if count < rows), default=min(allowed))
    return with_prefix_rows(model, wanted)


def with_prefix_rows(model: Model, wanted: int) -> Model:
    tower, added = model.family.tower, wanted - model.of_tower("prefix_rows")
    facts = {f"{tower}prefix_rows": wanted, f"{tower}tokens": model.of_tower("tokens") + added}
    return _with_more_rows(model, f"{tower}positions", added).knowing(facts)


def move_prefix_rows(tensors: Iterable[Tensor], before: Model, after: Model) -> Iterator[Tensor]:
    """Add zero rows to the positions, or move rows into their tokens, which wait for them."""
    rows, wanted = before.of_tower("prefix_rows"), after.of_tower("prefix_rows")
    if wanted in (None, rows):
        yield from tensors
        return
    taking = {name: own for name, own in _token_rows(after).items() if wanted <= own.start < rows}
    waiting: deque[Tensor] = deque()
    positions = None
    for tensor in tensors:
        if tensor.name == f"{after.family.tower}positions":
            positions, tensor = tensor, _with_rows(tensor, rows, wanted)
        waiting.append(tensor)
        while waiting and (positions or waiting[0].name not in taking):
            first = waiting.popleft()
            if positions and (own := taking.get(first.name)):
                total = resampling.added(_floats(first), _floats(positions[own.start : own.stop]))
                first = first.altered(total, "its position embedding is added to it")
            yield first


def _with_rows(positions: Tensor, rows: int, wanted: int) -> Tensor:
    kept = [positions[: min(rows, wanted)].array, positions[rows:].array]
    reason = "its rows for the tokens before the patches are added to those tokens"
    if wanted > rows:
        kept.insert(1, in_memory.filled(0, positions.dtype, (wanted - rows, positions.shape[1])))
        reason = "given zero rows for the tokens before the patches"
    return positions.altered(Joined(tuple(each for each in kept if each.shape[0]), axis=0), reason)


def _resized(tensor: Tensor, old: Pair, new: Pair, method: str) -> Tensor:
    rows, width = tensor.shape[0] - prod(old), tensor.shape[1]
    if rows < 0:
        raise UsageError(f"{tensor.origin!r} is too short for {_show(old)} patches. Check --grid.")
    taps = map(resampling.METHODS[method], old, new)
    grid = resampling.resampled(_floats(tensor[rows:]).reshape((*old, width)), *taps)
    array = grid.reshape((prod(new), width))
    if rows:
        array = Joined((tensor[:rows].array, array), axis=0)
    return tensor.altered(array, f"resized from {_show(old)} patches to {_show(new)}, by {method}")


def _floats(tensor: Tensor) -> Array:
    if tensor.dtype not in CASTABLE:
        raise Error(f"{tensor.origin!r} is {tensor.dtype}, and must change. Make it a float first.")
    return tensor.array


def _has_positions(model: Model) -> bool:
    tower = model.family.tower
    return f"{tower}positions" in model.headers and f"{tower}patch.weight" in model.headers


def _embeddings(model: Model) -> list[str]:
    names = (f"{model.family.tower}{name}" for name in ("positions", "decoder.positions"))
    return [name for name in names if name in model.headers]


def _with_more_rows(model: Model, name: str, added: int) -> Model:
    rows, width = model.headers[name].shape
    return model.holding({name: replace(model.headers[name], shape=(rows + added, width))})


def _token_rows(model: Model) -> dict[str, range]:
    """Find the tokens before the patches, each with the rows that it has where all have some."""
    found, start = {}, 0
    for name in (f"{model.family.tower}{each}" for each in _PREFIX_TOKENS):
        if name in model.headers:
            found[name] = range(start, start := start + prod(model.headers[name].shape[:-1]))
    return found


def _row_counts(model: Model, convention: Positions) -> list[int]:
    counts = {
        "all": sum(map(len, _token_rows(model).values())),
        "class": int(f"{model.family.tower}class_token" in model.headers),
        "none": 0,
    }
    return list(dict.fromkeys(counts[form] for form in convention.rows))


def _configured_grids(model: Model) -> list[Pair]:
    size = model.of_tower("image_size")
    patch = _patch(model)
    match size if isinstance(size, list) else [size, size]:
        case [int(height), int(width)] if height >= patch[0] and width >= patch[1]:
            return [(height // patch[0], width // patch[1])]
    return []


def _on_grid(model: Model, grid: Pair, rows: int) -> Model:
    facts = {
        "grid": grid,
        "prefix_rows": rows,
        "tokens": rows + prod(grid),
        "sequence": _row_counts(model, Positions())[0] + prod(grid),
    }
    if grid not in _configured_grids(model):
        facts["image_size"] = square_or_pair(*_pixels(model, grid))
    return model.knowing({f"{model.family.tower}{fact}": value for fact, value in facts.items()})


def _patch(model: Model) -> Pair:
    *_, height, width = model.headers[f"{model.family.tower}patch.weight"].shape
    return height, width


def _pixels(model: Model, grid: Pair) -> Pair:
    height, width = _patch(model)
    return grid[0] * height, grid[1] * width


def _show(pair: Pair) -> str:
    return f"{pair[0]}x{pair[1]}"


def _open_grid_error(model: Model) -> Error:
    positions = model.headers[f"{model.family.tower}positions"]
    return UsageError(
        f"The {positions.shape[0]} rows of {positions.origin!r} do not tell the source's grid. "
        + ASK_FOR_GRID
    )
