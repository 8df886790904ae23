"""How `TTree::Draw` spells things, so that a cut can be pasted from it."""

import re

#: Sums and the like over an entry's whole lists, as they are stored, with our names for them.
ENTRY_REDUCTIONS = {"Sum$": "sum", "Length$": "count", "Max$": "max", "Min$": "min"}
#: A four-vector's methods, and the components that they are.
METHODS = {
    "M": "mass",
    "E": "energy",
    **{
        name: name.lower()
        for name in ["Pt", "Eta", "Phi", "Theta", "Px", "Py", "Pz", "P", "Energy", "Rapidity"]
    },
}
AS_ROOT = {"Alt$": "if_missing", "power": "pow", "finite": "isfinite"}
NOT_OURS = {
    "MaxIf$": "Write max(where(condition, x, 0)).",
    "MinIf$": "Write min(where(condition, x, 1e30)).",
    **dict.fromkeys(("Entry$", "LocalEntry$", "Entries$"), "Use an event id, as in event % 2 == 0."),
    "Iteration$": "Pick an element, as in x[0], or use points.sort_by and points.max.",
    "TMath::Sign": "Write abs(a) * where(b < 0, -1, 1).",
}


def outer_length(branch: str) -> str:
    """The name of what `@branch.size()` gives: the length of the outer list of a `branch`."""
    return f"Length$({branch}).outer"


def entry_reduction(name: str) -> tuple[str, str] | None:
    """Our function and its argument's text, if `name` is a call such as `Sum$(x > 0)`."""
    match = re.fullmatch(r"(\w+\$)\((.*)\)", name, re.DOTALL)
    return (ENTRY_REDUCTIONS[match[1]], match[2]) if match and match[1] in ENTRY_REDUCTIONS else None
