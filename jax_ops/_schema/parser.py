"""Parses schema text by recursive descent. docs/schema.md has the language."""

import ast
import keyword
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from jax_ops._base import _dtypes
from jax_ops._base.errors import SchemaError
from jax_ops._schema import checks, storage, values
from jax_ops._schema.model import Array, Attribute, DTypeSpec, Schema, Storage
from jax_ops._schema.sizes import PRECEDENCE, Size

MAX_LENGTH = 4096
_MAX_SIZE_TERMS = 64

_TOKEN = re.compile(
    r"""[A-Za-z_]\w* | \.\.\. | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?
      | "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' | -> | // | \S""",
    re.VERBOSE | re.ASCII,
)
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_KINDS = ("bool", "int", "float", "str", "dtype")
_CONSTANTS = {
    "None": None,
    **dict.fromkeys(("True", "true"), True),
    **dict.fromkeys(("False", "false"), False),
    "inf": float("inf"),
    "nan": float("nan"),
}
# What other languages' habits put where it does not parse, and how a schema says it.
_OPTIONAL = "An optional array is written `h: T[n] | None`"
_LEADING = "Any array may have leading dimensions, so name only the last ones, as in `T[n]`"
_HINTS = {
    "Optional": _OPTIONAL,
    "?": _OPTIONAL,
    "...": _LEADING,
    "/": "Sizes divide with `//`",
    **dict.fromkeys(("tuple", "Tuple"), "Several results are written `-> (T, T)`"),
    **dict.fromkeys(
        ("Tensor", "Array"), "An array is written `x: T[m, n]`, or `x: T[...]` for any shape"
    ),
}

Item = TypeVar("Item")


def parse(text: str, sparse: bool = False) -> Schema:
    """With `sparse`, it takes sparse arrays too, and replaces each with its dense parts."""
    schema = _Parser(text).schema()
    checks.check(schema)
    if any(array.storage for array in (*schema.args, *schema.results)):
        if not sparse:
            problem = "only the ops of jax_ops.load, load_inline and op take sparse arrays"
            raise SchemaError(schema.explain(f"{problem}. Declare its parts as dense arrays"))
        schema = storage.expand(schema)
        checks.check(schema)
    return schema


def parse_size(text: str) -> Size:
    parser = _Parser(text)
    size = parser.size()
    parser.expect("")
    return size


class _Parser:
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a schema is a str such as 'f(x: T) -> T', not {type(text).__name__}")
        if len(text) > MAX_LENGTH:
            raise SchemaError(
                f"the schema '{text[:40]}...' has {len(text)} characters; the limit is {MAX_LENGTH}"
            )
        self.text = re.sub(r"[\r\n]", " ", text)
        self.tokens = [(m.group(), m.start()) for m in _TOKEN.finditer(self.text)]
        self.tokens += [("", len(text))] * 2
        self.at = 0
        self.terms = 0

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead][0]

    def take(self) -> str:
        self.at += 1
        return self.peek(-1)

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.expected(f"'{token}'" if token else "the end")

    def expected(self, what: str) -> NoReturn:
        found = f"'{self.peek()}'" if self.peek() else "the end"
        hint = f". {_HINTS[self.peek()]}" if self.peek() in _HINTS else ""
        self.fail(f"expected {what}, found {found}{hint}")

    def fail(self, problem: str, back: int = 0) -> NoReturn:
        column = self.tokens[self.at - back][1]
        raise SchemaError(f"bad schema: {problem}\n  {self.text}\n  {' ' * column}^")

    def name(self, what: str) -> str:
        if not _NAME.fullmatch(self.peek()) or keyword.iskeyword(self.peek()):
            self.expected(f"{what} (a Python name that starts with a letter)")
        return self.take()

    def until(self, closer: str, item: Callable[[], Item]) -> list[Item]:
        items = []
        while not self.accept(closer):
            items.append(item())
            if self.peek() != closer and not self.accept(","):
                self.expected(f"',' or '{closer}'")
        return items

    def schema(self) -> Schema:
        name = self.name("the op's name")
        self.expect("(")
        args: list[Array] = []
        attrs: list[Attribute] = []
        starred = False

        def parameter() -> None:
            nonlocal starred
            if starred:
                attrs.append(self.attribute())
            elif self.accept("*"):
                starred = True
            else:
                args.append(self.argument())

        self.until(")", parameter)
        results = self.results({arg.name: arg for arg in args})
        self.expect("")
        named = any(result.name for result in results)
        if named and not all(result.name for result in results):
            self.fail("name all the results, or none", back=1)
        if not named:
            suffixes = [""] if len(results) == 1 else range(len(results))
            results = [replace(r, name=f"out{suffix}") for r, suffix in zip(results, suffixes)]
        return Schema(name, tuple(args), tuple(attrs), tuple(results), named)

    def argument(self) -> Array:
        name = self.name("an argument's name")
        if not self.accept(":"):
            self.expected("':' and a type after the name, as in `x: T[n]`")
        if self.accept("Key"):
            return Array(name, DTypeSpec("uint32"), (Size(2),), key=True)
        mut = self.accept("mut")
        array = replace(self.array(name), mut=mut)
        if not self.accept("="):
            return array
        if not (array.optional and self.accept("None")):
            self.fail(
                "only an optional array has a default, `| None = None`; attributes follow `*`"
            )
        return replace(array, has_default=True)

    def results(self, args: dict[str, Array]) -> list[Array]:
        if not self.peek():
            return []
        self.expect("->")
        if self.accept("None"):
            return []
        return (
            self.until(")", lambda: self.result(args)) if self.accept("(") else [self.result(args)]
        )

    def result(self, args: dict[str, Array]) -> Array:
        name = ""
        if self.peek(1) == ":":
            name = self.name("a result's name")
            self.take()
        if self.accept("like"):
            if self.peek() not in args or args[self.peek()].key:
                self.expected("the name of an array argument")
            arg = args[self.take()]
            return replace(arg, name=name, like=arg.name, mut=False, has_default=False)
        saved = self.accept("saved")
        array = replace(self.array(name), saved=saved)
        if not self.accept("="):
            return array
        fill = self.literal()
        if not isinstance(fill, int | float):
            self.fail("a result is filled with a number", back=1)
        return replace(array, fill=fill)

    def array(self, name: str) -> Array:
        is_list = self.accept("list")
        if is_list:
            self.expect("[")
        stored = self.storage()
        dtype = self.dtype()
        dims: tuple[Size, ...] | None = ()
        if self.accept("["):
            if self.accept("..."):
                dims = None
                if self.peek() == ",":
                    self.fail(f"`...` stands alone, for the whole array. {_LEADING}", back=1)
                self.expect("]")
            else:
                dims = tuple(self.until("]", self.dimension))
        if is_list:
            self.expect("]")
        optional = self.optional()
        if is_list and optional:
            self.fail("a list of arrays cannot be None, though it may be empty", back=1)
        return Array(name, dtype, dims, optional=optional, is_list=is_list, storage=stored)

    def storage(self) -> Storage | None:
        if self.peek() not in storage.PARTS:
            return None
        stored = Storage(self.take())
        if self.accept("["):
            stored = replace(stored, index=DTypeSpec(self.name("the dtype of the indices")))
            self.expect("]")
        if self.accept("("):
            stored = replace(stored, capacity=self.dimension())
            self.expect(")")
        return stored

    def dtype(self) -> DTypeSpec:
        if self.peek() in ("int", "float", "str"):
            self.fail(
                f"'{self.peek()}' is an attribute's type, and attributes follow `*`. "
                "An array's is T, float32, int32 or the like"
            )
        # These would pass for dtype variables, and mean something else than their writer thinks.
        if self.peek() in _HINTS:
            self.expected("a dtype")
        if self.peek() not in _dtypes.BY_NAME and self.peek().lower() in _dtypes.BY_NAME:
            self.fail(f"the dtype is written {self.peek().lower()}; a capital makes a variable")
        name = self.name("a dtype")
        if name not in _dtypes.TIES:
            return DTypeSpec(name)
        self.expect("[")
        spec = DTypeSpec(self.name("a dtype variable"), tie=name)
        self.expect("]")
        return spec

    def optional(self) -> bool:
        if not self.accept("|"):
            return False
        self.expect("None")
        return True

    def attribute(self) -> Attribute:
        name = self.name("an attribute's name")
        self.expect(":")
        is_list = self.accept("list")
        if is_list:
            self.expect("[")
        if self.peek() not in _KINDS:
            self.expected(f"an attribute's type ({', '.join(_KINDS)}); arrays come before `*`")
        kind = self.take()
        if is_list:
            self.expect("]")
        attr = Attribute(name, kind, optional=self.optional(), is_list=is_list)
        if not self.accept("="):
            return attr
        default = self.until("]", self.literal) if self.accept("[") else self.literal()
        try:
            return replace(attr, default=values.canonical(attr, default))
        except (TypeError, ValueError) as error:
            problem = str(error)
        self.fail(problem, back=1)

    def literal(self) -> Any:
        negative = self.accept("-")
        token = self.peek()
        value: Any
        try:
            if token in _dtypes.BY_NAME:
                value = _dtypes.BY_NAME[token]
            else:
                value = _CONSTANTS[token] if token in _CONSTANTS else ast.literal_eval(token)
            value = -value if negative else value
        except (SyntaxError, TypeError, ValueError):
            value = ...
        if value is ...:
            self.expected("a value")
        self.take()
        return value

    def dimension(self) -> Size:
        self.terms = 0
        return self.size()

    def size(self, level: int = 1) -> Size:
        size = self.term()
        while PRECEDENCE.get(self.peek(), 0) >= level:
            operator = self.take()
            size = Size(operator, (size, self.size(PRECEDENCE[operator] + 1)))
        return size

    def term(self) -> Size:
        self.terms += 1
        if self.terms > _MAX_SIZE_TERMS:
            self.fail(f"a size has at most {_MAX_SIZE_TERMS} terms")
        if self.peek().isascii() and self.peek().isdigit():
            return Size(int(self.take()))
        if self.accept("("):
            size = self.size()
            self.expect(")")
            return size
        name = self.name("a size")
        if name not in ("min", "max"):
            return Size(name)
        self.expect("(")
        operands = self.until(")", self.size)
        if len(operands) != 2:
            self.fail(f"{name} takes two sizes", back=1)
        return Size(name, tuple(operands))
