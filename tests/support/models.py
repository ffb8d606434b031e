"""Live torch models as oracles."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download


def download(name):
    patterns = ["config.json", "preprocessor_config.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns))


def frozen(model):
    model.eval()  # mmseg's returns nothing.
    return model.requires_grad_(False)


def randomised(model, seed=0):
    """Fresh norms, biases and tokens are all alike, and would hide a swap."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        scale = parameter[0].numel() ** -0.5 if parameter.ndim in (2, 4) else 0.5
        parameter.data = torch.randn(parameter.shape, generator=generator) * scale
    return frozen(model)


def images(height, width=None):
    return torch.randn(2, 3, height, width or height, generator=torch.Generator().manual_seed(1))


def saved(model, path="in.pth"):
    torch.save(model.state_dict(), path)
    return path


def loaded(model, path):
    model.load_state_dict(torch.load(path, weights_only=True))
    return frozen(model)


def pretrained(model_class, folder, **options):
    model, problems = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(problems.values())
    return model.requires_grad_(False)


def assert_close(found, expected, tolerance=1e-5):
    assert expected.std() > 0.05
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
