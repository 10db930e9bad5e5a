"""Names a Python function by what it computes: its code, and the values that it can reach.

Those are its defaults, its attributes, its closure and the globals that it names, and so on through
the user's own functions, classes and modules. Other installed packages count by name, as system
headers do.
"""

import ast
import ctypes
import dis
import gc
import hashlib
import linecache
import os
import sys
import sysconfig
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import jax
import numpy as np

from jax_ops._core.op import Op
from jax_ops._native.registry import Origin, digest

# Past these, the function is known only to the process that defined it.
_MOST_VALUES, _MOST_FUNCTIONS, _MOST_BYTES = 200_000, 2_000, 1 << 31
_OURS = __name__.partition(".")[0]

_Definitions = Mapping[CodeType, Sequence[ast.FunctionDef | ast.Lambda]]

_serials: Counter[str] = Counter()


def library_name(function: object) -> str:
    return f"@jax_ops.op {getattr(function, '__qualname__', type(function).__qualname__)}"


def origin(library: str, function: object, batched: bool) -> Origin:
    """The caller holds a lock."""
    meaning = _meaning(function, batched) or (os.urandom(16).hex(),)
    # Equal functions may come to read other values, so each op has a build of its own.
    _serials[meaning[0]] += 1
    return Origin(library, digest(meaning[0], _serials[meaning[0]]), meaning)


def _meaning(function: object, batched: bool) -> tuple[str, ...]:
    """Empty past the limits."""
    parts: list[object] = []
    files: list[str] = []  # One for each function.
    for part in _parts(function):
        parts.append(part)
        files += [part.co_filename] if isinstance(part, CodeType) else []
        if len(parts) > _MOST_VALUES or len(files) > _MOST_FUNCTIONS:
            return ()
    known = {file: _definitions("".join(linecache.getlines(file))) for file in set(files)}
    # Source text is the same under each version of Python, and bytecode needs no file.
    by_code, by_text = (hashlib.sha256(bytes([batched])) for _ in range(2))
    for part in parts:
        code = _bytecode(part)
        text = isinstance(part, CodeType) and _text(part, known[part.co_filename])
        by_code.update(ascii(code).encode())
        by_text.update(ascii(text or code).encode())
    return tuple(dict.fromkeys(hashed.hexdigest()[:32] for hashed in (by_code, by_text)))


def _parts(function: object) -> Iterator[object]:
    """Plain values and code objects, in an order that every process finds again."""
    pending, seen = [function], dict[int, int]()
    home = (getattr(function, "__module__", None) or "").partition(".")[0]
    for value in pending:
        if isinstance(value, int):
            yield type(value).__name__, hex(value)
        elif isinstance(value, float | complex | str | bytes | CodeType | np.generic | None):
            yield value
        elif id(value) in seen and not isinstance(value, tuple | frozenset):
            yield "again", seen[id(value)]
        else:
            seen.setdefault(id(value), len(seen))
            inner = _contents(value, home)
            yield type(value).__name__, len(inner)
            pending += inner


def _contents(value: object, home: str) -> list[object]:
    if isinstance(value, FunctionType):
        return _of_function(value, home)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, np.ufunc):
        # Only the collector can see the function that np.frompyfunc wraps.
        return [value.__name__, *filter(callable, gc.get_referents(value))]
    if isinstance(value, type):
        # A class that `exec` made may claim to be one of the builtins.
        is_made = value.__module__ == "builtins" and "__module__" in vars(value)
        if _is_foreign(value.__module__, home) and not is_made:
            return [value.__qualname__]
        own = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        return [value.__bases__, own]
    if isinstance(value, np.ma.MaskedArray):
        return [value.data, value.mask]
    if isinstance(value, np.ndarray | jax.Array):
        with suppress(TypeError, RuntimeError):  # A key, a tracer, or an array that was deleted.
            if value.size * value.dtype.itemsize > _MOST_BYTES:
                return [os.urandom(16)]
            array = np.asarray(value)
            if array.dtype.hasobject:
                return [array.tolist()]
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            return [array.shape, str(array.dtype), hashlib.sha256(data).digest()]
    if isinstance(value, ctypes.CDLL):
        path = Path(value._name or "")
        return [hashlib.sha256(path.read_bytes()).digest() if path.is_file() else path.name]
    if isinstance(value, Op):
        return [value.schema]  # A function cannot call one.
    if type(value) in (tuple, list) and isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if type(value) is dict:
        return [x for item in list(value.items()) for x in item]
    # What pickling would store, and for a wrapper such as functools.cache, what it wraps.
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:
        return [type(value), attributes["__wrapped__"]]
    try:
        with warnings.catch_warnings(action="ignore"):
            reduced = value.__reduce_ex__(4)
    except Exception:  # Each class has its own way to refuse.
        return [type(value), dict(attributes)]
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _of_function(function: FunctionType, home: str) -> list[object]:
    found: list[object] = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            found.append(cell.cell_contents)
    if _is_foreign(function.__globals__.get("__name__"), home):
        return [function.__qualname__, function.__globals__["__name__"], *found]
    steps = list(_steps(function.__code__))
    called = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    if called & {"globals", "eval", "exec"} and not _is_installed(function.__code__.co_filename):
        return [os.urandom(16)]  # Its code does not tell what it reads.
    named = {name for code in _nested(function.__code__) for name in code.co_names}
    if called & {"getattr", "vars"}:
        texts = [*(step.argval for step in steps if step.opname == "LOAD_CONST"), *found]
        named.update(text for text in texts if isinstance(text, str))
    names = sorted(named)
    scopes: list[Mapping[str, object]] = [function.__globals__]
    # Of a module among these, the loop adds what the code names.
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values = [*found, *defaults, *_imported_sources(function.__code__)]
    for scope in scopes:
        values += [scope[name] for name in names if name in scope]
        for module in values:
            is_own = isinstance(module, ModuleType) and not _is_foreign(module.__name__, home)
            if is_own and not any(vars(module) is known for known in scopes):
                scopes.append(vars(module))
    attributes = {k: v for k, v in vars(function).items() if not k.startswith("__")}
    return [function.__code__, list(function.__kwdefaults__ or ()), attributes, *values]


def _imported_sources(code: CodeType) -> Iterator[bytes]:
    """A module that the function imports itself may not be loaded yet, so its file counts."""
    for step in _steps(code):
        folders = sys.path
        for part in step.argval.split(".") if step.opname == "IMPORT_NAME" else ():
            if not (spec := PathFinder.find_spec(part, folders)):
                break
            if spec.origin and os.path.isfile(spec.origin) and not _is_installed(spec.origin):
                yield Path(spec.origin).read_bytes()
            folders = list(spec.submodule_search_locations or ())


def _is_installed(file: str) -> bool:
    if file.startswith(sysconfig.get_path("stdlib")) or "-packages" + os.sep in file:
        return True
    # `pip install --target` puts packages anywhere, even beside the user's own modules.
    path = Path(file)
    return any(
        path.relative_to(folder).as_posix() in _recorded(folder)
        for folder in map(Path.absolute, map(Path, sys.path))
        if path.is_relative_to(folder)
    )


@cache
def _recorded(folder: Path) -> set[str]:
    records = (path.read_text("utf-8") for path in folder.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0] for record in records for line in record.splitlines()}


def _is_foreign(name: str | None, home: str) -> bool:
    """Whether a module is installed, and outside the package `home`."""
    module = sys.modules.get(name or "")
    if module is None or module.__name__.partition(".")[0] in ("__main__", home):
        return False
    is_built_in = module.__name__.partition(".")[0] in (_OURS, *sys.builtin_module_names)
    return is_built_in or _is_installed(getattr(module, "__file__", None) or "")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    return (step for inner in _nested(code) for step in dis.get_instructions(inner))


def _bytecode(value: object) -> object:
    if isinstance(value, CodeType):
        arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        return value.co_code, value.co_names, arguments, list(map(_bytecode, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _text(code: CodeType, definitions: _Definitions) -> str | None:
    """The function's source without its layout, if its file still holds that."""
    if len(nodes := definitions.get(code, ())) != 1:
        return None
    body = nodes[0].body if isinstance(nodes[0].body, list) else [nodes[0].body]
    with suppress(ValueError):  # Python 3.11 cannot write every f-string that it reads.
        return "\n".join(map(ast.unparse, [nodes[0].args, *body]))
    return None


@lru_cache(maxsize=8)
def _definitions(source: str) -> _Definitions:
    """For each code object that a file compiles to, the functions that start on its line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    lines = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            lines[[*getattr(node, "decorator_list", ()), node][0].lineno].append(node)
    return {code: lines[code.co_firstlineno] for code in _nested(module)}
