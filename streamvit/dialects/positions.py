"""Position embeddings: their grid, their size, and their rows for the tokens before the patches."""

from math import isqrt, prod

from streamvit.dialects.geometry import square_or_pair
from streamvit.dialects.model import Model
from streamvit.dialects.rules import Positions, Table
from streamvit.dtypes import CASTABLE
from streamvit.errors import Error
from streamvit.lazy import computed, interpolation
from streamvit.lazy.arrays import Array, Joined
from streamvit.tensor import Tensor

Pair = tuple[int, int]

ASK_FOR_GRID = "Give its height and width in patches with --grid, such as --grid 16x12."


def survey(model: Model, convention: Positions, given: Pair | None) -> Model:
    """Learn the grid and the number of prefix rows, unless the shapes leave them open."""
    if not _has_positions(model):
        if given:
            raise Error(f"This {model.kind} has no grid of patches. Leave --grid out.")
        return model
    tower = model.kind.tower
    tokens = model.facts[f"{tower}tokens"]
    counts = _row_counts(model, convention)
    squares = [(isqrt(tokens - rows),) * 2 for rows in counts if rows < tokens]
    for grids in [[given]] if given else [_configured_grids(model), squares]:
        fitting = {grid for grid in grids if tokens - prod(grid) in counts}
        if len(fitting) == 1:
            [(height, width)] = fitting
            return _on_grid(model, (height, width), tokens - height * width)
    if given:
        raise Error(
            f"{model.tensors[f'{tower}positions'].origin!r} has {tokens} rows, and not a grid "
            f"of {_show(given)} and {' or '.join(map(str, counts))} more. Check --grid."
        )
    return model.knowing({f"{tower}prefix_rows": counts[0]} if len(counts) == 1 else {})


def resize(model: Model, image: Pair, method: str) -> Model:
    if not _has_positions(model):
        raise Error(f"This {model.kind} has no position embeddings. Leave --image-size out.")
    tower = model.kind.tower
    old = model.facts.get(f"{tower}grid")
    if old is None:
        raise _open_grid_error(model)
    patch = _patch(model)
    new = image[0] // patch[0], image[1] // patch[1]
    if image[0] % patch[0] or image[1] % patch[1]:
        raise Error(
            f"An image of {_show(image)} is no whole number of {_show(patch)} patches. Choose "
            f"another --image-size, such as {_show(_pixels(model, (new[0] or 1, new[1] or 1)))}."
        )
    if max(*old, *new) > interpolation.LONGEST_AXIS:
        raise Error(
            f"From {_show(old)} patches to {_show(new)} is past the limit of "
            f"{interpolation.LONGEST_AXIS} a side. Check --image-size and --grid."
        )
    for name in (f"{tower}positions", f"{tower}decoder.positions"):
        if name in model.tensors and new != old:
            model = model.holding(_resized(model.tensors[name], old, new, method))
    return _on_grid(model, new, model.facts[f"{tower}prefix_rows"])


def conform(model: Model, source: Positions, table: Table) -> Model:
    """Give the prefix tokens the rows that the target expects. The function stays the same."""
    if not _has_positions(model):
        return model
    tower = model.kind.tower
    grid = model.facts.get(f"{tower}grid")
    if table.positions.square and (grid[0] != grid[1] if grid else not source.square):
        raise Error(
            f"{table.dialect} takes only a square grid of patches for this model, and this one is "
            f"{_show(grid) if grid else 'not square'}. Choose a square --image-size."
        )
    allowed = _row_counts(model, table.positions)
    rows = model.facts.get(f"{tower}prefix_rows")
    if rows is None and _row_counts(model, source)[0] not in allowed:
        raise _open_grid_error(model)
    if rows is None or rows in allowed:
        return model
    wanted = max((count for count in allowed if count < rows), default=min(allowed))
    return with_prefix_rows(model, wanted)


def with_prefix_rows(model: Model, wanted: int) -> Model:
    tower = model.kind.tower
    rows = model.facts[f"{tower}prefix_rows"]
    positions = model.tensors[f"{tower}positions"]
    kept = [positions[: min(rows, wanted)].array, positions[rows:].array]
    if wanted > rows:
        kept.insert(1, computed.filled(0, positions.dtype, (wanted - rows, positions.shape[1])))
        reason = "given zero rows for the tokens before the patches"
    else:
        model = _adding_rows_to_tokens(model, positions, range(wanted, rows))
        reason = "its rows for the tokens before the patches are added to those tokens"
    array = Joined(tuple(part for part in kept if part.shape[0]), axis=0)
    facts = {f"{tower}prefix_rows": wanted, f"{tower}tokens": array.shape[0]}
    return model.holding(positions.altered(array, reason)).knowing(facts)


def _adding_rows_to_tokens(model: Model, positions: Tensor, rows: range) -> Model:
    first = 0
    for token in _prefix_tokens(model):
        count, width = prod(token.shape[:-1]), token.shape[-1]
        if first in rows:
            added = computed.as_type(_floats(positions[first : first + count]), token.dtype)
            pair = Joined(
                tuple(each.reshape((1, 1, count * width)) for each in (_floats(token), added)), 0
            )
            total = computed.mixed(pair, interpolation.total(2), interpolation.unchanged(1))
            reason = "its position embedding is added to it"
            model = model.holding(token.altered(total.reshape(token.shape), reason))
        first += count
    return model


def _resized(tensor: Tensor, old: Pair, new: Pair, method: str) -> Tensor:
    rows, width = tensor.shape[0] - prod(old), tensor.shape[1]
    if rows < 0:
        raise Error(f"{tensor.origin!r} is too short for {_show(old)} patches. Check --grid.")
    taps = map(interpolation.METHODS[method], old, new)
    grid = computed.mixed(_floats(tensor[rows:]).reshape((*old, width)), *taps)
    array = grid.reshape((prod(new), width))
    if rows:
        array = Joined((tensor[:rows].array, array), axis=0)
    return tensor.altered(array, f"resized from {_show(old)} patches to {_show(new)}, by {method}")


def _floats(tensor: Tensor) -> Array:
    if tensor.dtype not in CASTABLE:
        raise Error(f"{tensor.origin!r} is {tensor.dtype}, and must change. Make it a float first.")
    return tensor.array


def _has_positions(model: Model) -> bool:
    return all(
        f"{model.kind.tower}{name}" in model.tensors for name in ("positions", "patch.weight")
    )


def _prefix_tokens(model: Model) -> list[Tensor]:
    names = (f"{model.kind.tower}{name}" for name in ("class_token", "registers"))
    return [model.tensors[name] for name in names if name in model.tensors]


def _row_counts(model: Model, convention: Positions) -> list[int]:
    counts = {
        "all": sum(prod(token.shape[:-1]) for token in _prefix_tokens(model)),
        "class": int(f"{model.kind.tower}class_token" in model.tensors),
        "none": 0,
    }
    return list(dict.fromkeys(counts[form] for form in convention.rows))


def _configured_grids(model: Model) -> list[Pair]:
    size = model.facts.get(f"{model.kind.tower}image_size")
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
    return model.knowing({f"{model.kind.tower}{fact}": value for fact, value in facts.items()})


def _patch(model: Model) -> Pair:
    *_, height, width = model.tensors[f"{model.kind.tower}patch.weight"].shape
    return height, width


def _pixels(model: Model, grid: Pair) -> Pair:
    height, width = _patch(model)
    return grid[0] * height, grid[1] * width


def _show(pair: Pair) -> str:
    return f"{pair[0]}x{pair[1]}"


def _open_grid_error(model: Model) -> Error:
    positions = model.tensors[f"{model.kind.tower}positions"]
    return Error(
        f"The {positions.shape[0]} rows of {positions.origin!r} do not tell the source's grid. "
        + ASK_FOR_GRID
    )
