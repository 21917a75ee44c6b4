"""Converting between networks and a run's two safetensors files. `runs` writes the files."""

from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from dnnpipe.errors import InvalidArgumentError, RunDirectoryError, summarize_error
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.ood import OodDetector
from dnnpipe.runs.directory import RunDirectory, parse_run_document
from dnnpipe.runs.history import EpochMetrics, get_best_epoch
from dnnpipe.runs.layout import METADATA_KEY, STATE_FILE, WEIGHTS_FILE
from dnnpipe.runs.schema import StateMetadata, WeightsMetadata
from dnnpipe.runs.split_record import DIGEST_LENGTH, SplitRecord
from dnnpipe.train.config_io import TrainSettings
from dnnpipe.utils.documents import Document
from dnnpipe.utils.logging import logger
from dnnpipe.utils.manifest import hash_file

_OOD_PREFIX = "ood/"

StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """Everything that the next epoch depends on, and the best epoch's weights."""

    epochs: list[EpochMetrics]
    notes: dict[str, str]
    model_state: StateDict
    optimizer_state: StateDict
    best_model_state: StateDict

    @classmethod
    def read(cls, directory: Path) -> "Checkpoint":
        metadata, tensors = _read_safetensors(directory / STATE_FILE, StateMetadata)
        groups: dict[str, StateDict] = {"network": {}, "optimizer": {}, "best": {}}
        for key, tensor in tensors.items():
            prefix, _, name = key.partition("/")
            groups[prefix][name] = tensor
        return cls(
            epochs=metadata.epochs,
            notes=metadata.notes,
            model_state=groups["network"],
            optimizer_state=groups["optimizer"],
            best_model_state=groups["best"],
        )

    def serialize_state(self) -> bytes:
        """The content of STATE_FILE."""
        groups = {
            "network": self.model_state,
            "optimizer": self.optimizer_state,
            "best": self.best_model_state,
        }
        tensors = {
            f"{prefix}/{name}": tensor
            for prefix, state_dict in groups.items()
            for name, tensor in state_dict.items()
        }
        return _serialize_safetensors(tensors, StateMetadata(epochs=self.epochs, notes=self.notes))

    def serialize_best_weights(
        self,
        model_config: ModelConfig,
        ood_detector: OodDetector | None = None,
        *,
        is_finished: bool,
    ) -> bytes:
        """The content of WEIGHTS_FILE."""
        metadata = WeightsMetadata(
            blueprint=model_config,
            epoch=get_best_epoch(self.epochs).epoch,
            finished=is_finished,
            ood_stages=ood_detector.stage_names if ood_detector else None,
        )
        ood_tensors = {
            _OOD_PREFIX + name: torch.from_numpy(array)
            for name, array in (ood_detector.to_tensors() if ood_detector else {}).items()
        }
        return _serialize_safetensors(self.best_model_state | ood_tensors, metadata)


@dataclass(frozen=True)
class EarlierRun:
    """A run to start from (`init`) or to distill (`teacher`).

    Attributes:
        learned_ids: The images that it was trained on, which would inflate the new run's accuracy:
            their content digests or, in format version 1, their names.
        learned_validation_ids: The digests of its validation images, if it was fitted to those too.
        is_few_shot: Whether it only solved for the classifier layer.
    """

    model_config: ModelConfig
    state_dict: StateDict
    learned_ids: frozenset[str]
    learned_validation_ids: frozenset[str]
    weights_digest: str
    is_few_shot: bool

    @classmethod
    def read(cls, directory: Path, parameter: str) -> "EarlierRun":
        """`parameter` is the option that named `directory`."""
        if not directory.is_dir():
            advice = ". Give a pretrained network as `model`" if parameter == "init" else ""
            raise InvalidArgumentError(
                parameter, f"there is no run directory {directory} for `{parameter}`{advice}"
            )
        model = load_classifier(directory)
        record = SplitRecord.read(directory)
        weights_digest = hash_file(directory / WEIGHTS_FILE)
        settings = RunDirectory(directory).read_settings(TrainSettings)
        return cls(
            model_config=model.config,
            state_dict=dict(model.body.state_dict()),
            learned_ids=frozenset(record.learnt or record.splits["train"]),
            learned_validation_ids=frozenset(record.trained_validation_digests),
            weights_digest=weights_digest[:DIGEST_LENGTH],
            is_few_shot=settings is not None and settings.recipe.few_shot,
        )


def load_classifier(directory: Path) -> ImageClassifier:
    """The network of a run's best epoch, in evaluation mode."""
    path = directory / WEIGHTS_FILE
    is_pending = RunDirectory(directory).is_pending
    if not path.is_file():
        problem = f"has no {WEIGHTS_FILE}" if directory.is_dir() else "is not a directory"
        advice = "expected a directory that `dnnpipe train` wrote"
        if is_pending:
            advice = "finish its training with `resume=True`"
        raise RunDirectoryError(f"{directory} {problem}; {advice}")
    metadata, state_dict = _read_safetensors(path, WeightsMetadata)
    ood_tensors = {
        name.removeprefix(_OOD_PREFIX): state_dict.pop(name).numpy()
        for name in list(state_dict)
        if name.startswith(_OOD_PREFIX)
    }
    try:
        model = ImageClassifier(metadata.blueprint)
        model.body.load_state_dict(state_dict)
        if metadata.ood_stages is not None:
            model.ood_detector = OodDetector.from_tensors(metadata.ood_stages, ood_tensors)
    except (KeyError, RuntimeError, ValueError) as error:
        raise RunDirectoryError(f"{path} is damaged: {summarize_error(error)}") from error
    if is_pending:
        logger.warning(
            f"{directory} still holds the run that a later, unfinished one is to replace"
        )
    if not metadata.finished:
        logger.warning(f"{directory} did not finish; using its best epoch so far, {metadata.epoch}")
    return model.eval()


def copy_state_dict(state_dict: StateDict) -> StateDict:
    """A copy that safetensors accepts: contiguous, and with no memory shared by tied weights."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in state_dict.items()
    }


def _serialize_safetensors(tensors: StateDict, metadata: BaseModel) -> bytes:
    return safetensors.torch.save(tensors, {METADATA_KEY: metadata.model_dump_json()})


def _read_safetensors(path: Path, schema: type[Document]) -> tuple[Document, StateDict]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata_text = (file.metadata() or {}).get(METADATA_KEY, "")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise RunDirectoryError(f"{path} is damaged: {summarize_error(error)}") from error
    return parse_run_document(schema, metadata_text, path), tensors
