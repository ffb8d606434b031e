"""What Meta's params.json leaves unsaid follows from the size of each release."""

import pytest

from streamvit.dialects.configs import meta

LLAMA_3 = {"vocab_size": 128256, "rope_theta": 5e5, "n_kv_heads": 8}
SCALED = LLAMA_3 | {"use_scaled_rope": True}


# The values are those of each release's config.json for transformers.
@pytest.mark.parametrize(
    ("dim", "depth", "params", "context", "factor"),
    [
        (4096, 32, {"norm_eps": 1e-6, "vocab_size": -1}, 2048, None),
        (8192, 80, {"norm_eps": 1e-5, "vocab_size": -1}, 2048, None),
        (4096, 32, {"norm_eps": 1e-5, "vocab_size": -1}, 4096, None),
        (8192, 80, {"norm_eps": 1e-5, "vocab_size": -1, "n_kv_heads": 8}, 4096, None),
        (4096, 32, {"rope_theta": 1e6}, 16384, None),
        (4096, 32, LLAMA_3, 8192, None),
        (4096, 32, SCALED, 131072, 8),
        (8192, 80, SCALED, 131072, 8),
        (16384, 126, SCALED, 131072, 8),
        (2048, 16, SCALED, 131072, 32),
        (3072, 28, SCALED, 131072, 32),
        (4096, 32, {"hidden_dim": 14336, "rope_theta": 1e6}, 32768, None),
        (2048, 16, SCALED | {"max_seq_len": 512, "rope_scale_factor": 4}, 512, 4),
    ],
)
def test_the_context_and_the_rotary_factor(dim, depth, params, context, factor):
    config = meta.translated({"dim": dim, "n_layers": depth, "n_heads": 32, **params})
    assert config["max_position_embeddings"] == context
    assert config.get("rope_scaling", {}).get("factor") == factor
