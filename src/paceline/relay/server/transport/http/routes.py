"""The routes of `http_address`, but for the metrics."""

import operator
from collections.abc import Callable, Coroutine, Iterable
from functools import reduce
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

from fastapi import Body, Depends, FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from paceline.errors import FileError, PacelineError
from paceline.relay.server.transport.http import page
from paceline.relay.server.transport.http.bodies import (
    Refusal,
    RewardRequest,
    Stored,
    describe_faults,
)
from paceline.relay.server.transport.http.desk import Desk
from paceline.relay.server.transport.http.exchange import Exchange
from paceline.relay.server.transport.http.exchange_bodies import SIDES, ExchangeReply
from paceline.relay.server.transport.http.guard import DECISIONS_PATH, RefusalError
from paceline.relay.server.transport.service import Service

T = TypeVar("T")
PolicyName = Annotated[str, Query(description="Needed only where the server has several.")]
SideName = Annotated[str, Query(json_schema_extra={"enum": list(SIDES)})]
_BYTES = "application/octet-stream"
_REFUSALS: Any = {
    "4XX": {"model": Refusal, "description": "Refused. `detail` has the reason, and any field."},
    503: {"model": Refusal, "description": "Nothing was stored. Send the request again later."},
}


def make_app(service: Service, has_token: bool) -> FastAPI:
    app = (_AppWithToken if has_token else FastAPI)(
        title="Paceline",
        version=version("paceline"),
        docs_url=None,  # this page and the next would load their scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        responses=_REFUSALS,
        generate_unique_id_function=lambda route: route.name,
    )
    routes = _Routes(service)
    bodies = [desk.bodies for desk in routes.desks.values()]
    for endpoint, takes, gives in (
        (routes.decide, _any_of(b.decide for b in bodies), _any_of(b.answer for b in bodies)),
        (routes.reward, RewardRequest, Stored),
        (routes.record, _any_of(b.record for b in bodies), Stored),
        (
            routes.exchange,
            _any_of(e.request_type for e in routes.exchanges.values()),
            ExchangeReply,
        ),
    ):
        app.router.add_api_route(
            f"/v1/{endpoint.__name__}",
            endpoint,
            methods=["POST"],
            dependencies=[Depends(_parameters(takes))],
            response_model=gives,
            route_class_override=_DirectRoute,
        )
    found = {200: {"model": _any_of(b.found for b in bodies)}}
    app.add_api_route(DECISIONS_PATH + "{id:path}", routes.decision, responses=_REFUSALS | found)
    packed: Any = {200: {"content": {_BYTES: {}}}, 304: {"description": "It has not changed."}}
    app.add_api_route("/v1/policy", routes.policy, responses=packed, response_class=Response)
    app.add_api_route(
        "/",
        routes.status_page,
        responses={200: {"content": {"text/html": {}}}},
        response_class=Response,
    )
    for kind in (RefusalError, PacelineError, ValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    return app


class _AppWithToken(FastAPI):
    """Tells the schema of the token, which the Guard checks."""

    def openapi(self) -> dict[str, Any]:
        schemes = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
        schema = super().openapi()
        schema["components"]["securitySchemes"] = schemes
        return schema | {"security": [{name: []} for name in schemes]}


class _Routes:
    """The docstring of each route is its description in /openapi.json."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.desks = {
            name: Desk(policy, service.inference[name])
            for name, policy in service.collector.policies.items()
        }
        self.exchanges = {
            name: Exchange(policy, service) for name, policy in service.collector.policies.items()
        }

    async def decide(self, request: Request) -> Response:
        """Choose an action. A repeat within `reward_wait` gets the same answer."""
        desk, body = await self._read(request, self.desks)
        return _json(await desk.decide(desk.bodies.decide.model_validate_json(body)))

    async def reward(self, request: Request) -> Response:
        """Give a decision its reward. Only the first counts, and it may precede the decision."""
        desk, body = await self._read(request, self.desks)
        await desk.reward(RewardRequest.model_validate_json(body))
        return _json({})

    async def record(self, request: Request) -> Response:
        """Store decisions that the client made itself: all of them, or none."""
        desk, body = await self._read(request, self.desks)
        await run_in_threadpool(desk.record, desk.bodies.record.model_validate_json(body).root)
        return _json({})

    async def exchange(self, request: Request) -> Response:
        """For a client that runs the policy: store its experience, and say what to play now."""
        exchange, body = await self._read(request, self.exchanges)
        return _json(await run_in_threadpool(exchange.exchange, body))

    def policy(
        self, request: Request, side: SideName = "released", policy: PolicyName = ""
    ) -> Response:
        """The policy that a side plays now, for paceline_load. It heeds If-None-Match."""
        content, tag = self.exchanges[self._service.find_policy(policy).name].policy_bytes(side)
        if tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers={"ETag": tag})
        return Response(content, media_type=_BYTES, headers={"ETag": tag})

    def decision(self, id: str, policy: PolicyName = "") -> Response:
        """Look a decision up. If the server has any token, this takes the admin token."""
        if found := self.desks[self._service.find_policy(policy).name].find(id):
            return _json(found)
        raise RefusalError(404, "id: No decision with this id is waiting or in the recording.")

    def status_page(self, id: str = "") -> Response:
        """The status page. With `id` it also looks a decision up, which takes the admin token."""
        found = {name: desk.find(id) for name, desk in self.desks.items()} if id else {}
        decisions = {name: decision for name, decision in found.items() if decision}
        return HTMLResponse(page.render(self._service.collector.status(), id, decisions))

    async def _read(self, request: Request, by_policy: dict[str, T]) -> tuple[T, bytearray]:
        """The entry for the policy that the request names, and the request's body."""
        name = request.query_params.get("policy", "") if request.scope["query_string"] else ""
        policy = self._service.find_policy(name)
        limit, body = policy.terms.max_message_bytes, bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    break
            else:
                return by_policy[policy.name], body
        raise RefusalError(413, f"body: It is larger than max_message_mb allows: {limit:,} bytes.")


class _DirectRoute(APIRoute):
    """A route whose endpoint reads the request itself, and whose parameters only make the schema.

    FastAPI would first make Python objects of any JSON and then check those, which is slower. It
    also could not tell which policy's spaces to check them against.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


def _parameters(body_type: Any) -> Callable[..., None]:
    def parameters(body: Annotated[body_type, Body()], policy: PolicyName = "") -> None: ...

    return parameters


def _any_of(types: Iterable[Any]) -> Any:
    return reduce(operator.or_, types)


def _json(content: dict[str, Any]) -> Response:
    return Response(to_json(content), media_type="application/json")


async def _refuse(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, ValidationError):
        error = RefusalError(422, describe_faults(error))
    elif not isinstance(error, RefusalError):
        error = RefusalError(503 if isinstance(error, FileError) else 422, str(error))
    return error.response()
