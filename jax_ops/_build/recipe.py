"""Turns a request for a library into compiler commands."""

import os
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

from jax_ops._base.errors import BuildError
from jax_ops._build import host
from jax_ops._build.cpu import cpu_identity
from jax_ops._build.cuda import Nvcc, named_host_compiler, plain_folder
from jax_ops._build.folders import include_dir
from jax_ops._build.process import Command, run

Words = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_CXX_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++", ".C")
_SUFFIXES = (*_CXX_SUFFIXES, ".cu", ".c")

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
    """The checked arguments of a build. Only `make` starts a process."""

    def __init__(
        self,
        sources: Words,
        cflags: Words,
        cuda_cflags: Words,
        ldflags: Words,
        include_dirs: Words,
        cuda: bool,
    ) -> None:
        self.sources = list(dict.fromkeys(map(_source, _words("sources", sources))))
        if not self.sources:
            raise ValueError("sources is empty. Name at least one C++ or CUDA file.")
        cflags, ldflags = _words("cflags", cflags), _words("ldflags", ldflags)
        cuda_cflags = _words("cuda_cflags", cuda_cflags)
        folders = [Path(folder).absolute() for folder in _words("include_dirs", include_dirs)]

        self._cuda_suffixes = (".cu", *_CXX_SUFFIXES) if cuda else (".cu",)
        needs_nvcc = any(source.suffix in self._cuda_suffixes for source in self.sources)
        self._compiler = (needs_nvcc and named_host_compiler(cuda_cflags)) or host.find_compiler()
        self._flags = host.default_flags(self._compiler, cflags)
        self._flags += [f"-I{folder}" for folder in (*folders, include_dir())] + cflags
        self._ldflags = host.link_flags([*self._compiler, *cflags, *ldflags])
        self._ldflags += ldflags + host.run_path_flags(ldflags)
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
            key += [self._cuda_suffixes, astuple(self._nvcc), programs]
        return key

    def other_inputs(self, headers: Iterable[str]) -> set[str]:
        """Files that flags name, and paths where a new file would hide one of `headers`."""
        searched = host.option_values([*self._flags, *self._user_flags], "-I")
        searched += [str(source.parent) for source in self.sources]
        folders = {os.path.join(folder, "") for folder in searched}
        names = {h.removeprefix(f) for h in headers for f in folders if h.startswith(f)}
        rivals = {folder + name for folder in folders for name in names}
        return rivals | host.named_files(self._user_flags)

    def make(self, library: Path, verbose: bool) -> set[str]:
        """Builds `library` in its own empty folder, and returns the files the compilers read."""
        work = plain_folder(library.parent) if self._nvcc else library.parent
        units = {source: work / f"unit{index}" for index, source in enumerate(self.sources)}
        for folder in units.values():
            folder.mkdir()
        output = ["-o", str(library), *self._ldflags]
        link = [*self._compiler, *self._flags, *(str(f / "unit.o") for f in units.values())]

        if len(units) == 1 and not self._nvcc and host.FAST_MATH.isdisjoint(link + output):
            ((source, folder),) = units.items()
            words = [*self._host_words(source, folder), "-x", "none", *output]
            run([Command(f"build {source}", words, folder)], verbose)
        else:
            run([self._compile(source, folder) for source, folder in units.items()], verbose)
            link += output + (self._nvcc.runtime_flags(work) if self._nvcc else [])
            words = [word for word in link if word not in host.FAST_MATH]
            names = ", ".join(source.name for source in units)
            run([Command(f"link {names}", words, work)], verbose)

        depfiles = [list(folder.glob("*.d")) for folder in units.values()]
        if not (library.is_file() and all(depfiles)):
            raise BuildError(
                f"{self._compiler[0]} ran without writing a library and its dependency file. Set "
                "CXX to GCC or Clang, and leave -o, -c, -E and -M options out of the flags."
            )
        read = {file for paths in depfiles for path in paths for file in host.read_depfile(path)}
        return {file for file in read if not file.startswith(str(work))}

    def _compile(self, source: Path, folder: Path) -> Command:
        if self._nvcc and source.suffix in self._cuda_suffixes:
            return self._nvcc.command(source, folder)
        words = [*self._host_words(source, folder), "-c", "-o", str(folder / "unit.o")]
        return Command(f"compile {source}", words, folder)

    def _host_words(self, source: Path, folder: Path) -> list[str]:
        flags = [*host.CXX_FLAGS, *self._flags]
        if source.suffix == ".c":
            flags = [f for f in self._flags if not f.startswith(("-std=c++", "-std=gnu++"))]
            flags += ["-x", "c"]
        depfile = ["-MD", "-MT", "unit", "-MF", str(folder / "unit.d")]
        return [*self._compiler, *flags, *depfile, str(source)]


def _words(argument: str, value: Words) -> list[str]:
    """A list of strings. A lone string or path is one item."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"{argument} must hold strings or paths, but it has {item!r}.")
        words.append(os.fspath(item))
    return [word for word in words if word]


def _source(name: str) -> Path:
    path = Path(name).absolute()
    if not path.exists():
        raise FileNotFoundError(f"There is no source file {path}.")
    if path.is_dir():
        raise BuildError(f"{path} is a folder. Name the source files in it.")
    if path.suffix not in _SUFFIXES:
        raise BuildError(
            f"Cannot compile {path}: a source's suffix must be one of {', '.join(_SUFFIXES)}. "
            "Headers are found through include_dirs; objects and libraries go in ldflags."
        )
    return path
