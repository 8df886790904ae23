"""The release's number, which runs and outputs record."""

__version__ = "0.4.0.dev0"
