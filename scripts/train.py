"""The same as `bdgcnn train`."""

import sys

from bdgcnn.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
