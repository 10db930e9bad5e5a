"""Turns a request for a library into compiler commands."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

from jax_ops._base.errors import BuildError
from jax_ops._build import headers, host, zig
from jax_ops._build.cpu import cpu_identity
from jax_ops._build.cuda import Nvcc, named_host_compiler, plain_folder, plain_temporary_folder
from jax_ops._build.folders import include_dir
from jax_ops._build.process import Command, Deadline, NoCompilerError, run

Words = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# Case counts only where it tells C from C++.
_LANGUAGES = dict.fromkeys((".cc", ".cpp", ".cxx", ".c++", ".C"), "c++") | {".cu": "cu", ".c": "c"}

# Variables that change what a compiler reads or writes.
_ENVIRONMENT = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "LD_RUN_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "SDKROOT",
    "MACOSX_DEPLOYMENT_TARGET",
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
)


class Recipe:
    """The checked arguments of a build. Making it, and its `key`, start no process."""

    def __init__(
        self,
        sources: Words,
        cflags: Words,
        cuda_cflags: Words,
        ldflags: Words,
        include_dirs: Words,
        cuda: bool,
        freestanding: bool = False,
    ) -> None:
        self.sources = list(dict.fromkeys(map(_source, _words("sources", sources))))
        if not self.sources:
            raise ValueError("sources is empty. Name at least one C++ or CUDA file.")
        cflags, ldflags = _words("cflags", cflags), _words("ldflags", ldflags)
        cuda_cflags = _words("cuda_cflags", cuda_cflags)
        folders = [Path(folder).absolute() for folder in _words("include_dirs", include_dirs)]

        self._nvcc_languages = ("cu", "c++") if cuda else ("cu",)
        needs_nvcc = any(_language(source) in self._nvcc_languages for source in self.sources)
        self._compiler = (needs_nvcc and named_host_compiler(cuda_cflags)) or host.find_compiler()
        is_zig = zig.is_zig(self._compiler)
        if needs_nvcc and is_zig:
            raise NoCompilerError(
                "nvcc needs the system's GCC or Clang beside it, and cannot use zig. Install one "
                "(`apt install g++`), or set JAX_OPS_CUDA=0 to build C++ sources for the CPU alone."
            )
        includes = [f"-I{folder}" for folder in (*folders, include_dir())]
        self._flags = host.compile_flags(self._compiler, [*includes, *cflags])
        self._ldflags = host.link_flags(self._compiler, [*cflags, *ldflags])
        self._ldflags += ldflags + host.run_path_flags(ldflags)
        self.needs_zigs_runtimes = is_zig and not freestanding
        if self.needs_zigs_runtimes:
            self._ldflags += zig.runtime_flags([*cflags, *ldflags])
        elif is_zig:
            self._flags += zig.WITHOUT_RUNTIMES
        self._nvcc = None
        if needs_nvcc:
            flags = [*host.CXX_FLAGS, *self._flags]
            self._nvcc = Nvcc.configure(self._compiler, flags, cuda_cflags)
        self._user_flags = [*cflags, *(cuda_cflags if self._nvcc else ()), *ldflags]

    def key(self) -> list[object]:
        """All that decides the result, bar the contents of files."""
        key: list[object] = [
            [str(source) for source in self.sources],
            [host.CXX_FLAGS, self._flags, self._ldflags],
            host.program_identity(self._compiler),
            cpu_identity(),
            [os.environ.get(variable) for variable in _ENVIRONMENT],
        ]
        if self._nvcc:
            programs = host.program_identity([self._nvcc.program])
            key += [self._nvcc_languages, astuple(self._nvcc), programs]
        return key

    def named_files(self) -> set[str]:
        """Files that flags name, such as objects and libraries to link."""
        return host.named_files(self._user_flags)

    def make(self, library: Path, verbose: bool, deadline: Deadline) -> set[str]:
        """Builds `library` in its own empty folder, and returns the files the compilers read."""
        work = self._work_folder(library.parent)
        units = {source: _new(work / f"unit{index}") for index, source in enumerate(self.sources)}
        try:
            self._compile_and_link(units, library, verbose, deadline)
        except BuildError as error:
            if advice := host.old_gcc_advice(self._compiler, work, deadline):
                raise NoCompilerError(f"{advice}\n\n{error}") from None
            raise

        depfiles = [list(folder.glob("*.d")) for folder in units.values()]
        if not (library.is_file() and all(depfiles)):
            raise BuildError(
                f"{self._compiler[0]} ran without writing a library and its dependency file. Set "
                "CXX to GCC or Clang, and leave -o, -c, -E and -M options out of the flags."
            )
        read = {file for paths in depfiles for path in paths for file in headers.read_depfile(path)}
        return {file for file in read if not file.startswith(str(work))}

    def search(self, read: set[str], scratch: Path, deadline: Deadline) -> headers.Search:
        """Where the compilers may have looked for a header, in a build that read `read`."""
        work = self._work_folder(scratch)
        commands: list[Command] = []
        for suffix, language in {s.suffix: _language(s) for s in self.sources}.items():
            folder = _new(work / f"search{len(commands)}")
            (empty := folder / f"empty{suffix}").touch()
            option = "-Xcompiler=-v" if language in self._nvcc_languages else "-v"
            commands.append(self._preprocess(empty, folder, option))
        folders = set().union(*map(headers.search_folders, run(commands, deadline=deadline)))
        found = headers.search(read, folders, self._user_flags)
        # These are first looked for in the working folder.
        for option in ("-include", "-imacros"):
            found.places.update(host.option_values(self._user_flags, option))
        return found

    def preprocessed(self, deadline: Deadline) -> list[str]:
        """A digest of each source, as the preprocessor gives it now."""
        with tempfile.TemporaryDirectory(dir=plain_temporary_folder()) as work:
            units = [_new(Path(work, f"unit{index}")) for index in range(len(self.sources))]
            run(list(map(self._preprocess, self.sources, units)), deadline=deadline)
            texts = [(folder / "unit.i").read_bytes() for folder in units]
        return [hashlib.sha256(t.replace(os.fsencode(work), b"")).hexdigest() for t in texts]

    def _compile_and_link(
        self, units: dict[Path, Path], library: Path, verbose: bool, deadline: Deadline
    ) -> None:
        output = ["-o", str(library), *self._ldflags]
        link = [*self._compiler, *self._flags, *(str(f / "unit.o") for f in units.values())]
        links_apart = self._nvcc or self.needs_zigs_runtimes

        if len(units) == 1 and not links_apart and host.FAST_MATH.isdisjoint(link + output):
            ((source, folder),) = units.items()
            words = [*self._host_words(source, folder), "-x", "none", *output]
            run([Command(f"build {source}", words, folder)], verbose, deadline)
            return
        run([self._compile(source, folder) for source, folder in units.items()], verbose, deadline)
        work = self._work_folder(library.parent)
        link += output + (self._nvcc.runtime_flags(work, deadline) if self._nvcc else [])
        words = [word for word in link if word not in host.FAST_MATH]
        names = ", ".join(source.name for source in units)
        run([Command(f"link {names}", words, work)], verbose, deadline)

    def _work_folder(self, scratch: Path) -> Path:
        return plain_folder(scratch) if self._nvcc else scratch

    def _preprocess(self, source: Path, folder: Path, *options: str) -> Command:
        if self._nvcc and _language(source) in self._nvcc_languages:
            words = self._nvcc.preprocessor(source, folder)
        else:
            words = [*self._host_words(source, folder), "-E"]
        words += [*options, "-o", str(folder / "unit.i")]
        return Command(f"preprocess {source}", words, folder)

    def _compile(self, source: Path, folder: Path) -> Command:
        if self._nvcc and _language(source) in self._nvcc_languages:
            return self._nvcc.command(source, folder)
        words = [*self._host_words(source, folder), "-c", "-o", str(folder / "unit.o")]
        return Command(f"compile {source}", words, folder)

    def _host_words(self, source: Path, folder: Path) -> list[str]:
        flags = [*host.CXX_FLAGS, *self._flags]
        if _language(source) == "c":
            flags = [f for f in self._flags if not f.startswith(("-std=c++", "-std=gnu++"))]
        depfile = ["-MD", "-MT", "unit", "-MF", str(folder / "unit.d")]
        return [*self._compiler, *flags, *depfile, "-x", _language(source), str(source)]


def _new(folder: Path) -> Path:
    folder.mkdir()
    return folder


def _words(argument: str, value: Words) -> list[str]:
    """A list of strings. A lone string or path is one item."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"{argument} must hold strings or paths, but it has {item!r}.")
        words.append(os.fspath(item))
    return [_expand_home(word) for word in words if word]


def _expand_home(word: str) -> str:
    """`~/x`, alone or after -I or -L, as the path that it stands for."""
    return re.sub(r"^(-[IL])?(~.*)", lambda m: (m[1] or "") + os.path.expanduser(m[2]), word)


def _language(source: Path) -> str:
    return _LANGUAGES.get(source.suffix) or _LANGUAGES.get(source.suffix.lower(), "")


def _source(name: str) -> Path:
    path = Path(name).absolute()
    if not path.exists():
        raise FileNotFoundError(f"There is no source file {path}.")
    if path.is_dir():
        raise BuildError(f"{path} is a folder. Name the source files in it.")
    if not _language(path):
        raise BuildError(
            f"Cannot compile {path}: a source's suffix must be one of {', '.join(_LANGUAGES)}. "
            "Headers are found through include_dirs; objects and libraries go in ldflags."
        )
    return path
