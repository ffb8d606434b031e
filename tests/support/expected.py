"""What each consumer wants, built on whole arrays and with none of streamvit's tables."""

from itertools import count, takewhile

import numpy as np


def _blocks(weights, prefix):
    def exists(index):
        return any(name.startswith(prefix.format(index)) for name in weights)

    return [(index, prefix.format(index)) for index in takewhile(exists, count())]


def mindformers_llama(weights, prefix=""):
    embedding = weights[f"{prefix}model.embed_tokens.weight"]
    wanted = {
        "model.tok_embeddings.embedding_weight": embedding,
        "model.norm_out.weight": weights[f"{prefix}model.norm.weight"],
        "lm_head.weight": weights.get(f"{prefix}lm_head.weight", embedding),
    }
    for index, block in _blocks(weights, prefix + "model.layers.{}."):
        for theirs, hf in [
            ("attention_norm", "input_layernorm"),
            ("attention.wq", "self_attn.q_proj"),
            ("attention.wk", "self_attn.k_proj"),
            ("attention.wv", "self_attn.v_proj"),
            ("attention.wo", "self_attn.o_proj"),
            ("ffn_norm", "post_attention_layernorm"),
            ("feed_forward.w1", "mlp.gate_proj"),
            ("feed_forward.w2", "mlp.down_proj"),
            ("feed_forward.w3", "mlp.up_proj"),
        ]:
            wanted[f"model.layers.{index}.{theirs}.weight"] = weights[f"{block}{hf}.weight"]
    return {prefix + name: value for name, value in wanted.items()}


def mindformers_llava(weights):
    """From layout A."""
    tower = "vision_tower.vision_model."
    vision = {
        "conv1.weight": weights[f"{tower}embeddings.patch_embedding.weight"],
        "class_embedding": weights[f"{tower}embeddings.class_embedding"],
        "positional_embedding": weights[f"{tower}embeddings.position_embedding.weight"],
    }
    wanted = mindformers_llama(weights, "language_model.")
    for kind, norm_kind in [("weight", "gamma"), ("bias", "beta")]:
        wanted[f"adapter.adapter.{kind}"] = weights[f"multi_modal_projector.linear_1.{kind}"]
        wanted[f"adapter.adapter_2.{kind}"] = weights[f"multi_modal_projector.linear_2.{kind}"]
        vision[f"ln_pre.{norm_kind}"] = weights[f"{tower}pre_layrnorm.{kind}"]
        vision[f"ln_post.{norm_kind}"] = weights[f"{tower}post_layernorm.{kind}"]
        for index, block in _blocks(weights, tower + "encoder.layers.{}."):
            qkv = [weights[f"{block}self_attn.{letter}_proj.{kind}"] for letter in "qkv"]
            for name, value in {
                f"ln_1.{norm_kind}": weights[f"{block}layer_norm1.{kind}"],
                f"attn.in_proj.{kind}": np.concatenate(qkv),
                f"attn.out_proj.{kind}": weights[f"{block}self_attn.out_proj.{kind}"],
                f"ln_2.{norm_kind}": weights[f"{block}layer_norm2.{kind}"],
                f"mlp.c_fc.{kind}": weights[f"{block}mlp.fc1.{kind}"],
                f"mlp.c_proj.{kind}": weights[f"{block}mlp.fc2.{kind}"],
            }.items():
                vision[f"transformer.resblocks.{index}.{name}"] = value
    return wanted | {f"vision_encoder.{name}": value for name, value in vision.items()}


def mmseg_vit(weights):
    """From vision_transformer's released numbering."""
    width = weights["cls"].shape[-1]
    wanted = {
        "cls_token": weights["cls"],
        "pos_embed": weights["Transformer/posembed_input/pos_embedding"],
        "patch_embed.projection.weight": np.einsum("hwio->oihw", weights["embedding/kernel"]),
        "patch_embed.projection.bias": weights["embedding/bias"],
        "ln1.weight": weights["Transformer/encoder_norm/scale"],
        "ln1.bias": weights["Transformer/encoder_norm/bias"],
    }
    for index, block in _blocks(weights, "Transformer/encoderblock_{}/"):
        attention = f"{block}MultiHeadDotProductAttention_1/"
        qkv = [attention + name for name in ("query", "key", "value")]
        for name, value in {
            "ln1.weight": weights[f"{block}LayerNorm_0/scale"],
            "ln1.bias": weights[f"{block}LayerNorm_0/bias"],
            "attn.attn.in_proj_weight": np.vstack(
                [weights[f"{each}/kernel"].reshape(width, width).T for each in qkv]
            ),
            "attn.attn.in_proj_bias": np.hstack([weights[f"{each}/bias"].ravel() for each in qkv]),
            "attn.attn.out_proj.weight": weights[f"{attention}out/kernel"].reshape(width, width).T,
            "attn.attn.out_proj.bias": weights[f"{attention}out/bias"],
            "ln2.weight": weights[f"{block}LayerNorm_2/scale"],
            "ln2.bias": weights[f"{block}LayerNorm_2/bias"],
            "ffn.layers.0.0.weight": weights[f"{block}MlpBlock_3/Dense_0/kernel"].T,
            "ffn.layers.0.0.bias": weights[f"{block}MlpBlock_3/Dense_0/bias"],
            "ffn.layers.1.weight": weights[f"{block}MlpBlock_3/Dense_1/kernel"].T,
            "ffn.layers.1.bias": weights[f"{block}MlpBlock_3/Dense_1/bias"],
        }.items():
            wanted[f"layers.{index}.{name}"] = value
    return wanted
