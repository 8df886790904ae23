"""`inspect`: what a file holds, and a first config for it."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bdgcnn.analysis.branches import ENTRIES_SURVEYED, Survey, survey
from bdgcnn.analysis.starter import starter_config as draft_config
from bdgcnn.errors import InputError
from bdgcnn.expressions import quote
from bdgcnn.io.finding import given_sources
from bdgcnn.io.opening import open_tree
from bdgcnn.io.root_files import RootFile
from bdgcnn.io.trees import Tree
from bdgcnn.outputs import atomic_file, check_outputs, output_path

NAMES_SHOWN = 16
COLLECTIONS_SHOWN = 60
LABELS_SHOWN = 8
TREES_SHOWN = 50


@dataclass(frozen=True)
class InspectionPlan:
    """The `text` to print and, if a `target` was named, the `draft` config to write there.

    Only with `overwrite` may that file exist.
    """

    text: str
    draft: str
    target: Path | None
    overwrite: bool

    def run(self) -> str:
        """Print the listing, and write the draft. Returns the listing."""
        print(self.text)
        if self.target:
            with atomic_file(self.target, self.overwrite) as file:
                file.write(self.draft.encode())
            print(f"\nWrote {self.target}. Confirm its CHECK lines, then pass it to `bdgcnn train --config`.")
        return self.text


def prepare(
    file: str | Path,
    *,
    tree: str | None = None,
    everything: bool = False,
    starter_config: str | Path | None = None,
    overwrite: bool = False,
) -> InspectionPlan:
    """List a file's trees, and describe the branches of one.

    Args:
        file: a path or a URL.
        tree: the one to describe; by default the largest.
        everything: list every branch, however many there are.
        starter_config: where to write a draft config.
        overwrite: replace that file if it exists.
    """
    source, *others = given_sources(file)
    if others:
        raise InputError(f"{file} matches {1 + len(others)} files; inspect takes one, such as {source}.")
    target = None if starter_config is None else output_path(starter_config)
    if target:
        check_outputs([target], overwrite, [source.location])
    with ExitStack() as stack:
        names: Sequence[str | None] = [tree]
        if not (tree or source.is_parquet):
            names = stack.enter_context(RootFile(source)).tree_names or names
        trees = [stack.enter_context(open_tree(source, name)) for name in names[:TREES_SHOWN]]
        found = survey(max(trees, key=lambda one: len(one.leaves) * (one.entries + 1)))
        draft = draft_config(found, [one.name for one in trees]) if target else ""
        return InspectionPlan(listing(trees, found, everything), draft, target, overwrite)


def listing(trees: Sequence[Tree], found: Survey, everything: bool) -> str:
    """A line for each of the `trees`, and what was `found` in one.

    Without `everything`, long lists are cut short.
    """
    return "\n".join([str(found.tree.source), *map(_headline, trees), *_details(found, everything)])


def _headline(tree: Tree) -> str:
    return f"  {tree.name}: {tree.kind}, {tree.entries:,} entries, {len(tree.leaves):,} branches"


def _names(names: Sequence[str], everything: bool) -> str:
    shown = [quote(name) for name in (names if everything else names[:NAMES_SHOWN])]
    more = f" and {len(names) - len(shown)} more (--all)" if len(shown) < len(names) else ""
    text = ", ".join(shown) + more
    return textwrap.fill(text, 110, initial_indent="    ", subsequent_indent="    ", break_long_words=False)


def _details(found: Survey, everything: bool) -> Iterator[str]:
    yield f"\nIn {found.tree.name}, from its first {min(found.tree.entries, ENTRIES_SURVEYED)} entries:"
    if found.scalars:
        yield "\nOne value for each entry"
        yield _names(found.scalars, everything)
    if found.collections:
        yield "\nCollections"
    for part in found.collections if everything else found.collections[:COLLECTIONS_SHOWN]:
        sizes = f"{part.sizes.min()} to {part.sizes.max()} values" if len(part.sizes) else "no values"
        yield f"  {part.prefix}*: {sizes} for each {'entry' if part.depth == 1 else 'list'}"
        yield _names(list(part.values), everything)
    if not everything and len(found.collections) > COLLECTIONS_SHOWN:
        yield f"  and {len(found.collections) - COLLECTIONS_SHOWN} smaller ones (--all)"
    if found.unreadable:
        yield "\nNot usable: these hold objects, or share their name with another"
        yield _names(found.unreadable, everything)
    yield "\nCandidates for the label" if found.labels else "\nNo branch looks like a label."
    for label in found.labels if everything else found.labels[:LABELS_SHOWN]:
        per = f" (one for each of {label.collection.prefix}*)" if label.collection else ""
        yield f"  {quote(label.name)}{per}: {', '.join(str(value) for value in label.values)}"
