"""What the options and the earlier steps tell of a source, for recognising its model."""

from collections.abc import Sequence

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.catalogue import tables_of
from streamvit.dialects.configs import Documents
from streamvit.dialects.detect import Hints
from streamvit.dialects.read import Recognised
from streamvit.dialects.recognise import WAY_OUT, recognise_names
from streamvit.dialects.table import Table
from streamvit.options import Options
from streamvit.targets.registry import target_of


def tables_for(checkpoint: Checkpoint, options: Options) -> Sequence[Table]:
    """List the tables that the checkpoint may be of."""
    given = options.source_dialect.tables if options.source_dialect else ()
    return checkpoint.tables or given or tables_of(options.catalogue, checkpoint.tensors)


def recognise(
    source: Checkpoint, tables: Sequence[Table], *, is_edited: bool = False
) -> Recognised:
    """Recognise the source's names. If they are the same, that is what it carries already."""
    names, config = [tensor.name for tensor in source.tensors], source.side_files.translated
    return recognise_names(names, tables, config, source.recognised, is_edited=is_edited)


def hints_for(checkpoint: Checkpoint, documents: Documents, options: Options) -> Hints:
    return Hints(
        documents,
        options.heads,
        options.grid,
        allow_unmapped=options.unmapped in ("keep", "drop") or not checkpoint.target,
        allow_absent_parts=bool(options.only or options.drop or options.part),
        is_edited=bool(options.only or options.drop),
        way_out=way_out(checkpoint, options),
        allow_keeping=target_of(checkpoint.target).keeps_unmapped,
        recognised=checkpoint.recognised,
    )


def way_out(checkpoint: Checkpoint, options: Options) -> str:
    """Say what a user must change in the command, to do without knowing the model."""
    target = checkpoint.target
    is_named = options.target is not None and not options.target.is_implied
    given = {"--target": is_named, "--part": options.part, "--image-size": options.image_size}
    flags = " and ".join(flag for flag, value in given.items() if value)
    steps = [f"leave {flags} out"] if flags else []
    if target_of(target).format or (target and not flags):
        steps.append("name the output NAME.safetensors")
    return " and ".join(steps) or WAY_OUT
