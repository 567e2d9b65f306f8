"""Jobs' commands, as `status` and `list` show them."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from oarlock._model.info import JobInfo

_WIDTH = 50
_WIDEST = 100


def as_typed(command: str | Sequence[str] | None) -> str:
    if command is None:
        return "(the image's own)"
    return command if isinstance(command, str) else shlex.join(command)


def summaries(jobs: Sequence[JobInfo]) -> list[str]:
    """A long command keeps its start, and the words in which it differs from its namesakes'."""
    words = [" ; ".join({as_typed(c): None for c in job.commands.values()}).split() for job in jobs]
    # A word is counted with the one before it, so that two flags' values are not confused.
    pairs = [[*zip(["", *own], own, strict=False)] for own in words]
    counts: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for job, own in zip(jobs, pairs, strict=True):
        counts[job.name].update({*own, ("", "")})
    return [
        _summary(own, [counts[job.name][pair] < counts[job.name]["", ""] for pair in paired])
        if len(" ".join(own)) > _WIDTH
        else " ".join(own)
        for job, own, paired in zip(jobs, words, pairs, strict=True)
    ]


def _summary(words: Sequence[str], differs: Sequence[bool]) -> str:
    if not any(differs):
        return f"{' '.join(words)[: _WIDTH - 3]}..."
    kept = {0, 1}
    for at, word in enumerate(words):
        if differs[at] and not (differs[at - 1] and word.startswith("-") and "=" not in word):
            kept |= {at - 1, at} if words[at - 1].startswith("-") else {at}
    shown = [word if at in kept else "..." for at, word in enumerate(words)]
    text = " ".join(word for at, word in enumerate(shown) if at in kept or at - 1 in kept)
    return text if len(text) <= _WIDEST else f"{text[:20]}...{text[23 - _WIDEST :]}"
