"""Some targets hold a tower only beside a language model."""

from streamvit.dialects.catalogue import built_in, targets

TARGETS_OF_TOWERS = [
    name
    for name in targets(built_in())
    if any(table.family.name in ("vit", "clip") for table in built_in()[name].tables)
]
