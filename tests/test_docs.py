import re
import runpy
from pathlib import Path

import pytest

import paceline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Code that needs a server or a cluster is marked `py`, and has tests of its own."""
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_on_each_page_runs_and_leaves_a_policy(page):
    names = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(code, names)
    assert list(Path("runs").glob("*/policy.safetensors"))


def test_the_sample_file_of_options_trains():
    Path("sample.toml").write_text(blocks(ROOT / "docs/options.md", "toml")[0])
    assert len(paceline.train(config="sample.toml", steps=1, quiet=True).history) == 1


@pytest.mark.parametrize("script", ["docs/options_table.py", "docs/api_reference.py"])
def test_each_generated_page_is_current(script):
    written = runpy.run_path(str(ROOT / script))
    assert written["PAGE"].read_text(encoding="utf-8") == written["page"](), f"run python {script}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_architecture_names_only_files_and_code_that_exist():
    package = ROOT / "src/paceline"
    files = [path.relative_to(ROOT).as_posix() for path in (package, *package.rglob("*"))]
    for folder in (ROOT / "tests", ROOT / "benchmarks/applied"):
        files += [path.relative_to(ROOT).as_posix() for path in (folder, *folder.rglob("*"))]
    words = {
        word
        for path in package.rglob("*.py")
        for word in re.findall(r"\w+", path.read_text(encoding="utf-8"))
    }
    prose = re.sub(
        r"```.*?```",
        "",
        (ROOT / "docs/architecture.md").read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    missing = []
    for name in re.findall(r"`([^`]+)`", prose):
        if re.fullmatch(r"\w[\w/]*(\.py|/)", name):
            if not any(f"/{file}".endswith(f"/{name.rstrip('/')}") for file in files):
                missing.append(name)
        elif re.fullmatch(r"[A-Z][\w.]*|[a-z]+_\w+", name) and set(name.split(".")) - words:
            missing.append(name)
    assert not missing
