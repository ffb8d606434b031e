"""The two key-value stores that Orbax writes to: plain files, and tensorstore's OCDBT."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

from streamvit.formats import headers
from streamvit.lazy.files import File
from streamvit.lazy.storage import FileBytes, HeldBytes, Seekable
from streamvit.remote.paths import Location, is_listed

MANIFEST = "manifest.ocdbt"

Store = Callable[[str], Seekable | None]


def plain_store(folder: Location, listed_by: File) -> Store:
    def get(key: str) -> Seekable | None:
        path = headers.path_inside(folder, key, listed_by)
        return FileBytes.whole(File.at(path)) if is_listed(path) else None

    return get


def ocdbt_values(folder: Location) -> dict[str, Seekable]:
    """Where each value lies, as tensorstore finds it.

    Reading is left to us: its own reads take threads and copies, cannot give a size, and would
    need their own way to each kind of server. So it sees one node at a time, in memory.
    """
    import tensorstore  # Its import takes 30 MiB and a second.

    manifest = File.at(folder / MANIFEST)
    open_data = cache(lambda name: File.at(headers.path_inside(folder, name, manifest)))

    keys = headers.Tally(manifest, "keys", headers.MOST_CHUNKS_IN_ALL + headers.MOST_ENTRIES_IN_ALL)

    def locate(location: str) -> FileBytes:
        _, base, relative, offset, size = map(unquote, location.split(":"))
        return FileBytes.whole(open_data(base + relative)).part(int(offset), int(size))

    def walk(location: str, depth: int) -> Iterator[tuple[bytes, Seekable]]:
        headers.check_depth(manifest, depth)
        kind, base, relative, _, size = location.split(":")
        node = f"{kind}:{base}:{relative}:0:{size}"
        entries = dump(unquote(base + relative), locate(location), node)["entries"]
        keys.add(len(entries))
        for entry in entries:
            if "location" in entry:
                prefix = entry["subtree_common_prefix"]
                yield from (
                    (prefix + key, value) for key, value in walk(entry["location"], depth + 1)
                )
            elif "inline_value" in entry:
                yield entry["key"], HeldBytes(manifest, entry["inline_value"])
            else:
                yield entry["key"], locate(entry["indirect_value"])

    def dump(name: str, data: FileBytes, location: str | None) -> Any:
        memory = tensorstore.KvStore.open("memory://").result()
        memory[name] = headers.load(data)
        return tensorstore.ocdbt.dump(memory, location).result()

    try:
        versions = dump(MANIFEST, FileBytes.whole(manifest), None)["versions"]
        root = versions[-1]["root"].get("location")
        return {key.decode(): value for key, value in walk(root, 0)} if root else {}
    except (ValueError, LookupError) as error:
        raise manifest.damaged(f"its store cannot be read ({brief(error)})") from None


def brief(error: Exception) -> str:
    """tensorstore's message, without the source locations and the spec that follow it."""
    return str(error).partition(" [")[0]
