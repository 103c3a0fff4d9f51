import importlib
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from distmc.config.models import PaperMCCLSettings, PaperMMMFSettings
from distmc.dataset.pyg import to_pyg
from distmc.models.deep_mmmf.paper import PaperMMMF
from distmc.models.mccl.paper import PaperMCCL
from tests.support import (
    SHARED,
    STARS,
    collate_rows,
    extract_subgraphs,
    make_edge_case_subgraphs,
    make_encoded_table,
    needs_shared,
)


@pytest.fixture
def import_reference(monkeypatch):
    """An importer for the independent PyTorch and PyG implementations of the papers."""
    monkeypatch.syspath_prepend(SHARED / "yardstick")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    torch.manual_seed(0)
    return importlib.import_module


def convert_mccl_weights(reference, get_tensor):
    """Map `get_tensor` of each parameter of `reference` to the layout of `PaperMCCL`."""
    weights = {}
    convs = {f"vgae.encoder.layers.{n}": conv for n, conv in enumerate(reference.encode)}
    for name, conv in (convs | {"denoising.layers.0": reference.first}).items():
        weights |= {f"{name}.{k}": get_tensor(getattr(conv, k)) for k in ("weight", "root", "bias")}
    for n, layer in enumerate(reference.denoise, start=1):
        layer_weights = {
            "weight": get_tensor(layer.weight),
            "root": get_tensor(layer.root.weight).T,
            "bias": get_tensor(layer.root.bias),
            "hidden": get_tensor(layer.score[0].weight).T.reshape(2, 64, 64),
            "hidden_bias": get_tensor(layer.score[0].bias),
            "score": get_tensor(layer.score[2].weight)[0],
        }
        weights |= {f"denoising.layers.{n}.{k}": v for k, v in layer_weights.items()}
    for k in ("weight", "bias"):
        moments = [get_tensor(getattr(linear, k)) for linear in (reference.mean, reference.log_std)]
        weights[f"vgae.moments.{k}"] = torch.cat(moments).t()
        weights |= {f"head.{n}.{k}": get_tensor(getattr(reference.head[n], k)) for n in (0, 2)}
    return weights


def assert_same_gradients(network, expected):
    for name, weight in network.named_parameters():
        atol = 1e-3 * expected[name].abs().max().item()
        torch.testing.assert_close(
            weight.grad.cpu(), expected[name], rtol=1e-3, atol=atol, msg=name
        )


@needs_shared
def test_mccl_matches_pyg_reference(import_reference, device):
    reference = import_reference("plain_mccl").MCCL(STARS.values).eval()
    network = PaperMCCL(PaperMCCLSettings(noise=False), STARS)
    network.load_state_dict(convert_mccl_weights(reference, lambda weight: weight.data))
    rows = make_edge_case_subgraphs()
    graphs = to_pyg(rows)
    graphs.y = (graphs.y - 1) / 4
    prediction, loss = reference(graphs)
    loss.backward()

    output = network.to(device)(collate_rows(network, rows))
    output.loss.backward()
    assert output.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(network, convert_mccl_weights(reference, lambda weight: weight.grad))
    for actual in (output, network.eval()(collate_rows(network, rows))):
        torch.testing.assert_close(actual.prediction_B.cpu().float(), 1 + 4 * prediction)


@needs_shared
def test_deep_mmmf_matches_pytorch_reference(import_reference, device):
    module = import_reference("plain_mmmf")
    reference = module.DeepMMMF(9, 7, 5, 0)
    network = PaperMMMF(PaperMMMFSettings(dropout=0), STARS, 9, 7)
    parameters = dict(zip(network.state_dict(), reference.parameters(), strict=True))

    def convert_weights(get_tensor):
        return {
            k: get_tensor(v).t() if "layers" in k else get_tensor(v) for k, v in parameters.items()
        }

    network.load_state_dict(convert_weights(lambda weight: weight.data))
    triples = np.random.default_rng(0).integers([0, 0, 1], [9, 7, 6], (40, 3))
    user, item, rating = torch.from_numpy(triples).T
    margins = reference(user, item)
    (loss := module.smooth_hinge(margins, rating - 1)).backward()

    output = network.to(device)(collate_rows(network, make_encoded_table(triples).to_batches()[0]))
    output.loss.backward()
    assert output.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert output.level_B.tolist() == (margins <= 0).sum(1).tolist()
    assert_same_gradients(network, convert_weights(lambda weight: weight.grad))


@pytest.mark.parametrize(
    ("views", "weights"),
    [
        (
            "both",
            {"final": 1, "denoising": 1, "vgae": 1, "reconstruction": 2, "kl": 3, "contrast": 5},
        ),
        ("vgae", {"final": 1, "vgae": 1, "reconstruction": 2, "kl": 3}),
        ("denoising", {"final": 1, "denoising": 1}),
    ],
)
def test_ablation_has_expected_loss_terms_and_nonzero_gradients(views, weights):
    network = PaperMCCL(PaperMCCLSettings(views=views, alpha=2, beta=3, contrast=5), STARS)
    output = network(collate_rows(network, make_edge_case_subgraphs()))
    output.loss.backward()
    assert output.terms.keys() == weights.keys()
    expected = sum(weights[name] * term.item() for name, term in output.terms.items())
    assert output.loss.item() == pytest.approx(expected)
    assert all(weight.grad.abs().sum() > 0 for weight in network.parameters())


def test_empty_local_batch_has_zero_loss_and_gradients(device):
    network = PaperMCCL(PaperMCCLSettings(), STARS).to(device)
    output = network(
        replace(collate_rows(network, make_edge_case_subgraphs().take(np.empty(0, int))), total=1)
    )
    output.loss.backward()
    assert output.loss.item() == 0
    assert all(not weight.grad.any() for weight in network.parameters())


def make_star_subgraphs():
    sizes = range(2, 14)
    triples = [(user, size, 1 + size % 5) for size in sizes for user in range(size)]
    return extract_subgraphs(triples, [(20, size, 3) for size in sizes], 21, 14)


@pytest.mark.parametrize("make_subgraphs", [make_edge_case_subgraphs, make_star_subgraphs])
def test_mccl_prediction_is_independent_of_batch(device, make_subgraphs):
    torch.manual_seed(0)
    network, rows = PaperMCCL(PaperMCCLSettings(), STARS).to(device).eval(), make_subgraphs()
    batched = network(collate_rows(network, rows)).prediction_B
    individual = [
        network(collate_rows(network, rows.take([g]))).prediction_B for g in range(len(rows))
    ]
    torch.testing.assert_close(torch.cat(individual).float(), batched.float())
    assert batched.std() > 1e-3
