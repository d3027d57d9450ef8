"""The columns of a recording. Episodes and decisions by id have the same, and form one table."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.decisions import Settled, Side
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import Ending, SampleBatch
from paceline.data.sources import Source, encode_versions
from paceline.data.spaces.tree import leaves, name_of
from paceline.relay.server.intake.journal import Upload

# The column for each field of a step that says what was seen and done.
STEP_COLUMNS = {
    "features": "features",
    "pixels": "pixels",
    "masks": "mask",
    "actions": "flat_action",
}


def table_of_uploads(spec: ModelSpec, uploads: list[Upload]) -> Any:
    import pyarrow as pa

    batch = SampleBatch.join([upload.batch for upload in uploads])
    senders = np.repeat(np.arange(len(uploads)), [len(upload.batch) for upload in uploads])
    clients = pa.array([upload.client for upload in uploads]).take(senders)
    table = pa.table({"client": clients, **_step_columns(spec, batch)})
    return with_decision_columns(table, probability=_probabilities(spec, batch))


def table_of_decisions(spec: ModelSpec, settled: Settled) -> Any:
    import pyarrow as pa

    choices, sides = settled.choices, np.array([side.name.lower() for side in Side])
    columns = {"client": pa.repeat("", len(settled)), **_step_columns(spec, settled.batch())}
    return with_decision_columns(
        pa.table(columns | {"version": np.array(choices["version"])}),
        id=settled.ids,
        time=(choices["time"] * 1e6).astype(np.int64),
        side=sides[choices["side"]],
        probability=np.array(choices["probability"]),
        rewarded=settled.rewarded,
        metrics=settled.metrics,
    )


def with_decision_columns(table: Any, **values: Any) -> Any:
    """Add the columns that describe a decision. NaN, and a column without `values`, are null."""
    import pyarrow as pa

    types = {
        "id": pa.string(),
        "time": pa.timestamp("us", "UTC"),
        "side": pa.string(),
        "probability": pa.float64(),
        "rewarded": pa.bool_(),
        "metrics": pa.map_(pa.string(), pa.float64()),
    }
    for name, kind in types.items():
        if name in values:
            table = table.append_column(name, pa.array(values[name], kind, from_pandas=True))
        else:
            table = table.append_column(name, pa.nulls(len(table), kind))
    return table


def _probabilities(spec: ModelSpec, batch: SampleBatch) -> NDArray[np.float64]:
    """The probability of each step's action, or NaN. A Gaussian sample is stored before it is
    scaled and clipped, so its density is not that of the action."""
    log_probs, discrete = batch.column("log_probs"), not spec.actions.gaussians
    given = log_probs < 0 if discrete else log_probs != 0
    with np.errstate(over="ignore", divide="ignore"):
        exact = np.exp(log_probs, dtype=float)
        # The program's 0.25 should read 0.25, though it has travelled as a float32 logarithm.
        short = exact.round(6)
        exact = np.where(np.log(short).astype(np.float32) == log_probs, short, exact)
    return np.where(np.where(batch.sampled, discrete, given), exact, np.nan)


def _step_columns(spec: ModelSpec, batch: SampleBatch) -> dict[str, Any]:
    import pyarrow as pa

    def column(values: NDArray[Any]) -> Any:
        flat = pa.array(values.ravel())
        return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values[0].size)

    steps, heads, stops = batch.steps, batch.heads, batch.stops
    lengths, places = heads["lengths"], np.arange(len(batch))
    endings = np.zeros(len(batch), np.uint8)
    endings[stops - 1] = heads["endings"]
    actions = spec.actions.decode_batch(steps["actions"])
    arrays = {
        "episode": np.repeat(heads["episodes"], lengths),
        "step": places + np.repeat(heads["first_steps"] - (stops - lengths), lengths),
        "version": encode_versions(steps),
        "recorded": steps["sources"] == Source.RECORDED.value,
        "features": steps["features"],
        "pixels": steps["pixels"],
        "mask": steps["masks"],
        **{name_of(("action", *x.path)): x.pick(actions) for x in leaves(spec.actions.space)},
        "flat_action": steps["actions"],
        "log_prob": steps["log_probs"],
        "reward": steps["rewards"],
        "terminated": endings == Ending.TERMINATED,
        "truncated": endings == Ending.TRUNCATED,
    }
    columns = {name: column(values) for name, values in arrays.items() if values.size}
    # For each truncated step, the index of its final observation; null for every other step.
    final_rows = pa.array(np.repeat(np.arange(len(heads)), lengths), mask=~arrays["truncated"])
    for field, name in (("features", "features"), ("pixels", "pixels"), ("masks", "mask")):
        if (finals := batch.finals[field]).size:  # Parquet has no nulls among fixed-size lists
            lists = column(finals).cast(pa.list_(pa.from_numpy_dtype(finals.dtype)))
            columns[f"final_{name}"] = lists.take(final_rows)
    return columns
