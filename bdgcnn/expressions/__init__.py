"""The expression language of configs. It has its own parser and a fixed set of functions: no code runs."""

from bdgcnn.expressions.evaluate import RootScope, Scope, Value
from bdgcnn.expressions.functions import truth
from bdgcnn.expressions.parity import parity
from bdgcnn.expressions.parse import Expression, Name, needs, parse, quote

__all__ = ["Expression", "Name", "RootScope", "Scope", "Value", "needs", "parity", "parse", "quote", "truth"]
