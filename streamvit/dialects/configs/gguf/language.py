"""A language model's keys: from its facts and its config, and back to a config of transformers."""

from streamvit.dialects.configs import Config, Translation, gguf, known, model_types
from streamvit.dialects.configs.gguf import ARCHITECTURE, Keys, Subject, rope
from streamvit.dialects.configs.gguf.algorithms import ALGORITHMS
from streamvit.dialects.configs.transformers import CARRIED
from streamvit.dialects.table import Table
from streamvit.errors import ConfigError, Error, listing
from streamvit.models.model import Model, within

_MOST = {"block_count": 512, "expert_count": 1024}  # From llama.cpp's src/llama-hparams.h.
_TOKENS = {"bos": "bos_token_id", "eos": "eos_token_id", "padding": "pad_token_id"}
_SECTIONS = "rope.dimension_sections"  # Text alone does not need it, and its config has no such.


def keys_of(model: Model, table: Table) -> Keys:
    """Make the keys of the model's language part, for the architecture that the table names."""
    scope = model.family.stack
    facts, name = within(scope, model.facts), table.facts.get(f"{scope}gguf_architecture")
    if "model_type" not in (architecture := gguf.architecture_named(name)):
        raise Error(f"The {table} needs a gguf_architecture that is known, and has {name!r:.60}.")
    if CARRIED not in facts:
        raise gguf.unstated_error("heads, epsilon and other settings")
    fields = model_types.defaults_of(facts[CARRIED]) | facts[CARRIED]
    keys = gguf.write_keys(architecture, Subject(model, facts, fields), ALGORITHMS)
    for key, most in _MOST.items():
        if keys.get(key, 0) > most:
            gguf.refuse("number of blocks or experts", keys[key])
    if (chosen := keys.get("expert_used_count", 0)) > (experts := keys.get("expert_count", 0)):
        raise ConfigError(f"The config chooses {chosen} of {experts} experts. Correct it.")
    named = {key if key in rope.TENSORS else f"{name}.{key}": keys[key] for key in keys}
    return {ARCHITECTURE: name} | named


def keys_of_a_config(name: object) -> set[str]:
    """List those of an architecture's keys that say what a config says, without its name."""
    entries = gguf.architecture_named(name).get("keys", {})
    read = (ALGORITHMS.get(entry.get("by"), gguf.Algorithm()).keys for entry in entries.values())
    return set(entries).union(*read) - {_SECTIONS}


def _recognise(config: Config) -> bool:
    return "model_type" not in config and isinstance(config.get(ARCHITECTURE), str)


def _translated(metadata: Config) -> Config:
    """Make a config from the keys, and from what `checkpoint/gguf.py` has seen in the tensors."""
    name = metadata[ARCHITECTURE]
    architecture, keys = gguf.architecture_named(name), within(f"{name}.", metadata)
    if "model_type" not in architecture or "block_count" not in keys:
        return {"model_type": f"{name} of GGUF"}
    keys |= {key: metadata[key] for key in (*rope.TENSORS, "only_qkv_biases") if key in metadata}
    others = (kind for key, kind in architecture.get("other_types", {}).items() if keys.get(key))
    config = {"model_type": next(others, architecture["model_type"])}
    ids = within("tokenizer.ggml.", metadata)
    config |= known({field: ids.get(f"{role}_token_id") for role, field in _TOKENS.items()})
    config |= {
        "architectures": [model_types.class_of(config)],
        "tie_word_embeddings": metadata["tied"],
        "dtype": metadata["matrix_dtype"],
    }
    return gguf.read_keys(architecture, keys, config, ALGORITHMS)


def _losses(metadata: Config) -> list[str]:
    keys = within(f"{metadata[ARCHITECTURE]}.", metadata)
    lost = keys.keys() - keys_of_a_config(metadata[ARCHITECTURE]) - {_SECTIONS}
    if rope.LONG in metadata or keys.get(rope.STRENGTH) == 1:
        lost -= {rope.STRENGTH}  # transformers has it only beside long factors.
    if keys.get("pooling_type") in range(4):
        lost -= {"pooling_type"}  # A folder has these kinds in its modules.json.
    names = listing(sorted(lost))
    return [f"streamvit does not know the GGUF's {names}, and leaves that out."] if names else []


TRANSLATION = Translation(_recognise, _translated, _losses)
