"""A tied language model that needs no framework to make."""

from tests.support.checkpoints import filled, save_shards


def small_llama(folder="in", experts=0, **settings):
    """A folder of one block, wide enough to quantize. With `experts` it is a Mixtral."""
    block = {f"self_attn.{each}_proj": (64, 64) for each in "qkvo"}
    block |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "vocab_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    if experts:
        mlp = (f"block_sparse_moe.experts.{e}.w{n}" for e in range(experts) for n in (1, 2, 3))
        block |= {"block_sparse_moe.gate": (experts, 64)}
        config |= {"model_type": "mixtral", "num_local_experts": experts}
    else:
        mlp = (f"mlp.{each}_proj" for each in ("gate", "up", "down"))
    shapes = {f"layers.0.{name}": s for name, s in (block | dict.fromkeys(mlp, (64, 64))).items()}
    shapes |= {"embed_tokens": (8, 64), "norm": (64,)}
    weights = filled({f"model.{name}.weight": shape for name, shape in shapes.items()})
    return save_shards(weights, folder, config | {"tie_word_embeddings": True} | settings)
