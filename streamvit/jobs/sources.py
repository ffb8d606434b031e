"""Put the model together from its sources, before any stage sees it.

Each step takes a source and gives another, with lazy tensors and a config that fits them.
"""

from collections.abc import Mapping
from typing import Any

from streamvit.checkpoint.source import Source, open_source
from streamvit.io.remote.paths import Location
from streamvit.jobs.options import Options
from streamvit.ledger import Ledger


def open_sources(given: Location | Mapping[str, Any], options: Options, ledger: Ledger) -> Source:
    return open_source(given, options.key, ledger, options.config)
