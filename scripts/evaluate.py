"""The same as `bdgcnn evaluate`."""

import sys

from bdgcnn.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
