"""Custom PyG modules. `tests/inference` also runs the shared model tests on the example."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import SAGEConv, global_mean_pool

import distmc
from distmc.config import load_config
from distmc.pipeline.resolve_config import resolve_config
from distmc.tuning.search_space import load_space
from tests.support import CUSTOM_MODEL, REPOSITORY, train_small_model


class Lazy(nn.Module):
    """A module with lazy sizes, an unused layer, tied weights and a scalar output."""

    def __init__(self, outputs=1):
        super().__init__()
        self.layer, self.unused = SAGEConv(-1, outputs), nn.Linear(2, 2)
        self.tied_layer = self.layer

    def forward(self, batch):
        assert batch.y is None
        x = self.layer(torch.cat([batch.x, batch.features], dim=1), batch.edge_index)
        return global_mean_pool(x, batch.batch)


@pytest.mark.parametrize("config", [CUSTOM_MODEL, f"{__name__}:Lazy"])
def test_custom_module_learns_ratings(config, ratings):
    model = train_small_model(ratings, config, {"training.learning_rate": 0.02}, epochs=4)
    assert model.metrics["valid"]["rmse"] < 0.97 * ratings.rating.std()


@pytest.mark.parametrize(
    "path", [CUSTOM_MODEL, "examples.own_model.Net", "examples/own_model.py:Net"]
)
def test_import_path_formats_resolve_to_same_class(path):
    assert load_config(path).modules == [CUSTOM_MODEL]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("nowhere:Net", {}, "cannot import nowhere"),
        ("examples.own_model:Nett", {}, "has no class Nett"),
        ("pathlib:Path", {}, "is not a torch.nn.Module"),
        ("custom", {}, "give an import path"),
        (CUSTOM_MODEL, {"model.options.depth": 2}, "unexpected keyword argument 'depth'"),
        (f"{__name__}:Lazy", {"model.options.outputs": 2}, r"returned \(3, 2\) for 3 subgraphs"),
    ],
)
def test_invalid_module_raises_descriptive_error(config, options, message, ratings):
    with pytest.raises(distmc.DistmcError, match=message):
        train_small_model(ratings[:300], config, options)


def test_constructor_defaults_become_tunable_settings():
    config = resolve_config(CUSTOM_MODEL, {}, {}, {})
    assert config.model.options == {"width": 32}
    space = load_space({"settings": {"model.options.width": {"low": 8, "high": 64}}}, config, ())
    assert space.settings["model.options.width"].interpolate(0) == 8
    with pytest.raises(distmc.DistmcError, match="has no value for the first trial"):
        load_space({"settings": {"model.options.depth": [1, 2]}}, config, ())


def test_docs_contain_example_verbatim():
    example = (REPOSITORY / "examples/own_model.py").read_text().partition("\n\n")[2]
    assert example in (REPOSITORY / "docs/own-model.md").read_text()
