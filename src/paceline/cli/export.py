"""`paceline export`."""

from pathlib import Path
from typing import Any

from paceline.cli.flags import add_command
from paceline.runs.policies import load
from paceline.runtime.paths import user_path


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "export RUN", _export, "Write a policy as one ONNX file.")
    parser.add_argument("run", metavar="RUN", type=user_path, help="a run folder or a policy file")
    parser.add_argument("--out", type=user_path, help="by default, .onnx beside the policy file")
    parser.add_argument("--agent", help="whose policy, where there are several")
    parser.add_argument("--model", help="your own model, as module:name, if the policy has one")


def _export(
    run: Path, out: Path | None = None, agent: str | None = None, model: str | None = None
) -> None:
    policy = load(run, model=model)
    out = out or (run / "policy.onnx" if run.is_dir() else run.with_suffix(".onnx"))
    policy.export_onnx(out, agent)
    print(f"Wrote {out}")
