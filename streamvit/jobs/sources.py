"""Put the model together from its sources, before any stage sees it.

Each step takes a source and gives another, with lazy tensors and a config that fits them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamvit.checkpoint.adapters import open_adapter
from streamvit.checkpoint.source import Source, open_source
from streamvit.errors import UsageError
from streamvit.io.remote.paths import Location
from streamvit.jobs import conversation, llava, lora
from streamvit.jobs.dequantise import dequantise
from streamvit.jobs.gguf.reading import refuse_blocks
from streamvit.jobs.llava.added import open_added
from streamvit.jobs.llava.image_token import add_image_token
from streamvit.jobs.lora.doubts import check_none_is_beside
from streamvit.jobs.options import Options
from streamvit.ledger import Ledger


def open_sources(given: Location | Mapping[str, Any], options: Options, ledger: Ledger) -> Source:
    options.check_quantize()
    first = open_source(given, options.key, ledger, options.config)
    sources = [replace(first, side_files=conversation.over_supplied(first.side_files, ledger))]
    sources += [open_added(path, ledger) for path in options.add]
    if options.dequantize:
        sources = dequantise(sources, options.output_dtype, ledger)
    for each in sources:
        refuse_blocks(each)
    source = llava.assemble(sources[0], sources[1:], options, ledger)
    pairs = zip(options.lora, _strengths(options), strict=True)
    adapters = (open_adapter(path, strength, ledger) for path, strength in pairs)
    if options.lora:
        source = lora.merge(source, adapters, options, ledger)
    else:
        check_none_is_beside(source, ledger)
    return add_image_token(source, options, ledger)


def _strengths(options: Options) -> Sequence[float]:
    given = options.lora_scale or [1.0]
    if len(given) not in (1, len(options.lora)):
        raise UsageError("Give --lora-scale once for all adapters, or once for each --lora.")
    return given if len(given) > 1 else [*given] * len(options.lora)
