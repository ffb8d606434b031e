"""What a language model's keys need beyond a table, each in both directions."""

from streamvit.dialects.configs import Config, as_positive, get, positive, section
from streamvit.dialects.configs.gguf import Algorithm, Entry, Keys, Subject, refuse, rope
from streamvit.dialects.configs.transformers import CARRIED
from streamvit.io import limits

_PERIOD, _SCALAR = "attention.sliding_window_pattern", "query_pre_attn_scalar"
_MOST_BLOCKS = 4096


def _read_heads(entry: Entry, keys: Keys, config: Config) -> Config:
    """Give the heads the sizes that llama.cpp takes where no key states them."""
    width, heads = (positive(config, each, int) for each in ("hidden_size", "num_attention_heads"))
    return {
        "head_dim": positive(config, "head_dim", int, width // heads),
        "num_key_value_heads": config.get("num_key_value_heads", heads),
    }


def _layer_types(period: int, depth: int) -> list[str]:
    return [f"{'sliding' if (block + 1) % period else 'full'}_attention" for block in range(depth)]


def _write_period(entry: Entry, subject: Subject) -> Keys:
    """State the window, and after how many blocks one sees the whole text."""
    fields, depth = subject.fields, subject.facts["depth"]
    period = positive(fields, "sliding_window_pattern", int, entry.get("default"))
    kinds = (get(fields, "layer_types", list) or _layer_types(period, depth))[:depth]
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else 0
    if period < (2 if entry.get("always") else 1) or kinds != _layer_types(period, depth):
        refuse("layer_types", kinds)
    if period == 1:
        return {}
    return {"attention.sliding_window": positive(fields, "sliding_window", int), _PERIOD: period}


def _read_period(entry: Entry, keys: Keys, config: Config) -> Config:
    depth = positive(config, "num_hidden_layers", int)
    limits.check_limit("The GGUF", "blocks", depth, _MOST_BLOCKS)
    period = positive(keys, _PERIOD, int, entry.get("default"))
    has_window = "sliding_window" in config or entry.get("always")
    return {"layer_types": _layer_types(period if has_window else 1, depth)}


def _write_scalar(entry: Entry, subject: Subject) -> Keys:
    """Refuse another scale of the queries than the one that llama.cpp works out. It has no key."""
    sizes = (subject.facts[each] for each in ("depth", "width", "heads", "head_width"))
    if (scalar := subject.fields.get(_SCALAR, entry.get("default"))) != _scalar(entry, *sizes):
        refuse(_SCALAR, scalar)
    return {}


def _read_scalar(entry: Entry, keys: Keys, config: Config) -> Config:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim")
    return {_SCALAR: _scalar(entry, *(positive(config, name, int) for name in names))}


def _scalar(entry: Entry, depth: int, width: int, heads: int, head_width: int) -> int:
    """Work out the scale of the queries, as llama.cpp's src/models/gemma2.cpp does."""
    return width // heads if depth == entry.get("depth") else head_width


def _write_sections(entry: Entry, subject: Subject) -> Keys:
    """Share a head's frequencies among time, height and width, for a model with its tower."""
    if not subject.model.family.stack:  # Then it is from a GGUF, whose own key is carried.
        return {}
    scaling = section(section(subject.model.facts[CARRIED], "text_config"), "rope_scaling")
    sections = get(scaling, "mrope_section", list) or entry.get("default", [])
    counts = [as_positive("mrope_section", each, int) for each in sections]
    fills_head = len(counts) == 3 and 2 * sum(counts) == rope.width_of(subject)
    if not fills_head or scaling.get("mrope_interleaved"):
        refuse("mrope_section", sections)
    return {"rope.dimension_sections": [*counts, 0]}


ALGORITHMS = {
    "heads": Algorithm(read=_read_heads),
    "rope": rope.ALGORITHM,
    "rope-sections": Algorithm(_write_sections),
    "layer-period": Algorithm(_write_period, _read_period),
    "query-scalar": Algorithm(_write_scalar, _read_scalar),
}
