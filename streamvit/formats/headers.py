"""The limits and checks that every reader applies to what a header claims."""

import json
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

from streamvit.dtypes import DType
from streamvit.errors import Error
from streamvit.lazy.arrays import Strided
from streamvit.lazy.storage import File, FileBytes
from streamvit.sizes import MIB
from streamvit.tensor import Tensor

MOST_HEADER_BYTES = 32 * MIB
MOST_ENTRIES = 500_000
MOST_NAME_BYTES = 1024
MOST_AXES = 32


def check_limit(file: File, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise Error(
            f"{file} is past a limit: it has {count:,} {what}, and streamvit reads {limit:,} at "
            "most. If the file is not damaged, save it again within that limit."
        )


def parse_json(file: File, raw: bytes) -> dict[str, Any]:
    """A JSON object, in any encoding that an editor may have saved it in."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        parsed = dict(pairs)
        if len(parsed) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise file.damaged(f"its JSON has the key {key!r} twice")
        return parsed

    try:
        parsed = json.loads(raw, object_pairs_hook=without_repeats)
    except RecursionError:
        raise file.damaged("its JSON is nested too deeply") from None
    except ValueError as error:
        raise file.damaged(f"its JSON is not valid ({error})") from None
    if not isinstance(parsed, dict):
        raise file.damaged("its JSON is not an object")
    return parsed


def stored_tensor(
    name: str, dtype: DType, shape: Sequence[int], data: FileBytes, *, fortran_order: bool = False
) -> Tensor:
    """A dense tensor, once its name, its shape and the size of its data are known to be sound."""
    file = data.file
    try:
        check_limit(file, "bytes in a name", len(name.encode()), MOST_NAME_BYTES)
    except UnicodeEncodeError:
        raise file.damaged(f"the name {name!r} is not valid Unicode") from None
    check_limit(file, f"axes in {name!r}", len(shape), MOST_AXES)
    # An empty tensor's other sizes are bounded by nothing else.
    if not all(map(is_count, shape)) or prod(filter(None, shape)) * dtype.size >= 1 << 63:
        raise file.damaged(f"{name!r} has the impossible shape {list(shape)}")
    if (needed := prod(shape) * dtype.size) != data.extents.size:
        raise file.damaged(
            f"{name!r} is {dtype} {list(shape)}, which takes {needed:,} bytes, "
            f"but it has {data.extents.size:,}"
        )
    if not fortran_order:
        return Tensor(name, Strided.in_c_order(data, dtype, tuple(shape)), (name,))
    backwards = Strided.in_c_order(data, dtype, tuple(reversed(shape)))
    return Tensor(name, backwards.permute(tuple(reversed(range(len(shape))))), (name,))


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def unknown_dtype(file: File, name: str, dtype: object) -> Error:
    return Error(
        f"{name!r} in {file} has the dtype {dtype!r}, which streamvit does not read. "
        "Save it again in an ordinary float or integer type."
    )
