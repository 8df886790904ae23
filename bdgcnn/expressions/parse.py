"""Reading an expression's text into a postfix program: `a + 2 * b` becomes the steps a, 2, b, *, +."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from bdgcnn.errors import InputError, suggestion
from bdgcnn.expressions.functions import ALIASES, CONSTANTS, ELEMENTWISE, REDUCTIONS
from bdgcnn.expressions.root import AS_ROOT, ENTRY_REDUCTIONS, METHODS, NOT_OURS, outer_length
from bdgcnn.expressions.root_arithmetic import root_function
from bdgcnn.hashing import text_code

MAX_LENGTH = 10_000
MAX_NESTING = 100
LARGEST_EXACT_INTEGER = 2**53


class Name(NamedTuple):
    """A step that reads the branch or definition `name`; with a `position`, that element of a list branch."""

    name: str
    position: int | None = None


class Call(NamedTuple):
    """A step that applies a `function` or operator to the latest values, of which it takes `arguments`."""

    function: str
    arguments: int


class Text(float):
    """A step that is text in quotes. It is held as the `text_code` that a branch of text has too."""


Step = float | Name | Call


@dataclass(frozen=True)
class Expression:
    """A parsed expression.

    Attributes:
        text: as it was written.
        steps: its numbers, names and calls, in postfix order.
        constants: the words, such as pi, that were read as constants. A branch of that name would be hidden.
        root_steps: the program that `TTree::Draw` would run; None if it has a spelling that ROOT lacks.
    """

    text: str
    steps: tuple[Step, ...]
    constants: tuple[str, ...]
    root_steps: tuple[Step, ...] | None

    @property
    def names(self) -> list[Name]:
        """The branches and definitions that it reads, each once, in the order of their first use."""
        return list(dict.fromkeys(step for step in self.steps if isinstance(step, Name)))

    @property
    def bare_name(self) -> str | None:
        """The name, if the whole expression is one name without a position; otherwise None."""
        step = self.steps[0]
        if len(self.steps) == 1 and isinstance(step, Name) and step.position is None:
            return step.name
        return None


_BARE = r"[^\W\d]\w*(?:\.\w+)*"
_TOKEN = re.compile(
    rf"""\s*(?:(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|(?P<bare>(?:TMath::|std::)?{_BARE}\$?)
    |`(?P<quoted>[^`]+)`|(?P<text>"[^"]*"|'[^']*')|(?P<symbol>\*\*|&&|\|\||[<>=!]=|\S))""",
    re.VERBOSE,
)
_WORDS = ("and", "or", "not")
# How tightly operators bind, on the scale of `_INFIX`: a higher number binds first.
_NOT = 3
_COMPARISON = 4
_SIGN = 8
_POWER = 9
# Symbol: its function and how tightly it binds.
_INFIX = {
    **dict.fromkeys(("or", "||"), ("or", 1)),
    **dict.fromkeys(("and", "&&"), ("and", 2)),
    **{symbol: (symbol, _COMPARISON) for symbol in ("<", "<=", ">", ">=", "==", "!=")},
    **{symbol: (symbol, 5) for symbol in "+-"},
    **{symbol: (symbol, 7) for symbol in "*/%"},
    "**": ("pow", _POWER),
}
_INFIX_OF_ROOT = _INFIX | {"%": ("%", 6)}
_SPLIT_AT_COMMA = "In a [...] list YAML splits at every comma: put quotes around the whole expression."
_BACKTICKS = "Put a branch name with such characters between backticks."
_HINTS = {
    "^": "Write ** for a power.",
    "&": "Write && for 'and', or bit(x, n) to test a bit.",
    "|": "Write || for 'or'.",
    "=": "Write == to compare.",
    ":": _BACKTICKS,
    "#": _BACKTICKS,
    **dict.fromkeys("–—−", "It is a typographic dash: type - instead."),
    **dict.fromkeys("“”‘’", "It is a typographic quote: type a plain one."),
    ")": _SPLIT_AT_COMMA,
}


def quote(name: str) -> str:
    """A branch's `name` as an expression spells it: between backticks, unless it is a plain name."""
    return (
        name
        if re.fullmatch(rf"{_BARE}(\[:, \d+\])?", name) and name not in (*_WORDS, *CONSTANTS)
        else f"`{name}`"
    )


def indexed(name: str) -> tuple[str, str] | None:
    """The branch and the text of the index, if `name` is of the form `x[index]`."""
    match = re.fullmatch(rf"(?:`([^`]+)`|({_BARE}))\[(?!:|\d+\]$)(.+)\]", name, re.DOTALL)
    return (match[1] or match[2], match[3]) if match else None


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    """The program for the expression `text`. Raises InputError, with a hint, if it cannot be read."""
    if len(text) > MAX_LENGTH:
        raise InputError(
            f"The expression {text[:40]!r}... has {len(text):,} characters; the limit is {MAX_LENGTH:,}. "
            "Name its parts under points.define."
        )
    parser, of_root = _Parser(text, as_root=False), _Parser(text, as_root=True)
    steps, root_steps = parser.program(), of_root.program()
    return Expression(text, steps, tuple(parser.constants), root_steps if of_root.root_can_read else None)


class _Parser:
    """Reads tokens from left to right by precedence climbing, and appends to `steps` as it goes.

    With `as_root`, operators bind and functions are chosen as in `TTree::Draw`.
    """

    def __init__(self, text: str, as_root: bool) -> None:
        self.text = text
        self.as_root = as_root
        self.infix = _INFIX_OF_ROOT if as_root else _INFIX
        self.root_can_read = True
        self.at = 0  # the next token
        self.depth = 0
        self.steps: list[Step] = []
        self.constants: list[str] = []
        self.tokens: list[tuple[str, str]] = []
        self.ends: list[int] = []  # of each token, in the text
        for match in _TOKEN.finditer(text.rstrip()):
            kind = str(match.lastgroup)
            self.ends.append(match.end())
            self.root_can_read &= kind != "quoted" and match["bare"] not in _WORDS
            self.tokens.append(("symbol" if match["bare"] in _WORDS else kind, match[kind]))
        self.tokens.append(("end", ""))

    def program(self) -> tuple[Step, ...]:
        self.expression(0)
        if self.tokens[self.at][0] != "end":
            self.unexpected()
        return tuple(self.steps)

    def fail(self, problem: str) -> NoReturn:
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "..."
        raise InputError(f"Cannot read the expression {shown!r}: {problem}".rstrip())

    def unexpected(self) -> NoReturn:
        kind, token = self.tokens[self.at]
        if kind == "end":
            unclosed = self.text.count("(") > self.text.count(")")
            self.fail(f"a bracket is not closed. {_SPLIT_AT_COMMA}" if unclosed else "it ends too early.")
        self.fail(f"{token!r} is not expected there. {_HINTS.get(token, '')}")

    def symbol(self) -> str:
        """The next token if it is an operator or a bracket; otherwise empty."""
        kind, token = self.tokens[self.at]
        return token if kind == "symbol" else ""

    def accept(self, symbol: str) -> bool:
        """Step over `symbol` if it comes next, and say whether it did."""
        found = self.symbol() == symbol
        if found:
            self.at += 1
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            self.unexpected()

    def expression(self, looser: int) -> None:
        """Read on while the operators bind more tightly than `looser`."""
        if self.depth > MAX_NESTING:
            self.fail(f"it nests more than {MAX_NESTING} deep. Name its parts under points.define.")
        self.depth += 1
        self.operand()
        compared = False
        while self.symbol() in self.infix and self.infix[self.symbol()][1] > looser:
            function, binding = self.infix[self.symbol()]
            if compared and binding == _COMPARISON:
                # Python and C++ give a < x < b different meanings.
                self.fail("comparisons cannot be chained. Write a < x && x < b.")
            compared = binding == _COMPARISON
            self.at += 1
            # These take the rest of a chain as their right side: a ** (b ** c), and in ROOT a % (b % c).
            groups_to_the_right = function == ("%" if self.as_root else "pow")
            self.expression(binding - 1 if groups_to_the_right else binding)
            self.steps.append(Call(function, 2))
        if looser == 0 and self.accept("?"):
            self.expression(0)
            self.expect(":")
            self.expression(0)
            self.steps.append(Call("where", 3))
        self.depth -= 1

    def operand(self) -> None:
        """Read a number, a name, a call, a bracket, or one of those after a sign or a negation."""
        is_outer = self.accept("@")
        kind, token = self.tokens[self.at]
        if kind == "end" or (kind == "symbol" and token not in ("(", "+", "-", "!", "not")):
            self.unexpected()
        self.at += 1
        if kind == "number":
            self.steps.append(self.number(token))
        elif kind == "symbol" and token == "(":
            self.expression(0)
            self.expect(")")
        elif kind == "symbol":
            self.expression(_NOT if token == "not" else _POWER if token == "!" and self.as_root else _SIGN)
            if token != "+":
                self.steps.append(Call("-" if token == "-" else "not", 1))
        elif kind == "text":
            self.steps.append(Text(text_code(token[1:-1])))
        elif kind == "bare" and token in NOT_OURS:
            self.fail(f"{token} is ROOT's alone. {NOT_OURS[token]}")
        elif kind == "bare" and self.accept("("):
            self.any_call(token, is_outer)
        elif kind == "bare" and token in CONSTANTS:
            self.steps.append(CONSTANTS[token])
            self.constants.append(token)
        elif not self.accept("["):
            self.steps.append(Name(token))
        elif self.accept(":"):
            self.expect(",")
            self.steps.append(Name(f"{token}[:, {self.position()}]"))
        elif self.tokens[self.at][0] == "number" and self.tokens[self.at + 1] == ("symbol", "]"):
            self.steps.append(Name(token, self.position()))
        else:
            index = self.text_up_to("]")
            if not parse(index).names:
                self.fail("a position counts from 0, as in x[0]. The last element is x[Length$(x) - 1].")
            self.steps.append(Name(f"{quote(token)}[{index}]"))

    def text_up_to(self, closing: str) -> str:
        """Step over an expression and its `closing` bracket, and return its text for the tree to work out."""
        start, steps = self.ends[self.at - 1], len(self.steps)
        self.expression(0)
        self.expect(closing)
        del self.steps[steps:]
        return self.text[start : self.ends[self.at - 1] - 1].strip()

    def number(self, token: str) -> float:
        value = float(token)
        if token.isdecimal() and value >= LARGEST_EXACT_INTEGER:
            self.fail("integers of 2**53 and more cannot be held exactly.")
        return value

    def position(self) -> int:
        token = self.tokens[self.at][1]
        if not token.isdecimal() or len(token) > 9:
            self.fail("a position such as [0], or a column such as [:, 0], must be a whole number.")
        self.at += 1
        self.expect("]")
        return int(token)

    def any_call(self, token: str, is_outer: bool) -> None:
        """Read on after `token` and its bracket. The tree works out ROOT's sums, as branches of their own."""
        branch, _, method = token.rpartition(".")
        if token in ENTRY_REDUCTIONS:
            self.steps.append(Name(f"{token}({self.text_up_to(')')})"))
        elif branch and method == "size" and self.accept(")"):
            self.steps.append(Name(outer_length(branch) if is_outer else f"Length$({branch})"))
        elif branch and method in METHODS and self.accept(")"):
            self.steps.append(Name(f"{branch}.{METHODS[method]}"))
        elif token == "TMath::Pi" and self.accept(")"):
            self.steps.append(CONSTANTS["pi"])
        else:
            name = re.sub("^(tmath|std)::", "", token.lower()) if "::" in token else token
            call = self.call((ALIASES | AS_ROOT).get(name, name))
            of_root = root_function(token, *call)
            self.root_can_read &= of_root is not None
            self.steps.append(Call(of_root, call.arguments) if self.as_root and of_root else call)

    def call(self, function: str) -> Call:
        known = [key for key in (*ELEMENTWISE, *REDUCTIONS) if key[0].isidentifier()]
        counts = sorted(count for name, count in known if name == function)
        if not counts:
            hint = suggestion(function, {name for name, _ in known})
            self.fail(f"there is no function {function!r}.{hint}")
        self.expression(0)
        arguments = 1
        while self.accept(","):
            self.expression(0)
            arguments += 1
        self.expect(")")
        if arguments not in counts:
            self.fail(f"{function} takes {' or '.join(map(str, counts))} argument(s), not {arguments}.")
        return Call(function, arguments)


def _index_parts(name: str) -> list[str]:
    """All the names within `name`, if it is of the form `x[index]`."""
    if not (parts := indexed(name)):
        return []
    of_index = [inner for inner, _ in parse(parts[1]).names]
    return [parts[0], *of_index, *(part for inner in of_index for part in _index_parts(inner))]


def needs(texts: Iterable[str], definitions: Mapping[str, str]) -> tuple[list[str], list[Name]]:
    """What must be worked out, and what must be read, to evaluate the expressions `texts`.

    Of the named `definitions`, each hides a branch of the same name from those below it, so that `pt: pt /
    1000` works.

    Returns:
        The definitions that are used, in their written order, and the branches that are read.
    """
    wanted = dict.fromkeys(name for text in texts for name in parse(text).names)
    used = []
    for defined, text in reversed(list(definitions.items())):
        if any(name == defined and position is not None for name, position in wanted):
            raise InputError(f"A position such as [0] can follow a branch, but {defined!r} is a definition.")
        if any(defined in _index_parts(name) for name, _ in wanted if name.endswith("]")):
            raise InputError(
                f"Both sides of x[index] must be made of branches, but {defined!r} is a definition."
            )
        if Name(defined) in wanted:
            del wanted[Name(defined)]
            wanted.update(dict.fromkeys(parse(text).names))
            used.append(defined)
    return used[::-1], list(wanted)
