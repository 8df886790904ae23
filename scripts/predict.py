"""The same as `bdgcnn predict`."""

import sys

from bdgcnn.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
