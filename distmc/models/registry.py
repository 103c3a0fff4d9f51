"""Resolves a model's settings to its implementation, which is imported on first use."""

from pkgutil import resolve_name

import torch

from distmc.config import Config
from distmc.data.rating_scale import RatingScale
from distmc.models.base import Model
from distmc.models.context import InferenceContext
from distmc.models.network import Network
from distmc.models.scorer import Scorer, Weights


def load_implementation(config: Config) -> type[Model]:
    return resolve_name(config.model.implementation)


def build_network(config: Config, scale: RatingScale, user_count: int, item_count: int) -> Network:
    network_class: type[Network] = resolve_name(config.model.implementation)
    return network_class.from_config(config, scale, user_count, item_count)


def build_scorer(
    config: Config, weights: Weights, context: InferenceContext, device: torch.device
) -> Scorer:
    return load_implementation(config).create_scorer(config, weights, context, device)
