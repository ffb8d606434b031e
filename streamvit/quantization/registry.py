"""The table of schemes. One is chosen by a config's quant_method to read, and by name to write."""

from collections.abc import Mapping, Sequence

from streamvit.errors import choose
from streamvit.quantization import (
    Scheme,
    awq,
    bitsandbytes,
    by_ending,
    compressed_tensors,
    fp8,
    ggml,
    gptq,
    mlx,
    modelopt,
    mxfp4,
)

_BY_METHOD: Mapping[str, Sequence[Scheme]] = {
    # These need no config.
    "": [*bitsandbytes.SCHEMES, mxfp4.SCHEME, fp8.SCHEME],
    "bitsandbytes": bitsandbytes.SCHEMES,
    "fp8": [fp8.SCHEME],
    "fbgemm_fp8": [fp8.SCHEME],
    "mxfp4": [mxfp4.SCHEME],
    "mlx": [mlx.SCHEME],
    "gptq": [gptq.SCHEME],
    "awq": [awq.SCHEME],
    "compressed-tensors": [compressed_tensors.SCHEME],
    "modelopt": [modelopt.SCHEME],
}
# A tensor of blocks carries its type, so it is read whatever the config says.
READ = {method: [ggml.SCHEME, *schemes] for method, schemes in _BY_METHOD.items()}
WRITTEN: Mapping[str, Scheme] = ggml.WRITTEN | mlx.WRITTEN
RECOGNISED = {Scheme("HQQ", by_ending(r"(?<![^.])W_q"))}.union(*READ.values())


def choose_written(flag: str, given: str) -> str:
    """Return the name in `WRITTEN` that the user has spelled, or refuse it."""
    ggml.refuse_unwritten(flag, str(given).strip().lower())
    return choose(flag, given, WRITTEN)
