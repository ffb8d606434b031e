"""The version of a remote file that a run has found, to which every later answer is held."""

from dataclasses import dataclass, field

from streamvit.io.remote import Answer, Version


@dataclass
class Pin:
    version: Version
    has_answered: bool = False
    # An answer had no tag of the version's kinds, so the version must be asked for again.
    is_in_doubt: bool = False
    _learnt: dict[str, str] = field(default_factory=dict)  # Tags that only answers have.

    def admits(self, answer: Answer) -> bool:
        """Tell whether an answer is of the pinned version.

        It compares like with like: a HEAD may lack a tag that a GET has, or the reverse.
        """
        known = {**self._learnt, **self.version.tags}
        best = next((kind for kind in answer.tags if kind in known), None)
        if answer.size not in (None, self.version.size):
            return False
        if best and answer.tags[best] != known[best]:
            return False
        self._learnt = {**answer.tags, **self._learnt}
        self.has_answered = True
        if self.version.tags and answer.tags.keys().isdisjoint(self.version.tags):
            self.is_in_doubt = True
        return True
