"""A conversion that ends with the lazy tensors, and has no files."""

import logging
from collections.abc import Generator, Mapping
from typing import Any

from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.steps.order import open_checkpoint, through_steps
from streamvit.targets.advice import advise
from streamvit.targets.registry import check_quantize, target_of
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
    """Pass all handles through now, so that a refusal comes at the call and not midway."""
    check_quantize(options)
    checkpoint = through_steps(open_checkpoint(source, options, ledger), options, ledger)
    tensors = list(target_of(checkpoint.target).finish(checkpoint, options, ledger).translated)
    advise(checkpoint.fit, options, ledger)
    ledger.insist(options.accept, strict=options.strict)
    return tensors
