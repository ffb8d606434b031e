"""A change to a stack of experts, as one change for each of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from streamvit.checkpoint.adapters.changes import Adapter, Change, Role
from streamvit.errors import Error
from streamvit.tensor.boxes import Shape

_OF_ONE: dict[Role, Role] = {"stack A": "A", "stack B": "B"}


def is_stacked(change: Change) -> bool:
    return "stack A" in change.by_role


def sides_of(change: Change) -> Shape:
    """Give the rows and columns of the product of a change's factors, for one expert."""
    roles: Sequence[Role] = ("stack A", "stack B") if is_stacked(change) else ("A", "B")
    a, b = (change.by_role[role] for role in roles)
    return (*b.shape[-2:-1], *a.shape[-1:])


def are_transposed(stacks: Sequence[tuple[Change, Shape, bool]], adapter: Adapter) -> bool:
    """Do the products have to be transposed, to fit the experts?

    peft has made them either way, but all alike in one adapter. Each stack comes with an expert's
    shape, and with whether that is known to be [out, in].
    """
    for change, shape, _ in stacks:
        if len(set(shape[-2:])) > 1:
            return sides_of(change) == shape[:-3:-1]
    is_upright = adapter.training.keeps_experts_upright or all(is_known for *_, is_known in stacks)
    if stacks and not (is_upright and adapter.training.has_stacks_upright):
        raise Error(
            f"The experts of {stacks[0][0].name!r} are square, and {adapter} does not show which "
            "way round its factors go. Merge it with the version of peft that trained it."
        )
    return False


def transposed(change: Change) -> Change:
    """Make the same change with each expert's product transposed. Any other stays as it is."""
    if not is_stacked(change):
        return change
    a, b = change.by_role["stack A"], change.by_role["stack B"]
    a, b = (replace(each, array=each.array.permute((0, 2, 1))) for each in (b, a))
    return replace(change, by_role={**change.by_role, "stack A": a, "stack B": b})


def count_in(change: Change) -> int:
    """Count the experts of a change to a stack. It is 0 if its tensors do not agree."""
    counts = {each.shape[0] if len(each.shape) == 3 else 0 for each in change.by_role.values()}
    return counts.pop() if len(counts) == 1 else 0


def each_of(change: Change) -> Iterator[Change]:
    for number in range(count_in(change)):
        by_role = {
            _OF_ONE.get(role, role): member[number] for role, member in change.by_role.items()
        }
        yield Change(change.name, by_role, change.scale)
