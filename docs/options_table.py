"""Rewrites the tables in options.md from the options' declaration."""

from pathlib import Path

from paceline.cli.flags import default_of
from paceline.training.options import Options

PAGE = Path(__file__).with_name("options.md")
MARK = "<!-- The tables are written by options_table.py. -->\n"


def page() -> str:
    lines = []
    for subject, names in Options.by_subject().items():
        lines += ["", f"### {subject}", "", "| Option | Default | Meaning |", "|---|---|---|"]
        for name in names:
            field = Options.model_fields[name]
            lines.append(f"| `{name}` | {default_of(field)} | {field.description} |")
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
