"""A policy file whose description asks for far more than the file holds."""

import pytest
from toys import Spot, train

import paceline
from paceline.data.storage import read_tree, write_tree


def test_layers_larger_than_the_parameters_are_refused_before_they_are_built():
    path = train(Spot, steps=1, hidden=4).path / "policy.safetensors"
    tree = read_tree(path, "policy")
    policy = tree["policies"]["agent"]
    whole = policy["blueprint"]
    for key, size in {"hidden": [10**12], "state_size": 10**14, "memory_size": 10**14}.items():
        policy["blueprint"] = whole | {key: size}
        write_tree(path, "policy", tree)
        with pytest.raises(paceline.PacelineError, match="layers are larger than its parameters"):
            paceline.load(path)
