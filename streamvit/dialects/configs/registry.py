"""The forms of config. One is chosen by content to read, and by the target's dialect to write."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from streamvit.dialects.configs import (
    Config,
    Configs,
    Stated,
    Translation,
    llava_original,
    meta,
    open_clip,
    preprocessing,
    timm,
    transformers,
)
from streamvit.dialects.configs.gguf import language as gguf
from streamvit.dialects.table import Table
from streamvit.ledger import Ledger
from streamvit.models.model import Facts, Model


@dataclass(frozen=True)
class Form:
    read: Callable[[Config, Table], Stated | None]  # None if it is about another kind of model.
    # The files for a model, given the facts that the source had.
    write: Callable[[Model, Table, Facts, Ledger], Configs]
    weights_stem: str | None = None  # Of the one file that its loader takes. None if shards do.


TRANSFORMERS = Form(transformers.read, transformers.write)
TIMM = Form(timm.read, timm.write, "model")
OPEN_CLIP = Form(open_clip.read, open_clip.write, "open_clip_model")

_BY_DIALECT = {"timm": TIMM, "open-clip": OPEN_CLIP}
_TRANSLATIONS = (llava_original.TRANSLATION, meta.TRANSLATION, gguf.TRANSLATION)
_AS_IT_IS = Translation(lambda config: True, lambda config: config, lambda config: [])


def form_of(config: Config) -> Form | None:
    """Tell a config's form by its content. None for one that is only translated."""
    if timm.recognise(config):
        return TIMM
    if open_clip.recognise(config):
        return OPEN_CLIP
    return TRANSFORMERS if translation_of(config) is _AS_IT_IS else None


def form_for(table: Table) -> Form | None:
    return TRANSFORMERS if table.config else _BY_DIALECT.get(table.dialect)


def translation_of(config: Config) -> Translation:
    """Find how a config becomes one of transformers. Most stay as they are."""
    return next((each for each in _TRANSLATIONS if each.recognise(config)), _AS_IT_IS)


def in_transformers_form(config: Config) -> Config:
    return translation_of(config).translate(config)


def stated_by(config: Config, processors: Configs, table: Table) -> Stated | None:
    """Read what a config, once translated, and the processors say of the table's model."""
    stated = (form_of(config) or TRANSFORMERS).read(config, table) if config else Stated()
    processor = preprocessing.image_processor(processors)
    if stated is None or processor is None or table.family.tower is None:
        return stated
    pixels = {f"{table.family.tower}preprocessing": preprocessing.read(processor)}
    return replace(stated, facts=pixels | dict(stated.facts))
