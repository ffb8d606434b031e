"""A key has single slashes. To a server, `a//b` and `a%2Fb` may be other files than `a/b`."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import quote, unquote


@dataclass(frozen=True)
class Spelling:
    path: str = ""  # As the address has it, after the slash that ends the host.
    is_quoted: bool = False

    @property
    def key(self) -> str:
        return self._key_of(self.path)

    def with_single_slashes(self) -> "Spelling":
        return Spelling(re.sub("/+", "/", self.path).lstrip("/"), self.is_quoted)

    def of(self, key: str) -> str:
        """Spell a key as the address does, for as long as the two have folders in common."""
        if key == self.key:
            return self.path
        start, rest, slash = "", key, "/"
        for match in re.finditer("/|%2[fF]" if self.is_quoted else "/", self.path):
            folder = self._key_of(self.path[: match.end()])
            if not folder or key.startswith(f"{folder}/"):
                start, slash = self.path[: match.end()], match[0]
                rest = key.removeprefix(folder).removeprefix("/")
        return start + (quote(rest).replace("/", slash) if self.is_quoted else rest)

    def _key_of(self, path: str) -> str:
        return "/".join(PurePosixPath((unquote(path) if self.is_quoted else path).strip("/")).parts)
