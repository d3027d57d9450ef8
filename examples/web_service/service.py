"""A web service that picks one offer for each visitor, and learns from the clicks.

    uvicorn service:app --workers 2

A click may reach another worker than the one that made the offer. The id joins them.
"""

import os
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

import paceline


def best_rated(obs: dict) -> int:
    """The rule that the shop has used so far."""
    ratings = [offer[0] for offer in obs["candidates"]]
    return ratings.index(max(ratings))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Each worker makes its own agent. With timeout=0 it starts even if the server is away."""
    address = os.environ.get("PACELINE_ADDRESS", "127.0.0.1:50051")
    with paceline.Agent(address, rule=best_rated, timeout=0) as app.state.agent:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/offer")
async def offer(visitor: list[float], offers: list[list[float]]) -> dict:
    decision = uuid.uuid4()
    choice = app.state.agent.decide(decision, {"visitor": visitor, "candidates": offers})
    return {"id": decision, "choice": choice}


@app.post("/click/{decision}")
async def click(decision: uuid.UUID) -> None:
    app.state.agent.reward(decision, 1.0)
