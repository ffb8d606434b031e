"""Real mlx-lm, on a CPU."""

from pathlib import Path

import numpy as np
import torch


def loaded(folder):
    import mlx.core as mx
    import mlx_lm.utils

    mx.disable_compile()  # On a CPU, that runs a C++ compiler.
    return mlx_lm.utils.load_model(Path(folder))[0]


def logits(folder, ids):
    import mlx.core as mx

    return torch.from_numpy(np.array(loaded(folder)(mx.array(ids.numpy())).astype(mx.float32)))
