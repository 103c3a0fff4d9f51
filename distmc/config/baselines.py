"""Settings of the baseline models."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from distmc.config.base import Count, Fraction, Weight
from distmc.config.models import ModelSettings, Widths

MAX_KEYWORDS = 10  # per review


class BiasPredictorSettings(ModelSettings):
    """A model that predicts ratings from the biases and may add a ranking `score`."""

    probabilistic = uses_gradients = False


class BiasesSettings(BiasPredictorSettings):
    implementation = "distmc.models.baselines.bias_model:BiasModel"

    name: Literal["biases"] = "biases"


class PopularitySettings(BiasPredictorSettings):
    implementation = "distmc.models.baselines.popularity:Popularity"
    has_ranker = True

    name: Literal["popularity"] = "popularity"


class TrendingSettings(BiasPredictorSettings):
    implementation = "distmc.models.baselines.popularity:Trending"
    uses_time = has_ranker = True

    name: Literal["trending"] = "trending"
    days: PositiveFloat = 14.0  # time constant of the exponential decay


class EASESettings(BiasPredictorSettings):
    implementation = "distmc.models.baselines.ease:EASE"
    has_ranker = True
    inductive = (True, False)

    name: Literal["ease"] = "ease"
    penalties: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (20.0, 100.0, 500.0)


class LightGCNSettings(BiasPredictorSettings):
    implementation = "distmc.models.baselines.lightgcn:LightGCN"
    has_ranker = uses_gradients = True

    rank: Count = 64
    layers: Count = 3
    contrast: Weight = 0.1
    temperature: PositiveFloat = 0.2


class SGLSettings(LightGCNSettings):
    name: Literal["sgl"] = "sgl"
    edge_dropout: Fraction = 0.1


class SimGCLSettings(LightGCNSettings):
    name: Literal["simgcl"] = "simgcl"
    jitter: Weight = 0.1  # L2 norm of the noise added to each embedding


class PointPredictorSettings(ModelSettings):
    """A model that predicts a rating, but no distribution over the rating levels."""

    probabilistic = False


class RelationalSettings(PointPredictorSettings):
    input_type = "subgraphs"

    width: Count = 32
    layers: Count = 4
    bases: Count = 4  # number of basis matrices that the per-level weights share
    smoothing: Weight = 0.001  # penalty on the weight difference of adjacent levels
    edge_dropout: Fraction = 0.2
    dropout: Fraction = 0.5


class IGMCSettings(RelationalSettings):
    implementation = "distmc.models.baselines.igmc:IGMC"

    name: Literal["igmc"] = "igmc"


class KGMCSettings(RelationalSettings):
    implementation = "distmc.models.baselines.kgmc:KGMC"
    uses_text = True

    name: Literal["kgmc"] = "kgmc"
    keywords: Annotated[int, Field(ge=1, le=MAX_KEYWORDS)] = 5  # keywords used per review
    shared: Count = 1  # minimum number of common keywords for an edge


class EmbeddingSettings(PointPredictorSettings):
    inductive = (False, False)

    rank: Count = 32
    penalty: Weight = 10.0  # weight of |embedding|^2 / 2, relative to the summed loss


class MMMFSettings(EmbeddingSettings):
    implementation = "distmc.models.baselines.mmmf:MMMF"

    name: Literal["mmmf"] = "mmmf"


class EnsembleMMMFSettings(EmbeddingSettings):
    implementation = "distmc.models.baselines.mmmf:MMMF"

    name: Literal["e-mmmf"] = "e-mmmf"
    size: Count = 8
    left_out: Fraction = 0.1  # fraction of the ratings withheld from each ensemble member


class HMFSettings(EmbeddingSettings):
    implementation = "distmc.models.baselines.mmmf:HMF"

    name: Literal["hmf"] = "hmf"


class PMFSettings(EmbeddingSettings):
    implementation = "distmc.models.baselines.pmf:PMF"

    name: Literal["pmf"] = "pmf"


class NCFSettings(EmbeddingSettings):
    implementation = "distmc.models.baselines.pmf:NCF"

    name: Literal["ncf"] = "ncf"
    tower: Widths = (64, 32)
    dropout: Fraction = 0.1


class AutoRecSettings(PointPredictorSettings):
    implementation = "distmc.models.baselines.autorec:AutoRec"
    input_type = "histories"
    inductive = (True, False)

    name: Literal["autorec"] = "autorec"
    width: Count = 128
    asked: Annotated[float, Field(gt=0, lt=1)] = 0.3  # fraction of each history masked as targets


class DMFSettings(PointPredictorSettings):
    implementation = "distmc.models.baselines.dmf:DMF"

    name: Literal["dmf"] = "dmf"
    # Two or more widths, so that a final ReLU keeps the cosine non-negative.
    tower: Annotated[Widths, Field(min_length=2)] = (64, 64)
    dropout: Fraction = 0.1
