import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_each_example_runs_and_learns(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    output = capsys.readouterr().out
    assert float(output.rpartition("Mean return: ")[2]) > 100  # a random policy gets 22
    assert ("'ReturnToGo/1'" in output) == (example.stem == "plain_policy_gradient")
