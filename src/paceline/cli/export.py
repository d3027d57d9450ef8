"""The commands that write a file: `export`, `header` and `report`."""

import sys
from pathlib import Path

from paceline.acting.c.header import export_c, runtime_source, vectors_path
from paceline.acting.c.packing import pack
from paceline.cli.flags import Commands, add_command
from paceline.data.storage import write_atomically
from paceline.runs.policies import load, read_policy
from paceline.runs.report import report
from paceline.runtime.paths import user_path

_SUFFIXES = {"onnx": ".onnx", "c": ".h", "bin": ".bin"}


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "export RUN", _export, "Write a policy as one file: ONNX or C.")
    parser.add_argument("run", metavar="RUN", type=user_path, help="a run folder or a policy file")
    parser.add_argument("--out", type=user_path, help="by default, beside the policy file")
    parser.add_argument(
        "--format",
        choices=_SUFFIXES,
        help="c is a header with the policy in it, and bin is for paceline_load "
        "(default: by the suffix of --out, or else onnx)",
    )
    parser.add_argument("--agent", help="whose policy, where there are several")
    parser.add_argument("--model", help="your own model, as module:name, if the policy has one")

    parser = add_command(commands, "header", _header, "Write paceline.h, the runtime for C.")
    parser.add_argument("--out", type=user_path, default="paceline.h", help="(default: paceline.h)")

    parser = add_command(commands, "report RUN...", _report, "Compare runs on one HTML page.")
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", type=user_path, help="or a folder of runs"
    )
    parser.add_argument(
        "--out", type=user_path, default="report.html", help="(default: report.html)"
    )
    parser.add_argument("--model", help="your own model, as module:name, if the runs have one")


def _export(
    run: Path,
    out: Path | None = None,
    format: str | None = None,
    agent: str | None = None,
    model: str | None = None,
) -> None:
    by_suffix = {suffix: name for name, suffix in _SUFFIXES.items()}
    format = format or by_suffix.get(out.suffix if out else "", "onnx")
    out = out or (run / "policy" if run.is_dir() else run).with_suffix(_SUFFIXES[format])
    if format == "onnx":
        load(run, model=model).export_onnx(out, agent)
        print(f"Wrote {out}")
        return
    # C refuses a policy with the user's own model, and that must not depend on naming the model.
    policy = read_policy(run, model or object).policy_of(agent)
    if format == "c":
        export_c(policy, out)
        print(f"Wrote {out}, and test vectors in {vectors_path(out)}")
    else:
        write_atomically(out, pack(policy.spec, policy.weights).to_bytes())
        print(f"Wrote {out}")


def _header(out: Path) -> None:
    write_atomically(out, runtime_source().encode("ascii"))
    print(f"Wrote {out}")


def _report(runs: list[Path], out: Path, model: str | None = None) -> None:
    result = report(runs, out=out, model=model)
    for fault in result.faults:
        print(fault, file=sys.stderr)
    print(result)
    print(f"Wrote {out}")
