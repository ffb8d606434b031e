"""Refuse the conversions that would spoil a quantized layer or an adapter."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.tensor import Bundle, Tensor
from streamvit.tensor.dtypes import CASTABLE, DType


def check_cast(bundles: Sequence[Bundle], dtype: DType, ledger: Ledger) -> None:
    """Refuse to cast a quantized layer, whose dtypes belong to its scheme. Adapters may be cast."""
    quantized = [bundle for bundle in bundles if not bundle.is_adapter]
    for bundle in quantized:
        for tensor in bundle.tensors:
            if tensor.dtype.is_float8 or (tensor.dtype in CASTABLE and tensor.dtype is not dtype):
                raise Error(
                    f"The source holds {bundle.what}. --dtype does not dequantize them, and would "
                    f"spoil {tensor.origin!r}, which must stay {tensor.dtype}. Add --dequantize, "
                    "leave --dtype out, or take a part that is not quantized with --only."
                )
    if quantized:
        ledger.note(f"--dtype leaves the {quantized[0].what} as they are.")


@contextmanager
def explaining_misfit(bundles: Sequence[Bundle]) -> Iterator[None]:
    """Give a dialect's refusal its real cause. To a dialect, a bundle is just unknown tensors."""
    try:
        yield
    except Error as error:
        if bundles:
            raise _target_error(bundles[0]) from error
        raise


def guard(tensors: Iterable[Tensor], bundles: Sequence[Bundle]) -> Iterator[Tensor]:
    """Pass a dialect's tensors on, and refuse unless it keeps each bundle or drops all of it."""
    used, places = set[str](), set()
    with explaining_misfit(bundles):
        for tensor in tensors:
            if bundles:
                used.update(tensor.origins)
                places.add((tensor.name, tensor.origins, tensor.shape))
            yield tensor
    for bundle in bundles:
        is_dropped = used.isdisjoint(tensor.origin for tensor in bundle.tensors)
        is_kept = all((each.name, each.origins, each.shape) in places for each in bundle.tensors)
        if not (is_dropped or is_kept):
            raise _target_error(bundle)


def _target_error(bundle: Bundle) -> Error:
    remedy = (
        "Merge the adapter by naming its base as the source, and it with --lora"
        if bundle.is_adapter
        else "Add --dequantize, take a part that is not quantized with --only"
    )
    return Error(
        f"The source holds {bundle.what}, such as {bundle.tensors[0].origin!r}, which --target "
        f"would spoil. {remedy}, or leave --target out to convert it with its names unchanged."
    )
