"""Runs the benchmarks: `python -m benchmarks [SUITE ...] [--write]`."""

import argparse
import fnmatch
import importlib
import pkgutil
import subprocess
import sys

from benchmarks import index, machine, report, suites

# The other suites have peers that run on a CPU, or measure the host.
ON_A_GPU = ["rows", "row_limits", "gpt"]


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"a name, or a pattern such as 'kernel_*', of: {', '.join(names)}",
    )
    parser.add_argument("--write", action="store_true", help="write docs/benchmarks/SUITE.md")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.suites if not fnmatch.filter(names, pattern)]:
        parser.error(f"no suite is named {', '.join(unknown)}; there are {', '.join(names)}")
    patterns = options.suites or (ON_A_GPU if machine.on_gpu() else names)
    chosen = [name for pattern in patterns for name in fnmatch.filter(names, pattern)]
    failed = []
    for name in chosen:
        if len(chosen) > 1:
            # No suite inherits the heap or the thread pools that another leaves.
            command = [sys.executable, "-m", "benchmarks", name, *["--write"] * options.write]
            if subprocess.run(command, check=False).returncode:
                failed.append(name)
            continue
        suite = importlib.import_module(f"{suites.__name__}.{name}")
        rows = []
        for row in suite.run():
            print(report.line(row), flush=True)
            rows.append(row)
        if options.write:
            report.write(name, suite.__doc__ or name, rows)
            index.write()
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
