"""Fixtures that train each model once, for the contract tests in this directory."""

import pytest

from tests.support import (
    BASELINES,
    CUSTOM_MODEL,
    EDGE_CASE_IDS,
    SMALL,
    add_reviews,
    load_trusted,
    train_small_model,
)


@pytest.fixture(scope="session")
def splits(ratings):
    frame = ratings.replace({"user": EDGE_CASE_IDS}).sample(frac=1, random_state=0)
    return frame[:2400], frame[2400:2700], frame[2700:]


@pytest.fixture(scope="session")
def get_run(splits, tmp_path_factory):
    """A function that trains a config on first use, and returns its run directory."""
    (train, valid, test), directories = splits, {}

    def get_or_train_run(config):
        if config not in directories:
            directories[config] = tmp_path_factory.mktemp("run")
            data = add_reviews(train) if config == "kgmc" else train
            train_small_model(data, config, valid=valid, test=test, out=directories[config])
        return directories[config]

    return get_or_train_run


@pytest.fixture(scope="module", params=[*SMALL, *BASELINES, CUSTOM_MODEL])
def run(request, get_run):
    return get_run(request.param)


@pytest.fixture(scope="module")
def model(run):
    return load_trusted(run)


@pytest.fixture(scope="module", params=["best", "biases"])
def any_run(request, get_run):
    """A run of each of two representative models, for model-independent behavior."""
    return get_run(request.param)


@pytest.fixture(scope="module")
def any_model(any_run):
    return load_trusted(any_run)
