"""Divide a model among the stages of a pipeline."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from streamvit.errors import UsageError
from streamvit.models.model import Model
from streamvit.tensor import Tensor

# From a name of the output to the block that it goes with, if a rule knows it.
BlockOf = Callable[[str], int | None]
# The blocks of each stage, or the number of stages to balance.
Division = tuple[int, ...] | int

_NUMBERED = re.compile(r"(|.*?[./_])([0-9]{1,6})[./]")
# What usually comes before the blocks of a model that has no rules.
_EARLY = re.compile(
    r"(?i)embed|vis(ion|ual)|image|audio|patch|projector|connector|merger|stem|shared"
    r"|\b(wte|wpe|cls\w*token|encoder\.block)\b"
)


@dataclass(frozen=True)
class Partition:
    stages: Sequence[Sequence[Tensor]]
    blocks: Sequence[int]

    def device_map(self) -> dict[str, int]:
        """Map each largest module that lies on one stage to that stage, as accelerate takes it."""
        stage_of = {each.name: number for number, stage in enumerate(self.stages) for each in stage}
        spread = _spread(stage_of)
        return {
            next((module for module in _modules(name) if len(spread[module]) == 1), name): stage
            for name, stage in stage_of.items()
        }


def partition(
    tensors: Sequence[Tensor], find_block: BlockOf, depth: int, division: Division
) -> Partition:
    """Divide tensors among stages. Those outside the blocks go to the first or to the last."""
    found = {tensor.name: find_block(tensor.name) for tensor in tensors}
    block_of = {name: block for name, block in found.items() if block is not None}
    # A tensor without a rule stays with the nearest block that has one, or else its name decides.
    spread = _spread(block_of)
    for name in found.keys() - block_of.keys():
        nearest = next((each for each in reversed(list(_modules(name))) if each in spread), "")
        places = spread.get(nearest, ())
        by_name = 0 if _EARLY.search(name) else depth - 1
        block_of[name] = min(places) if len(places) == 1 else by_name

    sizes = [0] * depth
    for tensor in tensors:
        sizes[block_of[tensor.name]] += tensor.nbytes
    blocks = _blocks(division, sizes)
    ends = list(accumulate(blocks))
    stages: list[list[Tensor]] = [[] for _ in blocks]
    for tensor in tensors:
        stages[bisect_right(ends, block_of[tensor.name])].append(tensor)
    return Partition(stages, blocks)


def depth_of(model: Model) -> int:
    stack = model.family.stack
    if not any(name.startswith(f"{stack}block.") for name in model.headers):
        raise UsageError(
            f"This {model.family} has none of its {stack}blocks. Leave --pipeline out."
        )
    return model.depth(stack)


def numbered_blocks(tensors: Sequence[Tensor]) -> tuple[BlockOf, int]:
    """Take the main series of numbered modules for the blocks of a model that has no rules."""
    sizes, numbers = Counter[str](), defaultdict(set)
    for tensor in tensors:
        if found := _NUMBERED.match(tensor.name):
            sizes[found[1]] += tensor.nbytes
            numbers[found[1]].add(int(found[2]))
    if not sizes:
        raise UsageError("These names have no numbered blocks to divide. Leave --pipeline out.")
    ranks = {each: (len(numbers[each]) > 1, not _EARLY.search(each), sizes[each]) for each in sizes}
    stack = max(ranks, key=ranks.__getitem__)
    places = {number: place for place, number in enumerate(sorted(numbers[stack]))}

    def find_block(name: str) -> int | None:
        found = _NUMBERED.match(name)
        return places[int(found[2])] if found and found[1] == stack else None

    return find_block, len(places)


def _blocks(division: Division, sizes: Sequence[int]) -> list[int]:
    depth = len(sizes)
    if isinstance(division, tuple):
        if sum(division) != depth:
            raise UsageError(
                f"--pipeline adds up to {sum(division)} blocks, and the model has {depth}. "
                f"Correct it, or use --pipeline auto:{min(len(division), depth)}."
            )
        return list(division)
    if division > depth:
        raise UsageError(
            f"The model has {depth} blocks, too few for {division} stages. Ask for fewer."
        )
    return list(balance(sizes, division))


def balance(sizes: Sequence[int], count: int) -> Iterator[int]:
    """Yield the lengths of `count` runs, such that the largest sum is the least possible."""
    totals = list(accumulate(sizes, initial=0))

    def reach(start: int, capacity: int) -> int:
        return bisect_right(totals, totals[start] + capacity) - 1

    def least_capacity(start: int, runs: int) -> int:
        def suffices(capacity: int) -> bool:
            end = start
            for _ in range(runs):
                end = reach(end, capacity)
            return end == len(sizes)

        return bisect_left(range(totals[-1] + 1), True, key=suffices)

    start = 0
    for runs in range(count, 0, -1):
        # Each later run needs a block of its own.
        end = min(reach(start, least_capacity(start, runs)), len(sizes) - runs + 1)
        yield end - start
        start = end


def _modules(name: str) -> Iterator[str]:
    return (name[: separator.start()] for separator in re.finditer(r"[./]", name))


def _spread(places: Mapping[str, int]) -> Mapping[str, set[int]]:
    """Collect, for each module, the places that its tensors have."""
    spread = defaultdict(set)
    for name, place in places.items():
        for module in _modules(name):
            spread[module].add(place)
    return spread
