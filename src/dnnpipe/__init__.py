"""Train an image classifier in PyTorch, export it to ONNX, and run it with cv2.dnn."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dnnpipe.errors import (
    BackendError,
    DatasetError,
    DnnpipeError,
    ExportError,
    InvalidArgumentError,
    MissingExtraError,
    ModelFileError,
    OutputError,
    OutputExistsError,
    PictureError,
    RunDirectoryError,
    TrainingError,
    explain_missing_extra,
)
from dnnpipe.version import __version__ as __version__

if TYPE_CHECKING:
    from dnnpipe.api.classifier import Classifier
    from dnnpipe.api.dataframe import to_dataframe
    from dnnpipe.api.ray import classify_on_ray
    from dnnpipe.auditing.result import AuditIssue, AuditResult
    from dnnpipe.data.failure import Failure
    from dnnpipe.export.accuracy import AccuracyDrop
    from dnnpipe.export.exporter import export_model
    from dnnpipe.export.inspection import InspectionResult, inspect_model
    from dnnpipe.export.result import ExportResult, Throughput
    from dnnpipe.export.shrink_result import CandidateResult, NothingFasterError, ShrinkResult
    from dnnpipe.infer.benchmark import BenchmarkResult, bench
    from dnnpipe.infer.cluster_result import Cluster, ClusterMember, ClusterResult
    from dnnpipe.infer.prediction import ClassScore, Prediction
    from dnnpipe.infer.probe import BackendStatus, list_backends
    from dnnpipe.infer.ray.summary import RayResult
    from dnnpipe.infer.regions import Region
    from dnnpipe.metrics.comparison import (
        ChangedImage,
        ClassChange,
        ComparedModel,
        ComparisonResult,
    )
    from dnnpipe.metrics.evaluation import (
        ClassMetrics,
        ConfusionCell,
        EvaluationResult,
        ThresholdSuggestion,
    )
    from dnnpipe.metrics.ood import OodMetrics
    from dnnpipe.metrics.predictions import ImageResult
    from dnnpipe.metrics.robustness import CorruptionMetrics
    from dnnpipe.models.metadata import ModelMetadata
    from dnnpipe.models.runtime import Runtime
    from dnnpipe.runs.history import EpochMetrics, TrainingResult, Trial
    from dnnpipe.train.trainer import Callback
    from dnnpipe.workflows.audit import audit
    from dnnpipe.workflows.cluster import cluster_pictures
    from dnnpipe.workflows.comparison import compare
    from dnnpipe.workflows.evaluation import evaluate
    from dnnpipe.workflows.shrink.shrinker import shrink_model
    from dnnpipe.workflows.training import train_model

__all__ = [
    "AccuracyDrop",
    "AuditIssue",
    "AuditResult",
    "BackendError",
    "BackendStatus",
    "BenchmarkResult",
    "Callback",
    "CandidateResult",
    "ChangedImage",
    "ClassChange",
    "ClassMetrics",
    "ClassScore",
    "Classifier",
    "Cluster",
    "ClusterMember",
    "ClusterResult",
    "ComparedModel",
    "ComparisonResult",
    "ConfusionCell",
    "CorruptionMetrics",
    "DatasetError",
    "DnnpipeError",
    "EpochMetrics",
    "EvaluationResult",
    "ExportError",
    "ExportResult",
    "Failure",
    "ImageResult",
    "InspectionResult",
    "InvalidArgumentError",
    "MissingExtraError",
    "ModelFileError",
    "ModelMetadata",
    "NothingFasterError",
    "OodMetrics",
    "OutputError",
    "OutputExistsError",
    "PictureError",
    "Prediction",
    "RayResult",
    "Region",
    "RunDirectoryError",
    "Runtime",
    "ShrinkResult",
    "ThresholdSuggestion",
    "Throughput",
    "TrainingError",
    "TrainingResult",
    "Trial",
    "audit",
    "bench",
    "classify_on_ray",
    "cluster_pictures",
    "compare",
    "evaluate",
    "export_model",
    "inspect_model",
    "list_backends",
    "shrink_model",
    "to_dataframe",
    "train_model",
]

# Imported on first use, so that `--help` is fast and classifying never loads torch.
_MODULE_BY_NAME = {
    "AccuracyDrop": "export.accuracy",
    "AuditIssue": "auditing.result",
    "AuditResult": "auditing.result",
    "BackendStatus": "infer.probe",
    "BenchmarkResult": "infer.benchmark",
    "Callback": "train.trainer",
    "CandidateResult": "export.shrink_result",
    "ChangedImage": "metrics.comparison",
    "ClassChange": "metrics.comparison",
    "ClassMetrics": "metrics.evaluation",
    "ClassScore": "infer.prediction",
    "Classifier": "api.classifier",
    "Cluster": "infer.cluster_result",
    "ClusterMember": "infer.cluster_result",
    "ClusterResult": "infer.cluster_result",
    "ComparedModel": "metrics.comparison",
    "ComparisonResult": "metrics.comparison",
    "ConfusionCell": "metrics.evaluation",
    "CorruptionMetrics": "metrics.robustness",
    "EpochMetrics": "runs.history",
    "EvaluationResult": "metrics.evaluation",
    "ExportResult": "export.result",
    "Failure": "data.failure",
    "ImageResult": "metrics.predictions",
    "InspectionResult": "export.inspection",
    "ModelMetadata": "models.metadata",
    "NothingFasterError": "export.shrink_result",
    "OodMetrics": "metrics.ood",
    "Prediction": "infer.prediction",
    "RayResult": "infer.ray.summary",
    "Region": "infer.regions",
    "Runtime": "models.runtime",
    "ShrinkResult": "export.shrink_result",
    "ThresholdSuggestion": "metrics.evaluation",
    "Throughput": "export.result",
    "TrainingResult": "runs.history",
    "Trial": "runs.history",
    "audit": "workflows.audit",
    "bench": "infer.benchmark",
    "classify_on_ray": "api.ray",
    "cluster_pictures": "workflows.cluster",
    "compare": "workflows.comparison",
    "evaluate": "workflows.evaluation",
    "export_model": "export.exporter",
    "inspect_model": "export.inspection",
    "list_backends": "infer.probe",
    "shrink_model": "workflows.shrink.shrinker",
    "to_dataframe": "api.dataframe",
    "train_model": "workflows.training",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'dnnpipe' has no attribute {name!r}")
        with explain_missing_extra():
            return getattr(import_module(f"dnnpipe.{_MODULE_BY_NAME[name]}"), name)
