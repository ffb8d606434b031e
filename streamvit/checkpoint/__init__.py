"""What the user pointed at: its files, the weights among their tensors, and its config."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.dialects.catalogue import Dialect
from streamvit.dialects.fit import Fit
from streamvit.dialects.read import Recognised
from streamvit.dialects.table import Table
from streamvit.io.remote.paths import Location
from streamvit.tensor import Bundle, Tensor


@dataclass(frozen=True)
class Checkpoint:
    """A model on its way from a source to a target. Each step takes one and returns another."""

    name: str
    format: str
    is_tree: bool
    tensors: Sequence[Tensor]  # Lazy, and in the source's dialect.
    wrapper: str  # The prefix that the names have lost.
    local_files: Sequence[Path] = ()  # The files and folders on this machine that it is made of.
    files: Sequence[Location] = ()  # Those that its weights were read from.
    side_files: SideFiles = field(default_factory=SideFiles)

    # The rest is settled as a conversion goes on.
    added: Sequence["Checkpoint"] = ()  # Those of --add, until a step takes them in.
    target: Dialect | None = None  # That of the options, or the one that --part implies.
    tables: Sequence[Table] = ()  # Those that it may be of, once a step has narrowed them.
    recognised: Recognised | None = None  # It holds until a step changes the names.
    fit: Fit | None = None  # Its model in the target's table. None if no option depends on that.
    bundles: Sequence[Bundle] = ()  # Quantized layers and adapters, which no dialect may rearrange.
    translated: Iterable[Tensor] = ()  # A generator of the tensors in the target's dialect.
    settings: Config = field(default_factory=dict)  # What a target will store beside them.
