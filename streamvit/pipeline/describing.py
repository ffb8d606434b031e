"""What goes with the tensors: a config.json, and advice for their consumer."""

from collections.abc import Iterator
from dataclasses import dataclass

from streamvit.dialects import advice, configs
from streamvit.dialects.configs import Config
from streamvit.dialects.model import Model
from streamvit.errors import Error
from streamvit.options import TensorOptions
from streamvit.pipeline.building import Translation


@dataclass(frozen=True)
class Description:
    config: Config | None
    notes: list[str]


def describe(
    translation: Translation | None, source_config: Config | None, options: TensorOptions
) -> Description:
    """`source_config` is None where the output has no place for a config, and may be empty."""
    if translation is None or translation.keeps_names:
        config = _own_config(translation, source_config, options)
        return Description(config and configs.in_dtype(config, options.dtype), [])

    model, table, reading = translation.model, translation.table, translation.reading
    config, notes = None, []
    if source_config is not None and table.config:
        if model.kind is reading.model.kind and configs.is_for(source_config, model, table):
            config = configs.updated(source_config, model, table, reading.model)
        elif gap := next(configs.gaps(model, table), None):
            notes.append(_without_config(model, gap))
        else:
            config = configs.new_config(model, table)
            model = model.knowing({f"{scope}new_config": True for scope in model.kind.scopes})
    notes += [
        *advice.notes(model, table),
        *advice.differences(model, table, configured=config is not None),
        *_dtype_notes(options),
    ]
    return Description(config and configs.in_dtype(config, options.dtype), [*dict.fromkeys(notes)])


def _own_config(
    translation: Translation | None, config: Config | None, options: TensorOptions
) -> Config | None:
    """With the names unchanged, the source's config still holds."""
    if not config or options.only or options.drop or options.rename:
        return None
    if translation is None:
        return config
    return configs.updated(config, translation.model, translation.table, translation.reading.model)


def _without_config(model: Model, gap: str) -> str:
    # A language model's config has more that the weights do not show, so users bring their own.
    if "llama" in (model.kind.name, *model.kind.parts.values()):
        return f"No config.json was written, so add the model's own. A new one needs {gap}"
    raise Error(f"The folder's config.json needs {gap}")


def _dtype_notes(options: TensorOptions) -> Iterator[str]:
    target = options.target
    if target and target.dtype and target.dtype is not options.output_dtype:
        yield f"{target.name} expects {target.dtype}, and --dtype made it {options.output_dtype}."
