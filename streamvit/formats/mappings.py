"""A mapping of NumPy arrays or torch tensors, as a checkpoint."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from streamvit.formats import headers
from streamvit.formats.base import Entry, Keys
from streamvit.lazy import live

SOURCE_NAME = "The mapping"


def mapping_entries(node: Any, keys: Keys = ()) -> Iterator[Entry]:
    headers.check_depth(SOURCE_NAME, len(keys))
    if live.is_array(node):
        yield Entry(keys, partial(live.wrap, ".".join(keys), node))
    elif isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from mapping_entries(child, (*keys, str(key)))
    else:
        yield Entry(keys, None)
