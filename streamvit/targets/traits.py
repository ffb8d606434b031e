"""What makes a model besides its tensors: its settings, stop tokens, chat templates and keys.

They are read from the source and from the output in one way, each as its own loader would. So
the ledger need not take a target's word for what it has written.
"""

import json
import re
from collections.abc import Iterator

from streamvit.checkpoint.side_files import CONFIGS, Config, SideFiles
from streamvit.dialects.configs import behaviour, model_types, without
from streamvit.dialects.configs.gguf import ARCHITECTURE
from streamvit.dialects.fit import Fit
from streamvit.errors import Error
from streamvit.formats import Files
from streamvit.ledger import Ledger, Trait
from streamvit.tokenizer import Tokenizer, templates
from streamvit.tokenizer.added_tokens import VOCABULARIES
from streamvit.tokenizer.tokens import unless_damaged

# Those of a GGUF's keys that a folder has in other words, beside the architecture's own.
_BECOMES_A_FILE = re.compile(
    r"general\.(architecture|sampling\.|file_type|quantization_version)|split\."
    r"|tokenizer\.(?!ggml\.(fim|prefix|suffix|middle|seperator|mask|cls)_)"
)


def differences(
    source: SideFiles, output: SideFiles, fit: Fit | None, ledger: Ledger
) -> Iterator[str]:
    """Describe each trait that the output lacks or alters, unless the ledger has a reason."""
    for trait, expected, found in _pairs(source, output, fit):
        if trait not in ledger.omitted and not behaviour.are_alike(expected, found):
            if found is None:
                yield f"The output lacks the source's {trait}."
            else:
                yield f"The {trait} is {found!r:.80}, where the source has {expected!r:.80}."


def account(source: SideFiles, output: SideFiles, fit: Fit | None, ledger: Ledger) -> None:
    """Make sure that the planned output loses no trait without a reason in the ledger."""
    if lost := " ".join(differences(source, output, fit, ledger)):
        raise Error(f"{lost} This is a bug of streamvit's: please report it.", kind="internal")


def omit_keys(source: SideFiles, ledger: Ledger) -> None:
    """Enter the keys of a source GGUF that no side file has in other words."""
    architecture = f"{source.metadata.get(ARCHITECTURE)}."
    for key in source.metadata:
        if not (key.startswith(architecture) or _BECOMES_A_FILE.match(key)):
            ledger.omit("key", key, "only a GGUF has a place for it")


def in_planned_files(files: Files, source: SideFiles) -> SideFiles:
    """Give the files beside a folder's weights as a loader will find them once written."""
    copied, written, texts = {}, dict[str, Config](), {}
    for name, segments in files.items():
        literal = next((each for each in segments if isinstance(each, bytes)), None)
        if literal is None and (top := name.partition("/")[0]) in source.entries:
            copied[top] = source.entries[top]
        elif literal and name == templates.FILE:
            texts[name] = literal.decode()
        elif literal and name.endswith(".json") and name not in VOCABULARIES:
            written[name] = json.loads(literal)
    config = next((written[name] for name in CONFIGS if name in written), {})
    return SideFiles(taken=copied, written=written, texts=texts, embedded=config)


def _pairs(
    source: SideFiles, output: SideFiles, fit: Fit | None
) -> Iterator[tuple[Trait, object, object]]:
    """Yield each trait of the source that the output has a place for, with both its values."""
    if not output.config:
        return
    # The model may have been cut down to one of its parts, even with its names unchanged.
    kind = model_types.type_of(source.config)
    has_language = bool(kind) and kind == model_types.type_of(output.config)
    if fit and not fit.keeps_names:
        has_language = fit.model.family.has("language")
    with unless_damaged():
        ours, theirs = (behaviour.of_language(each.config) for each in (source, output))
        has_language = bool(theirs) or has_language
        if ours.get(behaviour.DEPTH) != theirs.get(behaviour.DEPTH):  # Its tensors show that.
            ours = without(ours, behaviour.DEPTH, "layer_types", "sliding_window")
        yield from ((Trait("setting", n), ours[n], theirs.get(n)) for n in ours if has_language)
        if fit and not fit.keeps_names:
            for fact, value in behaviour.of_encoders(output.config, fit.model, fit.table).items():
                yield Trait("setting", fact), fit.model.facts.get(fact, value), value
    if not (has_language or output.metadata):
        return
    before, after = Tokenizer(source), Tokenizer(output)
    for number in sorted(before.stop_ids):
        yield Trait("stop token", str(number)), True, number in after.stop_ids or None
    for name, text in before.chat_templates.items():
        yield Trait("chat template", name), text, after.chat_templates.get(name)
    for key, value in source.metadata.items() if output.metadata else ():
        yield Trait("key", key), value, output.metadata.get(key)
