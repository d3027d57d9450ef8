"""A policy file whose description asks for far more than the file holds."""

import pytest
from toys import Spot, train

import paceline
from paceline.data.storage import read_tree, write_tree


def test_layers_larger_than_the_parameters_are_refused_before_they_are_built():
    path = train(Spot, model="cnn", steps=1, hidden=4).path / "policy.safetensors"
    tree = read_tree(path, "policy")
    policy = tree["policies"]["agent"]
    # As in older files, there is no table of layers that would show the mismatch by itself.
    tables = ("layers", "distribution_parameters")
    whole = {key: value for key, value in policy["blueprint"].items() if key not in tables}
    for key, size, reason in [
        ("hidden", [10**12], "layers are larger than its parameters"),
        ("state_size", 10**14, "layers are larger than its parameters"),
        ("memory_size", 10**14, "recurrent state does not fit its layers"),
    ]:
        policy["blueprint"] = whole | {key: size}
        write_tree(path, "policy", tree)
        with pytest.raises(paceline.PacelineError, match=reason):
            paceline.load(path)
