"""Decisions by id over HTTP, and who may ask for them."""

import base64
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import jsonschema
import numpy as np
import pytest
from gymnasium import spaces
from http_kit import serve_http
from hypothesis import given
from hypothesis import strategies as st
from relay_kit import ACTIONS, OBSERVATIONS, metric, serve, until

import paceline
from paceline import PacelineError
from paceline.cli import main
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.transport.access import Access
from paceline.relay.server.transport.http import port
from paceline.relay.server.transport.http.guard import Guard, no_refusals

ROW = spaces.Box(-9, 9, (2,))
OFFERS = spaces.Dict(
    {"user": ROW, "country": spaces.Discrete(3, start=1), "candidates": spaces.Sequence(ROW)}
)
VISIT = {"user": [0.1, 2], "country": 3, "candidates": [[1, 2], [3, 4.5], [5, 6]]}
DECIDE = {"id": "a", "observation": VISIT}
JSON = {"Content-Type": "application/json"}
AGENT, ADMIN = ({"Authorization": f"Bearer {token}"} for token in ("agent", "boss"))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A server with no token. Its traffic stays below what an update needs."""
    options = {"guardrails": {"error": 0.1}, "max_message_mb": 0.5, "http_hosts": "Proxy.test"}
    out = tmp_path_factory.mktemp("shop") / "run"
    with serve_http(OFFERS, spaces.Discrete(4), out=out, **options) as web:
        yield web


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    out = tmp_path_factory.mktemp("locked") / "run"
    with serve_http(out=out, token="agent", admin_token="boss") as web:
        yield web


def test_a_decision_and_its_reward_can_be_looked_up_as_they_were_sent(shop):
    id_ = "a/b?c=%41 <é>"
    answer = shop.ok("/v1/decide", id=id_, observation=VISIT, mask=[1, False, True])
    assert answer["action"] in (0, 2)
    assert answer["probability"] == pytest.approx(0.5, abs=0.05)
    assert shop.find(id_).items() >= {**answer, "reward": None, "state": "waiting"}.items()
    shop.ok("/v1/reward", id=id_, reward=2.5, metrics={"error": 1})
    found = shop.find(id_)
    assert found["observation"] == VISIT | {"candidates": [[1, 2], [0, 0], [5, 6]]}
    assert (found["mask"], found["reward"], found["metrics"]) == ([1, 0, 1], 2.5, {"error": 1})
    assert shop.get("/v1/decisions/never").status_code == 404


def test_repeats_get_one_answer_and_another_decision_under_the_id_is_refused():
    with serve_http() as web, ThreadPoolExecutor(8) as threads:
        ids = [str(number // 8) for number in range(160)]
        answers = list(threads.map(lambda i: web.ok("/v1/decide", id=i, observation=[0, 1]), ids))
        assert all(answer == answers[8 * int(i)] for i, answer in zip(ids, answers, strict=True))
        assert len({answer["action"] for answer in answers}) > 1
        assert metric(web.server, "decisions_total") == 20
        assert metric(web.server, "decisions_repeated_total") == 140
        assert web.refusal("/v1/decide", {"id": "0", "observation": [1, 1]}) == (409, "id")
        assert metric(web.server, "decisions_conflicting_total") == 2
        for _ in range(3):
            web.ok("/v1/reward", id="1", reward=1)
        assert metric(web.server, "faulty_rewards_total", reason="repeated") == 2


def test_a_sound_rule_action_makes_the_rule_the_release():
    with serve_http() as web:
        forbidden = {"id": "a", "observation": [0, 0], "mask": [1, 1, 0], "rule_action": 2}
        assert web.refusal("/v1/decide", forbidden) == (422, "rule_action")
        assert web.server.released_version == 0
        answers = [
            web.ok("/v1/decide", id=str(i), observation=[0, 0], rule_action=2) for i in range(40)
        ]
        assert web.server.released_version == -1
        by_rule = [answer for answer in answers if answer["side"] == "rule"]
        assert {(answer["action"], answer["version"]) for answer in by_rule} == {(2, -1)}
        assert by_rule[0]["probability"] == pytest.approx(0.8 + 0.2 / 3, abs=0.01)
        assert web.refusal("/v1/decide", forbidden) == (422, "rule_action")
        without = {"id": "b", "observation": [0, 0]}
        assert web.refusal("/v1/decide", without) == (422, "rule_action")


def test_recorded_decisions_are_stored_all_or_none(shop):
    first = {"id": "own", "observation": VISIT, "action": 1, "probability": 0.25}
    absent = {"id": "own 2", "observation": VISIT, "action": 3}
    assert shop.refusal("/v1/record", [first, absent]) == (422, "[1].action")
    assert shop.get("/v1/decisions/own").status_code == 404
    assert shop.post("/v1/record", json=[first, absent | {"action": 0}]).status_code == 200
    assert shop.find("own").items() >= (first | {"side": "recorded"}).items()
    assert shop.find("own 2")["probability"] is None


def test_each_policy_takes_and_gives_values_of_its_own_spaces():
    image = spaces.Box(0, 255, (2, 2), np.uint8)
    parts = {7: spaces.MultiDiscrete([2, 3]), 8: spaces.Tuple([spaces.MultiBinary(2), image])}
    action = spaces.Dict({"gear": spaces.Discrete(2, start=5), "push": spaces.Box(-1, 1, (2,))})
    value = {"7": [1, 2], "8": [[0, 1], [[0, 255], [3, 4]]]}
    observations = {"arm": spaces.Dict(parts), "shop": OBSERVATIONS}
    with serve_http(observations, {"arm": action, "shop": ACTIONS}) as web:
        answer = web.ok("/v1/decide?policy=arm", id="a", observation=value)
        assert answer["action"]["gear"] in (5, 6)
        assert (len(answer["action"]["push"]), answer["probability"]) == (2, None)
        assert web.find("a", policy="arm").items() >= (answer | {"observation": value}).items()
        request = {"id": "a", "observation": value}
        assert web.refusal("/v1/decide?policy=shop", request) == (422, "observation")
        assert "policy must be one of" in web.post("/v1/decide", json=request).text
        assert "Policy shop" in web.get("/").text
        assert web.get("/openapi.json").status_code == 200


def test_spaces_from_a_log_take_its_columns_and_labels():
    table = {"age": [0.5, 2.0], "size": [1.5, 3.0], "act": ["mail", "call"]}
    log = paceline.read_log(table, observation=["age", "size"], action="act")
    with serve_http(log.observation_space, log.action_space) as web:
        assert web.ok("/v1/decide", id="a", observation=[1, 2])["action"] in ("mail", "call")
        web.ok("/v1/decide", id="b", observation={"size": 2, "age": 1}, rule_action="call")
        assert web.find("a")["observation"] == web.find("b")["observation"] == {"age": 1, "size": 2}
        request = {"id": "c", "observation": {"age": 1}, "rule_action": "call"}
        assert web.refusal("/v1/decide", request) == (422, "observation.size")
        assert '"mail"' in web.get("/openapi.json").text


def visit(**changes):
    return DECIDE | {"observation": VISIT | changes}


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("decide", visit(user=[0, np.nan]), "observation.user[1]"),
        ("decide", visit(user=[-np.inf, 0]), "observation.user[0]"),
        ("decide", visit(user=[1e13, 0]), "observation.user[0]"),
        ("decide", visit(user=[10**400, 0]), "observation.user[0]"),
        ("decide", visit(user=["1", 0]), "observation.user[0]"),
        ("decide", visit(user=[[0, 0]]), "observation.user[0]"),
        ("decide", visit(user=[0] * 50_000), "observation.user"),
        ("decide", visit(country=4), "observation.country"),
        ("decide", visit(candidates=[]), "observation.candidates"),
        ("decide", visit(candidates=[[0, 0]] * 5), "observation.candidates"),
        ("decide", visit(candidates=[[0, 0], [0]]), "observation.candidates[1]"),
        ("decide", visit(age=1), "observation.age"),
        ("decide", DECIDE | {"mask": [0, 0, 0]}, "mask"),
        ("decide", DECIDE | {"mask": [1]}, "mask"),
        ("decide", DECIDE | {"rule_action": True}, "rule_action"),
        ("decide", DECIDE | {"rule": 1}, "rule"),
        ("decide", DECIDE | dict.fromkeys(range(5000), 0), "body"),
        *(("decide", DECIDE | {"id": id_}, "id") for id_ in ("", "x" * 129, 7, "a\nb", "\0")),
        ("decide", {"observation": VISIT}, "id"),
        ("decide", [DECIDE], "body"),
        ("reward", {"id": "a", "reward": np.nan}, "reward"),
        ("reward", {"id": "a", "reward": None}, "reward"),
        ("reward", {"id": "a", "reward": 1}, "metrics"),
        ("reward", {"id": "a", "reward": 1, "metrics": {"error": 1e300}}, "metrics.error"),
        ("reward", {"id": "a", "reward": 1, "metrics": {"error": 0, "\n": 0}}, "metrics"),
        ("record", [DECIDE | {"action": 0, "probability": 0}], "[0].probability"),
        ("record", [DECIDE | {"action": 0, "id": "\t"}], "[0].id"),
        ("record", DECIDE, "body"),
        *(("decide", text, "body") for text in (b"", b"{", b"\xff", b"[" * 100_000)),
        ("decide", b'{"id": "\\ud800"}', "body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_its_field_and_stores_nothing(shop, route, body, field):
    assert shop.refusal(f"/v1/{route}", body) == (422, field)
    assert shop.get("/v1/decisions/a").status_code == 404


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda part: (
        st.lists(part, max_size=3) | st.dictionaries(st.text(max_size=3), part, max_size=2)
    ),
    max_leaves=5,
)


@given(key=st.sampled_from([*VISIT, "mask"]), value=ANY_JSON)
def test_no_json_makes_the_server_fail(shop, key, value):
    body = visit(**{key: value}) if key in VISIT else DECIDE | {key: value}
    body["id"] = str(hash(repr(body)))
    assert shop.post("/v1/decide", content=json.dumps(body), headers=JSON).status_code in (200, 422)


def test_decisions_need_a_default_reward():
    with serve_http(default_reward=None) as web:
        for route, body in (("decide", {"observation": [0, 0]}), ("reward", {"reward": 1})):
            reply = web.post(f"/v1/{route}", json={"id": "a"} | body)
            assert (reply.status_code, "default_reward" in reply.text) == (409, True)


def test_a_request_that_cannot_be_stored_is_not_confirmed():
    with serve_http() as web:
        file = web.server._serving.policies["agent"].ledger.file
        file.read("PRAGMA query_only = 1")
        assert web.post("/v1/decide", json={"id": "a", "observation": [0, 0]}).status_code == 503
        assert web.post("/v1/reward", json={"id": "a", "reward": 1}).status_code == 503
        file.read("PRAGMA query_only = 0")
        web.ok("/v1/decide", id="a", observation=[0, 0])


def test_the_schema_describes_the_requests_and_replies(shop):
    schema = shop.get("/openapi.json").json()

    def fits(value, described):
        wanted = described["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | wanted).is_valid(value)

    for route, body in (
        ("/v1/decide", DECIDE | {"id": "described", "mask": [1, True, 0]}),
        ("/v1/decide", visit(user=[1])),
        ("/v1/decide", visit(age=1)),
        ("/v1/reward", {"id": "described", "reward": 1, "metrics": {"error": 0}}),
        ("/v1/reward", {"id": "described", "reward": 1e13, "metrics": {"error": 0}}),
        ("/v1/record", [DECIDE | {"id": "described 2", "action": 1}]),
        ("/v1/record", [DECIDE | {"action": 4}]),
    ):
        operation, reply = schema["paths"][route]["post"], shop.post(route, json=body)
        assert fits(body, operation["requestBody"]) == reply.is_success
        assert fits(reply.json(), operation["responses"]["200" if reply.is_success else "4XX"])
    lookup = schema["paths"]["/v1/decisions/{id}"]["get"]
    assert fits(shop.find("described"), lookup["responses"]["200"])
    assert {shop.get(path).status_code for path in ("/docs", "/redoc")} == {404}


def test_a_large_body_is_refused_before_it_is_read(shop):
    connection = http.client.HTTPConnection(shop.server.http_address, timeout=60)
    connection.request("POST", "/v1/record", headers=JSON | {"Content-Length": str(10**12)})
    assert connection.getresponse().status == 413
    connection.close()
    chunks = (b" " * 2**16 for _ in range(9))
    assert shop.post("/v1/record", content=chunks, headers=JSON).status_code == 413


def test_connections_beyond_what_the_selector_can_watch_are_closed(monkeypatch):
    monkeypatch.setattr(port, "_MOST_CONNECTIONS", 2)
    with serve_http() as web:
        address = web.server.http_address.split(":")
        first, second, third = (socket.create_connection(address, 60) for _ in range(3))
        with second, third:
            with first:
                assert third.recv(1) == b""
                first.sendall(b"GET /openapi.json HTTP/1.0\r\nHost: localhost\r\n\r\n")
                assert first.makefile("rb").read().startswith(b"HTTP/1.1 200")
            assert web.get("/openapi.json").status_code == 200  # in the place of the first


def test_a_slow_client_is_dropped(shop, monkeypatch):
    monkeypatch.setattr(port, "REQUEST_SECONDS", 0.2)
    head = b"POST /v1/reward HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    for beginning in (b"", head, head + b"Content-Length: 9\r\n\r\n{"):
        connection = socket.create_connection(shop.server.http_address.split(":"), 60)
        with connection, suppress(ConnectionError):  # a reset is a drop too, and a timeout is not
            connection.sendall(beginning)
            assert connection.recv(1) == b""


def basic(user, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


@pytest.mark.parametrize(
    ("headers", "decide", "page", "lookup", "search"),
    [
        ({}, 401, 401, 401, 401),
        ({"Authorization": "Bearer wrong"}, 401, 401, 401, 401),
        ({"Authorization": "Basic ???"}, 401, 401, 401, 401),
        (AGENT, 200, 200, 403, 401),
        (basic("agent", ""), 200, 200, 403, 401),
        (ADMIN, 401, 200, 200, 200),
        (basic("anyé", "boss"), 401, 200, 200, 200),
    ],
)
def test_each_route_takes_its_token(locked, headers, decide, page, lookup, search):
    body = {"id": "a", "observation": [0, 0]}
    locked.post("/v1/decide", json=body, headers=AGENT)
    assert locked.post("/v1/decide", json=body, headers=headers).status_code == decide
    paths = ("/", "/metrics", "/openapi.json", "/v1/decisions/a", "/v1/%64ecisions/a", "/?%69d=a")
    statuses = [locked.get(path, headers=headers).status_code for path in paths]
    assert statuses == [page, page, page, lookup, lookup, search]


def test_without_an_admin_token_a_server_with_a_token_shows_no_decision():
    with serve_http(token="agent") as web:
        for path in ("/v1/decisions/a", "/?id=a"):
            assert web.get(path, headers=AGENT).status_code == 403
        metrics = f"http://{web.server.metrics_address}"
        assert web.get(f"{metrics}/", headers=AGENT).text.startswith("# HELP paceline_")
        assert web.post(f"{metrics}/v1/decide", json={}, headers=AGENT).status_code == 405
        assert {"bearer": []} in web.get("/openapi.json", headers=AGENT).json()["security"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "other.test"}, 421),
        ({"Host": "127.0.0.1.other.test:80"}, 421),
        ({"Host": "other.test", "Origin": "http://other.test"}, 421),
        ({"Host": "proxy.test:443", "Origin": "https://proxy.test:443"}, 200),
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
    ],
)
def test_other_sites_and_other_host_names_are_refused(shop, headers, status):
    body = {"id": "far", "reward": 0, "metrics": {"error": 0}}
    assert shop.post("/v1/reward", json=body, headers=headers).status_code == status


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        (None, {}, 421),
        ("agent", {}, 421),
        ("agent", basic("", "agent"), 421),
        ("agent", AGENT, 200),
    ],
)
def test_beyond_loopback_any_name_will_do_for_a_caller_that_knows_the_token(token, headers, status):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    listener = port.HttpPort(("127.0.0.1", 0), None)  # a test opens no port beyond loopback
    listener.start(Guard(app, Access(ServeOptions(), token), "0.0.0.0:80", no_refusals()))
    headers = headers | {"Host": "trainer"}
    reply = httpx.get(f"http://{listener.address}/", headers=headers, trust_env=False)
    listener.close()
    assert reply.status_code == status


def test_the_options_of_http_are_checked():
    with pytest.raises(PacelineError, match="Set a token"):
        Access(ServeOptions.parse({"http_address": "0.0.0.0:0", "allow_no_tls": True}), None)
    with pytest.raises(PacelineError, match="not a host name"):
        serve(http_hosts=["https://proxy.test"])


def test_the_commands_pause_and_promote_a_named_version(capsys):
    def command(*words):
        code = main([*words, web.server.address, "--admin-token", "boss"])
        return code, "".join(capsys.readouterr())

    with serve_http(admin_token="boss", canary=0.5, rollout_len=4) as web:
        assert command("pause")[0] == 0
        answers = [web.ok("/v1/decide", id=str(i), observation=[0, i]) for i in range(16)]
        assert {answer["side"] for answer in answers} == {"released"}
        assert "until `paceline unpause`" in command("status")[1]
        assert command("unpause")[0] == 0
        assert "until `paceline unpause`" not in command("status")[1]
        for i in range(16):
            web.ok("/v1/reward", id=str(i), reward=i)
        until(lambda: metric(web.server, "policy_version") == 1)
        assert command("promote", "--version", "99")[0] == 1
        assert command("promote", "--version", "9" * 30)[0] == 1
        assert "Version 1 is released" in command("promote", "--version", "1")[1]
