import pytest

from distmc.config import find_presets, load_config
from distmc.errors import DistmcError
from tests.support import REPOSITORY


@pytest.mark.parametrize("preset", find_presets())
def test_config_round_trips_through_yaml(preset, tmp_path):
    config = load_config(preset, {"training.learning_rate": "3e-4", "seed": 7})
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    assert load_config(tmp_path / "config.yaml") == config
    assert {member.training.learning_rate for member in config.members.values()} == {0.0003}
    assert config.seed == 7


def test_file_inherits_from_extended_file_and_model_preset(tmp_path):
    (tmp_path / "base.yaml").write_text("model: {name: deep-mmmf-paper, dropout: 0.5}")
    (tmp_path / "custom.yaml").write_text("extends: base.yaml\ntraining.epochs: 2")
    config = load_config(tmp_path / "custom.yaml")
    assert config.model.dropout == 0.5
    assert (config.training.batch_size, config.training.epochs) == (512, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.widht": 3}, "unknown setting model.widht; did you mean model.width"),
        ({"trainig.epochs": 3}, "unknown setting trainig.epochs; did you mean training.epochs"),
        ({"patience": 3}, "did you mean training.patience"),
        ({"model.tower": [3]}, "model.tower is a setting of deep-mmmf-paper, dmf, ncf alone"),
        ({"model.name": "deep-mmmf"}, "--config selects the model"),
        ({"model.name": "svd", "data.cor": 5}, "did you mean data.core"),
        ({"model.mccl": 1}, "unknown setting model.mccl"),
        ({"training.epochs": 0}, "training.epochs = 0: .*greater than or equal to 1"),
        ({"model.beta": float("nan")}, "model.beta = nan"),
        ({"model.name": "svd"}, "'svd'.* mccl, .*deep-mmmf"),
        ({"model": "deep-mmmf"}, "model cannot be both"),
        ({"data.valid": 0.5, "data.test": 0.5}, "data: valid . test must be less than 1, got 1"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, message):
    with pytest.raises(DistmcError, match=message):
        load_config("mccl", settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: [", "not valid YAML"), ("- 1", "must hold"), ("extends: c.yaml", "extends itself")],
)
def test_invalid_config_file_raises(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(DistmcError, match=message):
        load_config(tmp_path / "c.yaml")


def test_blend_overrides_apply_to_all_members_or_named_member(tmp_path):
    (tmp_path / "wide.yaml").write_text("extends: mccl\nmodel.width: 99")
    (tmp_path / "custom.yaml").write_text(
        "model: {name: blend, members: {a: wide.yaml, "
        "b: {model: {name: bpmf, sweeps: 3}}, c: {extends: deep-mmmf}}}"
    )
    overrides = {"training.epochs": 2, "model.members.a.training.epochs": 5, "seed": 9}
    members = load_config(tmp_path / "custom.yaml", overrides | {"model.members.c": None}).members
    assert members == {
        "a": load_config("mccl", {"model.width": 99, "training.epochs": 5, "seed": 9}),
        "b": load_config("bpmf", {"model.sweeps": 3, "training.epochs": 2, "seed": 9}),
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.members.bpmf.model.sweps": 3}, "did you mean model.members.bpmf.model.sweeps"),
        ({"model.members.bpmf.model.name": "mccl-paper"}, "mccl-paper cannot be blended"),
        ({"training.epochs": 0}, "training.epochs = 0"),
        ({"model.width": 8}, "did you mean model.members.mccl.model.width"),
        ({"model.members.mcl.training.epochs": 3}, "'mcl' is neither a file nor a preset"),
    ],
)
def test_invalid_blend_setting_is_named_in_error(settings, message):
    with pytest.raises(DistmcError, match=message):
        load_config("best", settings)


def test_docs_list_every_setting():
    docs = "".join(
        (REPOSITORY / f"docs/{n}.md").read_text() for n in ("settings", "baselines", "gpu")
    )
    names = {
        name
        for preset in find_presets().keys() - {"best"}
        for name in load_config(preset).to_flat_dict()
    }
    assert [name for name in names if f"`{name}`" not in docs] == []
