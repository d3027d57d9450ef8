"""Reading tables: every format and every way of saving one gives the same log, or says why not."""

import gzip
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from hosts import ON_WINDOWS

import paceline
from paceline.data.sample_batch import Ending
from paceline.logs import memory

CSV = """\
batch,temp,line,valve,reward,done
7,50.5,north,10.5,-1,false
3,60.25,Zürich,20,-2,false
7,51,south,30,-3,true
3,61,north,40,-4,false
3,62,south,50.5,-5,false
"""
ROLES = {"observation": ["temp", "line"], "action": "valve", "episode": "batch"}


def with_notes(second, third):
    """The sample, with an unused column that has these values in its second and third rows."""
    rows = zip(CSV.splitlines(), ("note", "ok", second, third, "ok", "ok"), strict=True)
    return "".join(f"{row},{note}\n" for row, note in rows)


def read(text=CSV, name="log.csv", **roles):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return paceline.read_log(name, **{**ROLES, "terminated": "done", **roles})


def assert_is_the_sample(log):
    assert log.observations() == [
        {"temp": 50.5, "line": "north"},
        {"temp": 51, "line": "south"},
        {"temp": 60.25, "line": "Zürich"},
        {"temp": 61, "line": "north"},
        {"temp": 62, "line": "south"},
    ]
    assert np.ravel(log.actions()) == pytest.approx([10.5, 30, 20, 40, 50.5])
    assert log.batch.steps["rewards"].tolist() == [-1, -3, -2, -4, -5]
    assert log.batch.heads["lengths"].tolist() == [2, 3]
    assert log.batch.heads["endings"].tolist() == [Ending.TERMINATED, Ending.OPEN]


SAVED = {
    "clean": CSV,
    "semicolons and a byte-order mark": "\ufeff" + CSV.replace(",", ";").replace("\n", "\r\n"),
    "a title": "Tank 3, March\n\n" + CSV,
    "a title from a spreadsheet": "Tank 3,,,,,\n,,,,,\n" + CSV,
    "empty rows": CSV.replace("\n7,51", "\n\n,,,,,\n7,51") + "\n\n",
    "capitals and spaces": CSV.replace("temp", " TEMP").replace(",n", ", n").replace("ue", "UE"),
    "two kinds of line end": CSV.replace("\n", "\r\n", 2),
    "a note of several lines": with_notes(
        '"Checked, cleaned, oiled,\nthen, at 3, 4, 5, 6, left"', "ok"
    ),
    "other spellings": CSV.replace("-", "\u2212").replace("ü", "u\u0308"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text):
    assert_is_the_sample(read(text))


def test_every_format_gives_the_same_log():
    keys, frame = read().keys, pd.read_csv("log.csv")
    frame.to_parquet("log.parquet")
    frame.to_json("log.jsonl.gz", orient="records", lines=True)
    Path("log.CSV.gz").write_bytes(gzip.compress(CSV.encode()))
    tables = (frame, frame.to_dict("list"), pa.Table.from_pandas(frame))
    for source in ("log.parquet", "log.jsonl.gz", "log.CSV.gz", *tables):
        log = paceline.read_log(source, **ROLES, terminated="done")
        assert_is_the_sample(log)
        assert log.keys.tolist() == keys.tolist()


FAULTS = {
    "missing": (CSV.replace("60.25", ""), "row 2 .*column 'temp': the value is missing"),
    "a word": (CSV.replace("61", "n/a"), "row 4 .*column 'temp': 'n/a' is not a plain"),
    "too large": (CSV.replace("-3", "1e39"), "row 3 .*column 'reward': '1e39'"),
    "no category": (CSV.replace("Zürich", ""), "row 2 .*column 'line': the value is missing"),
    "no episode": (CSV.replace("7,51", ",51"), "row 3 .*column 'batch': the value is missing"),
    "decimal commas": (CSV.replace(",", ";").replace(".", ","), "decimal comma"),
    "shifted by a comma": (CSV.replace("60.25", "60,25"), "row 2 .*more values than the header"),
    "cut off": (CSV[:-10], "row 5 .*the value is missing"),
    "not a flag": (CSV.replace("true", "2"), "row 3 .*'2' should be 0, 1, true or false"),
    "a flag that stays on": (CSV.replace("-1,false", "-1,true"), "row 1 .*Mark only"),
    "newest first": ("\n".join([CSV.split()[0], *CSV.split()[:0:-1]]), "row 3 .*oldest first"),
    "ditto marks": (with_notes('"', '"'), "row 2 .*quote .* is not closed"),
    "two open quotes": (with_notes('"hot', '"cold'), "row 2 .*quote .* is not closed"),
    "one open quote": (with_notes('"hot', "ok"), "quote"),
    "misspelt": (CSV.replace("temp", "tmp"), "no column 'temp'.*Did you mean 'tmp'"),
    "twice": (CSV.replace("line", "temp"), "2 columns 'temp'"),
    "only a header": (CSV.splitlines()[0], "no rows"),
    "empty": ("", "no rows"),
    "another encoding": (CSV.encode("cp1252"), "UTF-8"),
    "whole numbers": (CSV.replace(".5,-", ",-"), re.escape("Discrete(41, start=10)")),
}


@pytest.mark.parametrize(("text", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named(text, message):
    with pytest.raises(paceline.PacelineError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"observation": None}, "Say which columns.*'batch', 'temp'"),
        ({"observation": ["temp", "reward"]}, "again in `reward`"),
        ({"episode": "temp"}, "only one row"),
        ({"action_space": Box(0, 45, (1,))}, "row 5 .*'50.5' is outside action_space"),
        ({"action_space": Discrete(60)}, "row 1 .*'10.5' is not in Discrete"),
        ({"action_space": 3}, "action_space is a Gymnasium space"),
        ({"observation_space": Box(0, 1, (3,))}, "holds 3 values, and `observation` names 2"),
        ({"probability": "reward"}, "row 1 .*not the probability"),
    ],
)
def test_columns_that_do_not_suit_their_roles_are_refused(roles, message):
    with pytest.raises(paceline.PacelineError, match=message):
        read(**roles)


def test_faults_and_fractions_far_down_are_not_missed():
    frame = pd.DataFrame({"x": [1] * 25_000 + [1.5], "a": "u"}, dtype=object)
    frame.to_json("log.jsonl", orient="records", lines=True)
    assert paceline.read_log("log.jsonl", observation="x", action="a").observations()[-1] == 1.5
    frame.loc[24_000, "x"] = "off"
    with pytest.raises(paceline.PacelineError, match=r"row 24000 \(counting from 0.*'off'"):
        paceline.read_log(frame, observation="x", action="a")
    frame["x"] = ["off"] * 3000 + ["1"] * 22_001
    with pytest.raises(paceline.PacelineError, match=r"row 0 .*'off'"):
        paceline.read_log(frame, observation="x", action="a")
    frame["x"] = [f"user {number}" for number in frame.index]
    with pytest.raises(paceline.PacelineError, match="25,001 different values"):
        paceline.read_log(frame, observation="x", action="a")


def test_names_and_paths_stay_text():
    file = "it's [1].csv" if ON_WINDOWS else "it's [1]?.csv"
    name = "x\"); DROP TABLE sample; --'"
    pd.DataFrame({name: [1.5], "row": ["#1"]}).to_csv(file, index=False)
    pd.DataFrame({name: [9.0], "row": ["#9"]}).to_csv("it's 1a.csv", index=False)
    log = paceline.read_log(file, observation=name, action="row")
    assert (log.observations()[0][name], log.actions()) == (1.5, ["#1"])


def test_the_last_row_of_a_cut_off_episode_is_only_an_observation():
    batch = read().transitions()
    assert batch.steps["rewards"].tolist() == [-1, -3, -2, -4]
    assert batch.heads["endings"].tolist() == [Ending.TERMINATED, Ending.TRUNCATED]
    assert read().observations(batch.finals)[1] == {"temp": 62, "line": "south"}


def test_without_episodes_each_row_is_a_decision_and_probabilities_may_be_unknown():
    table = {"x": [1, 2, 3], "item": [17, 40, 17], "p": [0.5, None, 0.25], "reward": [0, 1, 0]}
    roles = {"observation": "x", "action": "item", "probability": "p"}
    log = paceline.read_log(table, **roles, action_space=[40, 17, 5])
    assert (log.episodic, log.actions()) == (False, [17, 40, 17])
    assert log.batch.steps["actions"].ravel().tolist() == [1, 0, 1]
    np.testing.assert_equal(log.part([1, 2]).probabilities, [np.nan, 0.25])
    assert re.search(r"3 single decisions.*of x.*\[40, 17, 5\].*2 rows", repr(log), re.DOTALL)


def test_lists_objects_and_given_spaces():
    Path("log.jsonl").write_text(
        '{"obs": {"v": [1, 2], "shop": 12}, "a": [0, 2], "legal": [1, 0, 0, 1, 1]}\n'
        '{"obs": {"v": [3, 4.5], "shop": 11}, "a": [1, 1], "legal": [1, 1, 1, 1, 0]}\n'
    )
    roles = {"observation": "obs", "action": "a", "action_space": MultiDiscrete([2, 3])}
    given = Dict(shop=Discrete(3, start=10), v=Box(0, 9, (2,)))
    log = paceline.read_log("log.jsonl", **roles, mask="legal", observation_space=given)
    assert log.batch.steps["features"].tolist() == [[0, 0, 1, 1, 2], [0, 1, 0, 3, 4.5]]
    assert log.batch.steps["masks"][0].tolist() == [True, False, False, True, True]
    np.testing.assert_equal(log.actions(), [[0, 2], [1, 1]])
    np.testing.assert_equal(log.observations()[1], {"shop": 11, "v": [3, 4.5]})
    for old, new, message in (
        ("[3, 4.5]", "[3, 4, 5]", "2 values"),
        ("[1, 1],", "[1, 2],", "mask"),
    ):
        Path("bad.jsonl").write_text(Path("log.jsonl").read_text().replace(old, new))
        with pytest.raises(paceline.PacelineError, match=f"row 2 .*{message}"):
            paceline.read_log("bad.jsonl", **roles, mask="legal")


def test_an_episode_keeps_its_key_when_the_log_grows_or_is_read_in_another_way():
    table = {"x": [1, 1, 2, 1, 1], "k": list("bbbba"), "unused": range(5), "a": list("uvuvw")}
    early = {name: column[:3] for name, column in table.items()}
    first = paceline.read_log(early, observation=["x", "k"], action="a")
    grown = paceline.read_log(table, observation=["unused", "k", "x"], action="a")
    keys = grown.keys_for(first.spec).tolist()
    assert keys[:3] == first.keys.tolist()
    assert len(set(keys)) == 5
    assert first.part([1]).keys.tolist() == [keys[1]]


def test_a_log_that_cannot_fit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 1 << 27)
    # Reading these files would end in a complaint about their values.
    Path("log.csv.gz").write_bytes(gzip.compress(b"x,a\n" + b"1,\n" * 3_000_000, 1))
    pq.write_table(pa.table({"x": pa.nulls(3_000_000), "a": pa.nulls(3_000_000)}), "log.parquet")
    for name in ("log.csv.gz", "log.parquet"):
        with pytest.raises(paceline.PacelineError, match=f"no room in memory for {name}"):
            paceline.read_log(name, observation="x", action="a")
