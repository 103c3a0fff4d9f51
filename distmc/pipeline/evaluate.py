"""Evaluates a trained model, for metrics.json and details.json."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from distmc.config import load_config
from distmc.data.rating_scale import RatingScale
from distmc.dataset.prepared import PreparedDataset
from distmc.evaluation import diagnostics
from distmc.evaluation.ranking import compute_ranking_metrics
from distmc.evaluation.ratings import compute_calibration_error, compute_error_metrics
from distmc.models.context import InferenceContext
from distmc.models.scorer import BiasScorer, Predictions, Scorer
from distmc.ops.precision import use_inference_mode
from distmc.pipeline.dataset_predictor import DatasetPredictor
from distmc.runtime.arrow import get_column, to_record_batch

EXAMPLE_DEGREE = 200  # the thresholds plot shows the user whose degree is nearest to this

Json = dict[str, Any]
Splits = dict[str, pa.Table]


def evaluate_model(predictor: DatasetPredictor) -> tuple[Json, Json]:
    """Evaluate the model of `predictor` and the baselines on the held-out splits of its dataset.

    Returns the content of metrics.json and of details.json. The details and the ranking metrics
    cover the test split, or the validation split if there is none. No other stage scores the test
    split.
    """
    data, scorer = predictor.data, predictor.scorer
    ratings, context = data.ratings, scorer.context
    splits: Splits = {s: ratings.get_table(s) for s in ("valid", "test") if s in ratings.sizes}
    metrics: Json = {split: {} for split in [*splits, "biases"]}
    for split, table in splits.items():
        output = predictor.predict(to_record_batch(table))
        baseline = BiasScorer(context).predict(to_record_batch(table))
        metrics[split] = _compute_metrics(output, table, context.scale)
        metrics["biases"][split] = _compute_metrics(baseline, table, context.scale)
    details = {"part": split} | _compute_diagnostics(output, baseline, table, context)
    details |= _compute_threshold_example(scorer, data)
    user_B, rating_B = get_column(table, "user"), get_column(table, "rating")
    errors = output.prediction - rating_B, output.level - rating_B
    details["sums"] = diagnostics.sum_errors_by_user(ratings.get_ids("user"), user_B, *errors)
    if "new_users" in ratings.sizes:
        _add_new_user_metrics(metrics, scorer, data)
    if data.config.evaluation.ranking:
        _add_ranking_metrics(metrics, predictor, splits)
    return metrics, details


def _add_new_user_metrics(metrics: Json, scorer: Scorer, data: PreparedDataset) -> None:
    """Add the `new_users` metrics to `metrics`, after folding in those users' histories.

    This measures strong generalization. It runs in this process, because each process that adds
    the histories makes its own copy of the graph.
    """
    ratings, table = data.ratings, data.ratings.get_table("new_users")
    sizes = len(ratings.get_ids("user")), len(ratings.get_ids("item"))
    context = scorer.context.with_history(ratings.get_table("history"), sizes)
    for target, model in ((metrics, scorer), (metrics["biases"], BiasScorer(context))):
        output = model.with_context(context).predict(to_record_batch(table))
        target["new_users"] = _compute_metrics(output, table, context.scale)


def _add_ranking_metrics(metrics: Json, predictor: DatasetPredictor, splits: Splits) -> None:
    data = predictor.data
    ratings, config, graph = data.ratings, data.config, data.graph
    split = list(splits)[-1]

    def evaluate_ranking(model: DatasetPredictor) -> dict[str, float]:
        def score_requests(requests: pa.RecordBatch) -> np.ndarray:
            return model.predict(requests).score

        held_out = data.get_pairs(split), pa.concat_tables(splits.values())
        arguments = graph.by_user.get_neighbors, ratings.items, *held_out, ratings.scale
        return compute_ranking_metrics(score_requests, *arguments, config, model.progress)

    metrics[split] |= evaluate_ranking(predictor)
    if len(graph.clock) and any(member.model.has_ranker for member in config.members.values()):
        # With timestamps, time-decayed popularity is a strong ranking baseline.
        trending = replace(predictor, config=load_config("trending"), weights={})
        metrics["trending"] = {split: evaluate_ranking(trending)}


def _compute_metrics(output: Predictions, table: pa.Table, scale: RatingScale) -> dict[str, float]:
    metrics = compute_error_metrics(output.compute_error_sums(table), scale)
    if output.probabilities is not None:
        level_B = scale.find_levels(get_column(table, "rating"))
        metrics["ece"] = compute_calibration_error(output.probabilities, level_B)
    return metrics


def _compute_diagnostics(
    output: Predictions, baseline: Predictions, table: pa.Table, context: InferenceContext
) -> Json:
    rating_B, degrees = get_column(table, "rating"), {}
    errors = {"model": output.prediction - rating_B, "biases": baseline.prediction - rating_B}
    for name, adjacency in zip(("user", "item"), context.graph.adjacencies, strict=True):
        degree_B = adjacency.get_degrees(get_column(table, name))
        degrees[name] = diagnostics.compute_rmse_by_degree(degree_B, errors)
    calibration = diagnostics.compute_calibration(output.prediction, rating_B)
    confusion = diagnostics.compute_confusion(context.scale, rating_B, output.level)
    return {"calibration": calibration, "degrees": degrees} | confusion


@use_inference_mode()
def _compute_threshold_example(scorer: Scorer, data: PreparedDataset) -> Json:
    """Return one user's scores and thresholds, for an MMMF model or the first one in a blend."""
    by_user, scale = scorer.context.graph.by_user, scorer.context.scale
    user = int(np.abs(by_user.degrees - EXAMPLE_DEGREE).argmin())
    if (result := scorer.compute_thresholds(user, by_user.get_neighbors(user))) is None:
        return {}
    score_E, threshold_T = result
    example = {
        "user": data.ratings.get_ids("user")[user].as_py(),
        "ratings": scale.values[by_user.levels[by_user.get_row_slice(user)]].tolist(),
        "scores": score_E.tolist(),
        "thresholds": threshold_T.tolist(),
    }
    return {"thresholds": example}
