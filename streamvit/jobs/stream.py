"""A conversion that ends with the lazy tensors, and has no files."""

import logging
from collections.abc import Generator, Mapping
from typing import Any

from streamvit.io.remote.paths import Location
from streamvit.jobs.chain import convert_tensors
from streamvit.jobs.describe import advise
from streamvit.jobs.options import Options
from streamvit.jobs.sources import open_sources
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor


def stream(source: Location | Mapping[str, Any], options: Options) -> Generator[Tensor, None, None]:
    ledger = Ledger()
    tensors = converted(source, options, ledger)
    for warning in ledger.warnings:  # There is no report to hold them.
        logging.getLogger("streamvit").warning(warning)
    return (tensor for tensor in tensors)


def converted(
    source: Location | Mapping[str, Any], options: Options, ledger: Ledger
) -> list[Tensor]:
    """All handles pass the stages now, so that a refusal comes at the call and not midway."""
    staged = convert_tensors(open_sources(source, options, ledger), options, ledger)
    tensors = list(staged.tensors)
    advise(staged.fit, options, ledger)
    ledger.insist(options.accept, strict=options.strict)
    return tensors
