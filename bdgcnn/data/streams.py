"""The chunks of many files, one after another."""

from collections.abc import Iterator, Sequence
from typing import Any

from bdgcnn.config import Config
from bdgcnn.cores import one_ahead
from bdgcnn.data.reader import Chunk, Reader
from bdgcnn.data.sources import Source
from bdgcnn.data.trees import open_tree
from bdgcnn.progress import progress_bar


def check_files(sources: Sequence[Source], config: Config, **options: Any) -> Iterator[Reader]:
    """Each file's reader, of use only until the next. `options` are `Reader`'s."""
    for source in sources:
        with open_tree(source, config.data.tree) as tree:
            yield Reader(tree, config, **options)


def read_chunks(
    sources: Sequence[Source], config: Config, description: str, **options: Any
) -> Iterator[Chunk]:
    """Every file is checked before the first is read. A row's `source` is its file's position."""
    entries = sum(reader.tree.entries for reader in check_files(sources, config, **options))
    with progress_bar(entries, description, "entry") as bar:
        for index, source in enumerate(sources):
            with open_tree(source, config.data.tree) as tree:
                for chunk in one_ahead(iter(Reader(tree, config, **options))):
                    chunk.sample.rows["source"] = index
                    yield chunk
                    bar.update(len(chunk.rows_per_entry))
