"""The forms of config. One is chosen by content to read, and by the target's dialect to write."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from streamvit.dialects.configs import (
    Config,
    Configs,
    Documents,
    Stated,
    llava_original,
    meta,
    open_clip,
    preprocessing,
    timm,
    transformers,
)
from streamvit.dialects.configs.gguf import reading as gguf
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
_TRANSLATED = (llava_original, meta, gguf)


def form_of(config: Config) -> Form | None:
    """None for one that is only read, as a config of transformers."""
    if timm.recognise(config):
        return TIMM
    if open_clip.recognise(config):
        return OPEN_CLIP
    return None if any(each.recognise(config) for each in _TRANSLATED) else TRANSFORMERS


def form_for(table: Table) -> Form | None:
    return TRANSFORMERS if table.config else _BY_DIALECT.get(table.dialect)


def in_transformers_form(config: Config) -> tuple[Config, list[str]]:
    """With warnings of what that loses."""
    for form in _TRANSLATED:
        if form.recognise(config):
            return form.translated(config), form.warnings(config)
    return config, []


def stated_by(documents: Documents, table: Table) -> Stated | None:
    config, _ = in_transformers_form(documents.config)
    stated = (form_of(config) or TRANSFORMERS).read(config, table) if config else Stated()
    processor = preprocessing.image_processor(documents.processors)
    if stated is None or processor is None or table.family.tower is None:
        return stated
    pixels = {f"{table.family.tower}preprocessing": preprocessing.read(processor)}
    return replace(stated, facts=pixels | dict(stated.facts))
