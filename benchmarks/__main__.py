"""Runs one benchmark. Progress goes to stderr, and a Markdown report to stdout."""

import argparse
import ast
import contextlib
import importlib
import os
import sys
import tempfile

from benchmarks import ROOT, BenchmarkError
from benchmarks.common import machine


def summaries() -> dict[str, str]:
    """Read and not imported, since each benchmark needs packages that the others do not."""
    files = {file.stem: file for file in ROOT.glob("benchmarks/[a-z]*.py")}
    files["applied"] = ROOT / "benchmarks/applied/__init__.py"
    return {
        name.replace("_", "-"): ast.get_docstring(ast.parse(file.read_bytes())).splitlines()[0]
        for name, file in sorted(files.items())
    }


def chosen_name() -> str:
    known = summaries()
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        usage="%(prog)s NAME [flags]",
        description=__doc__,
        epilog="\n".join(["benchmarks:", *(f"  {name:16}{line}" for name, line in known.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", metavar="NAME", choices=known, help="NAME --help lists its flags")
    return parser.parse_args(sys.argv[1:2]).name


def run(name: str) -> None:
    benchmark = importlib.import_module(f"benchmarks.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=benchmark.__doc__)
    for flag, settings in getattr(benchmark, "FLAGS", []):
        parser.add_argument(flag, **settings)
    flags = parser.parse_args(sys.argv[2:])
    print(f"{machine.describe()}; {machine.library_versions()}\n", flush=True)
    benchmark.main(**vars(flags))


def main() -> None:
    name = chosen_name()
    # MuJoCo and some peers write to the working folder, so that is a temporary one. Child
    # processes must find this package from there.
    paths = filter(None, [ROOT, *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    # An installed package has its bytecode. Without any, every start would compile it anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        try:
            run(name)
        except BenchmarkError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
