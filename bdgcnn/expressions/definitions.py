"""Named expressions, each of which may use those above it."""

from collections.abc import Iterable, Mapping

from bdgcnn.errors import InputError
from bdgcnn.expressions.parse import Name, parse


def needs(texts: Iterable[str], definitions: Mapping[str, str]) -> tuple[list[str], list[Name]]:
    """The definitions that the expressions depend on, in their written order, and the branches they read.

    A definition hides a branch of the same name from the lines below it, so `pt: pt / 1000` works.
    """
    wanted = dict.fromkeys(name for text in texts for name in parse(text).names)
    used = []
    for defined, text in reversed(list(definitions.items())):
        if any(name == defined and position is not None for name, position in wanted):
            raise InputError(f"A position such as [0] can follow a branch, but {defined!r} is a definition.")
        if Name(defined) in wanted:
            del wanted[Name(defined)]
            wanted.update(dict.fromkeys(parse(text).names))
            used.append(defined)
    return used[::-1], list(wanted)
