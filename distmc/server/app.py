"""The FastAPI application: routes, authentication and error responses."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from socket import socket
from typing import Annotated, Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from distmc.errors import DistmcError
from distmc.inference.recommender import Recommender
from distmc.runtime.progress import Progress
from distmc.server import schemas
from distmc.server.service import Service

MAX_CONNECTIONS = 1024  # further connections get status 503


def run_server(model: Recommender, listener: socket, token: str | None, progress: Progress) -> None:
    """Serve `model` on the socket `listener` until interrupted. `token` is the bearer token."""
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    app = create_app(model, token, host)
    progress.log_message(f"Serving {model.config.model.name} at http://{host}:{port} (see /docs)")
    config = uvicorn.Config(app, log_level="warning", limit_concurrency=MAX_CONNECTIONS)
    uvicorn.Server(config).run([listener])


def create_app(model: Recommender, token: str | None, host: str = "127.0.0.1") -> FastAPI:
    """Warm up `model` and build the app.

    Without `token`, a request's Host header must be `host` or localhost.
    """
    # Requests run serially: each can use every core, and memory is independent of client count.
    service, executor = Service(model), ThreadPoolExecutor(1)
    executor.submit(service.warm_up).result()

    async def run_handler(handler: Callable[[Any], dict[str, Any]], request: Any) -> Any:
        return await asyncio.wrap_future(executor.submit(lambda: JSONResponse(handler(request))))

    routes = APIRouter(dependencies=[Depends(_create_token_check(token))] if token else [])

    @routes.post("/predict")
    async def predict(request: schemas.PredictRequest) -> schemas.Predictions:
        """Predict the rating of each pair, in request order."""
        return await run_handler(service.predict, request)

    @routes.post("/recommend")
    async def recommend(request: schemas.RecommendRequest) -> schemas.Recommendations:
        """Recommend the top unrated items for each user."""
        return await run_handler(service.recommend, request)

    @routes.get("/recommend")
    async def recommend_for_user(
        query: Annotated[schemas.RecommendQuery, Query()],
    ) -> schemas.Recommendations:
        options = {name: value for name, value in query if name != "user"}
        request = schemas.RecommendRequest.model_construct(users=[query.user], **options)
        return await recommend(request)

    app = FastAPI(title="distmc", version=version("distmc"), redoc_url=None)
    app.include_router(routes)

    @app.get("/health", name="health")
    async def get_health() -> schemas.Health:
        return schemas.Health()

    app.add_exception_handler(DistmcError, _handle_bad_request)
    app.add_exception_handler(RequestValidationError, _handle_bad_request)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=schemas.MAX_BODY_BYTES)
    if not token:  # prevents DNS rebinding
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", host])
    return app


def _create_token_check(token: str) -> Callable:
    async def require_token(
        bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
    ) -> None:
        if not secrets.compare_digest(bearer.credentials.encode(), token.encode()):
            raise HTTPException(401, "invalid bearer token", {"WWW-Authenticate": "Bearer"})

    return require_token


async def _handle_bad_request(_: Request, error: Exception) -> JSONResponse:
    """Return a 422 response. FastAPI's default echoes the input, which may not be valid JSON."""
    if isinstance(error, RequestValidationError):
        details = [{key: entry[key] for key in ("type", "loc", "msg")} for entry in error.errors()]
    else:
        details = [{"type": "value_error", "loc": ["body"], "msg": str(error)}]
    return JSONResponse({"detail": details[:10]}, 422)
