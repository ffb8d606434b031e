"""Settle a model's chat templates and stop tokens where several files have a say in them."""

from streamvit.checkpoint.side_files import SideFiles
from streamvit.dialects.configs import Config, Configs, without
from streamvit.ledger import Ledger
from streamvit.tokenizer import Tokenizer, generation, stops, templates
from streamvit.tokenizer.added_tokens import CONFIG
from streamvit.tokenizer.tokens import unless_damaged


def over_supplied(side: SideFiles, ledger: Ledger) -> SideFiles:
    """Keep the source's own templates and stops, whichever files --config adds to it."""
    if side.supplied:
        own = SideFiles(side.folder, side.weights, None, side.metadata, side.embedded)
        with unless_damaged():
            side = _with_own_templates(side, own, ledger)
        with unless_damaged():
            side = _with_own_stops(side, own)
    return side


def _with_own_templates(side: SideFiles, own: SideFiles, ledger: Ledger) -> SideFiles:
    offered = Tokenizer(SideFiles(supplied=side.supplied)).chat_templates
    chat = Tokenizer(own).chat_templates
    if not offered or offered == chat:
        return side
    if not chat:
        is_taken = Tokenizer(side).chat_templates == offered
        return side if is_taken else templates.stating(offered, CONFIG, side)
    if side.metadata:  # All of a GGUF's tokenizer gives way to files.
        ledger.warn(
            f"Took the chat template of --config {side.supplied}, and not the GGUF's own, which "
            "differs. For that one, take the template out of that folder."
        )
        return side
    ledger.warn(
        f"Took the source's own chat template, and not the one of --config {side.supplied}, "
        "which differs. For that one, put it in the place of the source's."
    )
    for name in sorted(side.entries.keys() - own.entries.keys()):
        if name in (templates.LEGACY_FILE, templates.PROCESSOR, CONFIG):
            if templates.FIELD in side.document(name):
                side = templates.stating(chat, name, side)
        elif name in templates.FILES:
            side = side.without([name], "the source has a template of its own")
    return side


def _with_own_stops(side: SideFiles, own: SideFiles) -> SideFiles:
    if own.metadata:
        ids = Tokenizer(own).stop_ids
    else:  # A file that --config names takes the place of the config, and so of its stops.
        ids = frozenset(stops.in_generate(own) if side.config_path == own.config_path else ())
    if ids <= set(stops.in_generate(side)):
        return side
    return side.writing({stops.GENERATION: generation.stopping_at(side, ids)})


def without_processor(side: SideFiles, ledger: Ledger) -> SideFiles:
    """Give a model that takes only text its tokenizer's templates, or else its processor's."""
    with unless_damaged():
        own, whole = templates.of_tokenizer(side), templates.in_files(side)
        if whole and not own:
            return templates.stating(whole, CONFIG, side)
        if own != whole:
            reason = "it is the processor's, and the tokenizer has its own"
            for name in (each for each in whole if own.get(each) != whole[each]):
                ledger.omit("chat template", name, reason)
            places = {templates.LEGACY_FILE, templates.PROCESSOR} & {*side.entries, *side.written}
            return side.writing({at: without(side.document(at), templates.FIELD) for at in places})
    return side


def keeping_stops(side: SideFiles, config: Config) -> Configs:
    """Make a generation config, if the output's `config` would not stop as the source's does."""
    with unless_damaged():
        ids = set(stops.in_generate(side))
        stated = stops.ids_in(side.document(stops.GENERATION), stops.FIELD)
        if not ids <= set(stated or stops.ids_in(config, stops.FIELD)):
            return {stops.GENERATION: generation.stopping_at(side, ids)}
    return {}
