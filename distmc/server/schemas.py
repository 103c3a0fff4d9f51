"""Pydantic models of the HTTP requests and responses."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictFloat, StrictInt, StrictStr

from distmc.errors import DistmcError
from distmc.inference.conversion import parse_timestamp
from distmc.io import limits

MAX_BODY_BYTES = 1 << 20
MAX_PAIRS, MAX_USERS, MAX_TOP, MAX_ROWS = 10_000, 1000, 1000, 20_000  # per request


def _validate_time(value: float | str) -> float:
    try:
        return parse_timestamp(value)
    except DistmcError as error:
        raise ValueError(str(error)) from None


Id = Annotated[StrictStr, Field(min_length=1, max_length=limits.ID)] | StrictInt
Time = Annotated[
    StrictFloat | StrictStr,
    AfterValidator(_validate_time),
    Field(description="Epoch seconds or milliseconds, or an ISO 8601 date"),
]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Pair(Message):
    user: Id
    item: Id
    time: Time | None = None


class Rating(Pair):
    rating: StrictFloat


class Request(Message):
    history: list[Rating] = Field([], description="New ratings, applied to this request only")


class PredictRequest(Request):
    pairs: list[Pair] = Field(max_length=MAX_PAIRS)
    chances: bool = False


class RecommendOptions[ItemId](Message):
    top: int = Field(10, ge=1, le=MAX_TOP)
    at: Time | None = None
    allow: list[ItemId] | None = None
    block: list[ItemId] | None = None


class RecommendRequest(RecommendOptions[Id], Request):
    users: list[Id] = Field(max_length=MAX_USERS)


class RecommendQuery(RecommendOptions[str]):
    user: str = Field(min_length=1, max_length=limits.ID)


class Prediction(BaseModel):
    model_config = ConfigDict(extra="allow")  # for the `chance_LEVEL` fields

    user: Id
    item: Id
    prediction: float
    level: float
    score: float
    known: bool
    std: float | None = None


class Recommendation(BaseModel):
    user: Id
    rank: int
    item: Id
    score: float
    prediction: float
    known: bool


class Response(BaseModel):
    warnings: list[str] = Field([], description="Omitted if empty")


class Predictions(Response):
    predictions: list[Prediction]


class Recommendations(Response):
    recommendations: list[Recommendation]


class Health(BaseModel):
    status: str = "ok"
