"""Rebuild a tree from names, for the formats whose nesting is written as "/"."""

from collections.abc import Sequence

from streamvit.errors import Error
from streamvit.formats import headers
from streamvit.tensor import Tensor

Tree = dict[str, "Tree | Tensor"]


def build_tree(tensors: Sequence[Tensor]) -> Tree:
    root: Tree = {}
    for tensor in tensors:
        *parents, last = tensor.name.split("/")
        node: Tree | Tensor = root
        for key in parents:
            node = node.setdefault(key, {}) if isinstance(node, dict) else node
        if isinstance(node, Tensor) or last in node or len(parents) >= headers.MOST_DEPTH:
            raise Error(
                f"{tensor.name!r} does not fit in a tree: it nests too deeply, or one tensor's "
                "name would be both a leaf and a branch. Choose a flat format, such as npz."
            )
        node[last] = tensor
    return root
