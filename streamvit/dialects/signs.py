"""What shows a dialect whose names are mostly another's, and so cannot be told by their count."""

from collections.abc import Callable, Mapping

from streamvit.tensor import Tensor

_KERNELS = ("embeddings.patch_embedding.weight", "vision_tower.patch_embed.proj.weight")


def _is_of_mlx(tensor: Tensor) -> bool:
    """Without stacked experts or a kernel, its tensors are those of transformers."""
    name, shape = tensor.name, tensor.shape
    has_channels_last = len(shape) > 3 and shape[-3] == shape[-2] != shape[-1]
    return ".switch_mlp." in name or (has_channels_last and name.endswith(_KERNELS))


SIGNS: Mapping[str, Callable[[Tensor], bool]] = {"mlx": _is_of_mlx}
