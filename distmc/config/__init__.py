"""The settings schema, and loading of a validated `Config` from presets, files and overrides."""

from distmc.config import baselines  # noqa: F401  (registers the baselines' settings classes)
from distmc.config.loading import DEFAULT_PRESET, find_presets, load_config, load_read_options
from distmc.config.schema import (
    Config,
    DataSettings,
    EvaluationSettings,
    GPUSettings,
    ReadOptions,
    RecoverySettings,
    SamplingSettings,
    TrainingSettings,
)

__all__ = [
    "DEFAULT_PRESET",
    "Config",
    "DataSettings",
    "EvaluationSettings",
    "GPUSettings",
    "ReadOptions",
    "RecoverySettings",
    "SamplingSettings",
    "TrainingSettings",
    "find_presets",
    "load_config",
    "load_read_options",
]
