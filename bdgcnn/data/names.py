"""What a branch's name suggests about its content."""

import re

_ENERGY = {"e", "energy", "pt", "et", "p", "edep", "en", "adc", "amplitude"}
_NOT_MEASURED = re.compile(
    r"\b(true|truth|gen|mc|sim|lhe|label|origin|parent|mother|barcode"
    r"|idx|index|begin|end|vtx|vertices|cell ?id|unique|bits)\b|flav|matched"
)


def words(name: str) -> list[str]:
    """The parts of a branch's `name` in lower case, such as ["gen", "jet", "pt"] for "GenJet_pt"."""
    return [word.lower() for word in re.findall(r"p[Tt]\b|[A-Z]+(?![a-z])|[A-Z]?[a-z]+\d*|\d+", name)]


def looks_like_energy(name: str) -> bool:
    """Whether the branch of that `name` is probably an energy or a momentum."""
    return bool(_ENERGY & set(words(name)[-1:]))


def looks_like_truth(name: str) -> bool:
    """Whether the branch of that `name` is probably from the simulation's truth, or is bookkeeping."""
    return bool(_NOT_MEASURED.search(" ".join(words(name))))
