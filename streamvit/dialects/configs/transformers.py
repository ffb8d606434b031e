"""transformers' config.json, and that of any recipe with a template of its own."""

from collections.abc import Iterator
from itertools import chain
from math import inf, prod
from typing import Any

from streamvit.dialects.catalogue import built_in
from streamvit.dialects.configs import Config, Stated, get, known, model_types, section, without
from streamvit.dialects.configs.check import check_gaps
from streamvit.dialects.configs.model_types import LEGACY_EOS
from streamvit.dialects.configs.preprocessing import PREPROCESSOR, for_transformers, tiles_resized
from streamvit.dialects.configs.rope import in_both_spellings, interleaved_share, kind_of
from streamvit.dialects.configs.template import Field, blanks, facts_in, field_of, filled, overlaid
from streamvit.dialects.settings import OTHER_ARCHITECTURE, SHARED_ACTIVATIONS
from streamvit.dialects.table import Table
from streamvit.ledger import Ledger
from streamvit.models.family import Family
from streamvit.models.model import Facts, Model
from streamvit.models.rope import INTERLEAVED

CARRIED = "transformers_config"

_FLAT = "is_flat_config"
_MOST_BLOCKS = 4096
_USUAL = {"pooler_act": "tanh", "partial_rotary_factor": 1}  # In a config of any type.
_LABELS = ("id2label", "label2id")
_BACKBONE_STAGES = ("out_features", "out_indices", "stage_names")


def read(given: Config, table: Table) -> Stated | None:
    whole, family = in_both_spellings(model_types.resolved(given)), table.family
    nodes = model_types.nodes_for(family, whole)
    own = table if table.config else _own_table(nodes.get("", {}), family)
    if not (nodes and own):
        return None
    config, defaults = nodes[""], model_types.defaults_of(nodes[""])
    facts = facts_in(config, own)
    facts.pop("classes", None)  # A model that was tuned on other labels may borrow this config.
    if len(nodes) > 1 and model_types.is_flat(given):
        facts[_FLAT] = True
    unknown, others, presences = list[str](), dict[str, str](), dict[str, bool]()
    for scope, member in family.members.items():
        if not (part := model_types.config_for(member, config) if scope else config):
            continue
        definition, kind = model_types.definition_of(part), model_types.type_of(part)
        # It may be of another type by itself.
        if scope and member.kind == "language" and (alone := _own_table(part, member)):
            facts |= known(facts_in(part, alone), scope)
        # It rotates otherwise when it is alone, and each of the two configs that go along says how.
        if scope and kind != model_types.type_of(nodes.get(scope, part)):
            facts = without(facts, f"{scope}rope_scaling", f"{scope}rope_parameters")
        facts |= known({CARRIED: part, "architecture": kind} | _settings(part, member), scope)
        presences |= known(definition.get("tensors", {}) | _routers(part), scope)
        if kind not in table.types.get(scope, ()):
            unknown += [f"the model_type {kind!r}"] * model_types.is_foreign(part)
            if definition.get("family", member.name) != member.name:
                others[str(kind)] = member.name
        if _pools_at_eos(member) and (eos := _eos(part)) is not None and eos > _last_id(part):
            unknown.append(f"an eos_token_id of {eos}, outside its vocabulary")
    presences |= {
        name: bool(field_of(config, path))
        for path, name in blanks(own, presences=True).items()
        if None not in (field_of(config, path), field_of(defaults, path))
    }
    return Stated(facts, facts_in(defaults, own), presences, [*dict.fromkeys(unknown)], others)


def _routers(config: Config) -> dict[str, bool]:
    """Tell which blocks have experts, for a type that lets some do without."""
    defaults = model_types.definition_of(config).get("defaults", {})
    if "decoder_sparse_step" not in defaults:
        return {}
    step = get(config, "decoder_sparse_step", int) or 1
    plain = get(config, "mlp_only_layers", list) or []
    blocks = range(min(get(config, "num_hidden_layers", int) or 0, _MOST_BLOCKS))
    return {f"block.{n}.router": n not in plain and (n + 1) % step == 0 for n in blocks}


def _pools_at_eos(family: Family) -> bool:
    """Is it CLIP's text tower, whose config says where it pools?"""
    return family.kind == "text" and "projection_bias" not in family.slots


def _eos(config: Config) -> int | None:
    eos = config.get("eos_token_id", model_types.defaults_of(config).get("eos_token_id"))
    return eos if type(eos) is int else None


def _last_id(config: Config) -> float:
    usual: float = model_types.defaults_of(config).get("vocab_size", inf)
    return (get(config, "vocab_size", int, float) or usual) - 1


def _own_table(config: Config, family: Family) -> Table | None:
    """Find transformers' table, to read its config for tensors of another dialect."""
    tables = [table for table in built_in()["hf"].tables if table.family.name == family.name]
    kind = model_types.type_of(config)
    named = (t for t in tables if kind in (t.config[("model_type",)], *t.types.get("", ())))
    return next(chain(named, tables), None)


def _settings(config: Config, family: Family) -> dict[str, Any]:
    """Work out the facts that no single field states."""
    definition = model_types.definition_of(config)
    fields = {**definition.get("defaults", {}), **config}
    usual, options = _USUAL | definition.get("usual", {}), None
    if "differs" in definition and definition.get("family") != family.name:
        options = f"{OTHER_ARCHITECTURE}{config['model_type']} ({definition['differs']})"
    elif key := next((key for key in usual if fields.get(key) not in (None, usual[key])), None):
        options = f"{key}={fields[key]!r}"
    elif _spelled_only_here(activation := fields.get("hidden_act")):
        options = f"hidden_act={activation!r}"
    settings: dict[str, Any] = {"transformers_options": options}

    if family.kind == "language":
        # Whatever head the source's class had, these tensors make a causal model.
        classes = config.get("architectures")
        is_own = "ForCausalLM" in str(classes) or classes == definition.get("body", ())
        settings["model_classes"] = classes if is_own else [model_types.class_of(config)]
        settings["rope_type"] = kind_of(section(config, "rope_scaling"))
        settings["window"] = model_types.window_of(config)
        settings[INTERLEAVED] = interleaved_share(config)
    elif _pools_at_eos(family):
        # Where the last id ends each text, its first place is that of the largest id.
        is_argmax = (eos := _eos(config)) in (None, LEGACY_EOS) or (eos or 0) >= _last_id(config)
        settings["pooling"] = "argmax" if is_argmax else "eos"
    elif family.kind == "vision":
        settings["labels"] = _labels(section(config, "id2label"))
    return settings


def _spelled_only_here(activation: object) -> bool:
    meant = built_in()["hf"].tables[0].meant("activation", activation)
    return activation is not None and meant not in SHARED_ACTIVATIONS


def _labels(by_number: Config) -> tuple[str, ...] | None:
    labels = tuple(str(by_number.get(str(n), f"LABEL_{n}")) for n in range(len(by_number)))
    return labels if any(label != f"LABEL_{n}" for n, label in enumerate(labels)) else None


def write(model: Model, table: Table, before: Facts, ledger: Ledger) -> dict[str, Config]:
    """Write the source's config with only the changes that it needs, or else a new one."""
    carried: Config = model.facts.get(CARRIED, {})
    fields = filled(model, table)
    changes = dict(_changes(carried, fields, table, before))
    fact_fields = blanks(table)
    check_gaps(model, [*fact_fields.values()])

    config = overlaid(carried, changes)
    for path in (path for path, fact in fact_fields.items() if path in changes):
        config = _following(config, path, changes[path])
    if "classes" not in fact_fields.values() and _was_a_classifier(carried):
        config = without(config, *_LABELS, "num_labels")
    elif "id2label" not in config and (labels := model.labels):
        numbers = {label: number for number, label in enumerate(labels)}
        config |= {"id2label": dict(enumerate(labels)), "label2id": numbers}
    if "feature_tokens" in fact_fields.values():
        config |= _image_tokens(config, model, before)

    whole = model_types.flattened(config) if _FLAT in model.facts else config
    files: dict[str, Config] = {"config.json": in_both_spellings(whole)}
    if processor := for_transformers(model, ledger):
        files[PREPROCESSOR] = processor
    return files


def _changes(
    carried: Config, fields: dict[Field, Any], table: Table, before: Facts
) -> Iterator[tuple[Field, Any]]:
    """Yield the fields that must change. One that is absent and right by default stays so."""
    defaults, fact_fields = model_types.defaults_of(carried), blanks(table)
    for path, value in fields.items():
        node, fact = field_of(carried, path[:-1]) or {}, fact_fields.get(path)
        is_foreign, kind = model_types.is_foreign(node), node.get("model_type")
        wanted = fields.get((*path[:-1], "model_type"), kind)
        is_new = not kind or not (is_foreign or kind == wanted)
        stated, default = field_of(carried, path), field_of(defaults, path)
        said = default if stated is None else stated
        if is_new or path == ("architectures",):
            is_changed = bool(fact) or not is_foreign
        elif fact and said is None:
            is_changed = before.get(fact) not in (None, table.meant(fact, value))
        elif fact:
            is_changed = table.meant(fact, said) not in (table.meant(fact, value), [value, value])
        else:
            is_presence = path in blanks(table, presences=True) and default is not None
            is_changed = is_presence and bool(said) != value
        if is_changed:
            yield path, value


def _was_a_classifier(config: Config) -> bool:
    names = str(config.get("architectures"))
    return "ForImageClassification" in names and not model_types.is_foreign(config)


def _following(config: Config, path: Field, value: Any) -> dict[str, Any]:
    """Update the fields that depend on one that has changed."""
    node = field_of(config, path[:-1])
    if path[-1] == "num_hidden_layers":
        node = without(node, *_BACKBONE_STAGES)
        if kinds := get(node, "layer_types", list):
            node["layer_types"] = kinds[:value]
    elif path[-1] == "num_labels" and len(section(node, "id2label")) != value:
        node = without(node, *_LABELS)
    return overlaid(config, {path[:-1]: node}) if path[:-1] else dict(node)


def _image_tokens(config: Config, model: Model, before: Facts) -> dict[str, Any]:
    grid = model.of_tower("grid")
    if grid is None or (grid == before.get("vision.grid") and "image_seq_length" in config):
        return {}
    is_full = config.get("vision_feature_select_strategy") == "full"
    count = prod(grid) + (model.of_tower("prefix_rows") or 0) - (not is_full)
    fields: dict[str, Any] = {"image_seq_length": count}
    return fields | tiles_resized(config, before.get("vision.grid", grid), grid)
