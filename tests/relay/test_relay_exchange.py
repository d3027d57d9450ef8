"""A client that runs the policy itself, and speaks only HTTP."""

import math
import shutil
import subprocess

import numpy as np
import pytest
from gymnasium import spaces
from http_kit import serve_http
from relay_kit import ROOT, metric, recorded, until

import paceline
from paceline.acting.c.packing import HEAD, pack
from paceline.acting.policy import file_of
from paceline.cli import main

ROW = spaces.Box(-9, 9, (2,))
OFFERS = spaces.Dict(candidates=spaces.Sequence(ROW), country=spaces.Discrete(3, start=1))
SAMPLED = {"sample": [1], "log_probability": math.log(0.5)}
STEP = {"observation": [3, 1, 2, 3, 4], "reward": 1, "version": 0, **SAMPLED}
DECISION = {
    "id": "a",
    "observation": [3, 1, 2, 3, 4],
    "side": "candidate",
    "versions": [0, 5, 5, -1],
    "shares": [0.8, 0.1, 0.1, 0],
    **SAMPLED,
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Its traffic stays below what an update needs."""
    out = tmp_path_factory.mktemp("shop") / "run"
    with serve_http(OFFERS, spaces.Discrete(400), out=out, max_message_mb=0.1) as web:
        yield web


def exchange(web, **fields):
    return web.ok("/v1/exchange", **{"client": "c"} | fields)


def version_of(web, side):
    content = web.get("/v1/policy", params={"side": side}).raise_for_status().content
    return int(np.frombuffer(content, HEAD, 1)[0]["version"])


def test_flat_steps_are_recorded_as_sent_and_only_once():
    observations = spaces.Dict(cell=spaces.Discrete(3, start=-1), speed=spaces.Box(-9, 9, (1,)))
    actions = spaces.Tuple([spaces.Box(0, 10, (1,)), spaces.Discrete(2, start=5)])
    sampled = {"observation": [-1, 0.5], "sample": [0.2, 1], "log_probability": -2, "version": 0}
    given = {"observation": [1, 2], "mask": [1, 0], "action": [2.5, 5]}
    final = {"observation": [0, 3]}
    pieces = [
        {"steps": [sampled | {"reward": 1}], "ending": "open", "final": final},
        {"steps": [given | {"reward": 2}], "ending": "terminated", "first_step": 1, "total": 3},
    ]
    with serve_http(observations, actions, out="run") as web:
        for _ in range(2):
            reply = exchange(web, sequence=1, episodes=[p | {"episode": 4} for p in pieces])
        assert reply["intake"] == "taken"
        assert (reply["versions"], reply["shares"]) == ([0, 0, 0, -1], [1, 0, 0, 0])
    first, second = recorded("run")
    assert (first["features"], second["features"]) == ([1, 0, 0, 0.5], [0, 0, 1, 2])
    assert np.allclose([first["flat_action"], second["flat_action"]], [[1, 0.2], [0, -0.5]])
    assert [row["mask"] for row in (first, second)] == [[True, True], [True, False]]
    assert [(row["version"], row["reward"]) for row in (first, second)] == [(0, 1), (-2, 2)]


def test_the_release_is_served_and_a_canary_only_while_it_plays():
    with serve_http(out="run", canary=0.5, token="agent") as web:
        assert web.get("/v1/policy").status_code == 401
        assert web.post("/v1/exchange", json={"client": "c"}).status_code == 401
        web.headers["Authorization"] = "Bearer agent"
        served, stored = web.get("/v1/policy"), file_of(paceline.load("run")).policy_of(None)
        assert served.content == pack(stored.spec, stored.weights).to_bytes()
        unchanged = {"If-None-Match": served.headers["etag"]}
        assert web.get("/v1/policy", headers=unchanged).status_code == 304

        web.server.pause()
        step = {"observation": [0, 0], "reward": 1, "version": 0, **SAMPLED}
        exchange(
            web, sequence=1, episodes=[{"episode": 0, "steps": [step] * 64, "ending": "terminated"}]
        )
        until(lambda: metric(web.server, "policy_version", token="agent") == 1)
        assert exchange(web)["shares"] == [1, 0, 0, 0]
        assert version_of(web, "latest") == version_of(web, "candidate") == 0
        web.server.unpause()
        until(lambda: exchange(web)["versions"] == [0, 1, 1, -1])
        assert exchange(web)["shares"] == [0.5, 0, 0.5, 0]
        assert (version_of(web, "released"), version_of(web, "latest")) == (0, 1)
        web.server.promote()
        assert web.get("/v1/policy", headers=unchanged).status_code == 200
        assert web.get("/v1/policy?side=rule").status_code == 409
        assert web.get("/v1/policy?side=7").status_code == 422


@pytest.mark.skipif(not shutil.which("curl-config"), reason="needs libcurl's headers")
def test_the_example_in_c_plays_until_the_server_has_learned_enough(monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", "secret")
    monkeypatch.setenv("no_proxy", "*")
    assert main(["header"]) == 0
    example = ROOT / "examples/relay/cartpole.c"
    subprocess.run(["cc", "-I.", example, "-o", "cartpole", "-lcurl", "-lm"], check=True)
    with serve_http(spaces.Box(-9, 9, (4,)), spaces.Discrete(2), steps=500, canary=0.5) as web:
        subprocess.run(["./cartpole", f"http://{web.server.http_address}"], check=True)
        assert web.server.wait().history[-1]["TotalEnvInteracts"] >= 500


def test_scores_count_once_and_a_candidate_that_beats_the_rule_is_released():
    with serve_http() as web:
        faulty = {
            "client": "c",
            "has_rule": True,
            "scores": [{"side": "rule", "total": 0, "age": 0}],
        }
        assert web.refusal("/v1/exchange", faulty) == (422, "sequence")
        assert web.server.released_version == 0  # the refused request has not brought its rule
        assert exchange(web, has_rule=True)["versions"][0] == -1
        assert web.get("/v1/policy").status_code == 409
        assert web.refusal("/v1/exchange", {"client": "c"}) == (409, "has_rule")
        lineup = exchange(web, has_rule=True)
        assert lineup["shares"] == [0, 0.1, 0.1, 0.8]
        assert version_of(web, "candidate") == lineup["versions"][1]

        def send(sequence, trial):
            sides = [("candidate", 5), *[("rule", 0)] * 8] * 10
            scores = [{"side": s, "total": t + n % 2, "age": 0} for n, (s, t) in enumerate(sides)]
            exchange(
                web, has_rule=True, sequence=sequence, trial=trial, scores=scores, open_age=None
            )

        for number in range(1, 20):
            send(number, lineup["trial"] + 1)
            send(number, lineup["trial"])
        assert web.server.released_version == -1
        for number in range(20, 40):
            send(number, lineup["trial"])
        assert web.server.released_version == version_of(web, "released") == lineup["versions"][1]


def test_a_decision_made_locally_gets_its_chance_over_all_sides_and_its_reward(shop):
    by_rule = {"side": "rule", "action": [0], "shares": [0, 0.1, 0.1, 0.8], "id": "b"}
    by_rule |= {"observation": [1, 1, 2], "versions": [-1, 5, 5, -1], "chances": [0, 0.25, 0.25, 1]}
    decisions = [DECISION | {"chances": [0.25, None, None, None]}, by_rule, DECISION | {"id": "c"}]
    exchange(shop, sequence=1, decisions=decisions, rewards=[{"id": "a", "reward": 2}])
    first, second, third = map(shop.find, "abc")
    assert first["observation"] == {"candidates": [[1, 2], [3, 4]], "country": 3}
    assert [first[key] for key in ("action", "side", "version", "reward")] == [1, "candidate", 5, 2]
    assert first["probability"] == pytest.approx(0.8 * 0.25 + 0.2 * 0.5)
    assert (second["version"], second["probability"]) == (-1, pytest.approx(0.85))
    assert third["probability"] is None


def episode(step=(), **changes):
    return {
        "episodes": [
            {"episode": 0, "steps": [STEP, STEP | dict(step)], "ending": "terminated"} | changes
        ]
    }


@pytest.mark.parametrize(
    ("fields", "status", "field"),
    [
        (episode({"observation": [3, 1, np.nan]}), 422, "episodes[0].steps[1].observation[2]"),
        (episode({"observation": [4, 1, 2, 3, 4]}), 422, "episodes[0].steps[1]"),
        (episode({"observation": [3, 1, 2, 3]}), 422, "episodes[0].steps[1]"),
        (episode({"observation": [3, 1, 2]}), 422, "episodes[0].steps[1]"),
        (episode({"mask": [1, 0]}), 422, "episodes[0].steps[1]"),
        (episode({"sample": [0.5]}), 422, "episodes[0].steps[1]"),
        (episode({"action": [1]}), 422, "episodes[0].steps[1]"),
        (episode({"log_probability": 0.5}), 422, "episodes[0].steps[1]"),
        (episode({"colour": 1}), 422, "episodes[0].steps[1].colour"),
        (episode(ending="truncated"), 422, "episodes[0]"),
        (episode(ending="open", final={"observation": [0]}), 422, "episodes[0].final"),
        (episode(first_step=3), 422, "episodes[0]"),
        (episode(steps=[STEP] * 40), 413, "body"),
        (episode() | {"sequence": 0}, 422, "sequence"),
        (episode() | {"decisions": [DECISION | {"shares": [1, 0, 0, 0]}]}, 422, "decisions[0]"),
        ({"decisions": [DECISION | {"side": "rule"}]}, 422, "decisions[0]"),
        ({"decisions": [DECISION | {"id": "a\nb"}]}, 422, "decisions[0]"),
        ({"rewards": [{"id": "\0", "reward": 1}]}, 422, "rewards[0]"),
    ],
)
def test_a_faulty_request_names_its_field_and_stores_nothing(shop, fields, status, field):
    body = {"client": "faulty", "sequence": 1} | fields
    assert shop.refusal("/v1/exchange", body) == (status, field)
    assert metric(shop.server, "steps_received_total") <= 1  # a decision of another test
