"""The inputs that the runs of one command share: the dataset, the `init` run and the `teacher`."""

from functools import cached_property
from pathlib import Path

from torch import Tensor

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.data.readers.roles import ColumnNames
from dnnpipe.data.sample import Sample
from dnnpipe.data.summary import log_dataset_summary
from dnnpipe.errors import DatasetError, InvalidArgumentError
from dnnpipe.runs.directory import RunDirectory
from dnnpipe.runs.split_record import SplitNames, SplitRecord
from dnnpipe.train.architectures import DEFAULT_BACKBONE
from dnnpipe.train.checkpoint import EarlierRun
from dnnpipe.train.config import Hyperparameters
from dnnpipe.train.dataset import DatasetSource, TrainingDataset, create_dataset
from dnnpipe.train.distillation import Teacher
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.train.few_shot_options import load_foundation_weights
from dnnpipe.train.pretrained_weights import load_small_photo_weights
from dnnpipe.train.unlabeled import find_unlabeled_samples


class TrainingInputs:
    """Loads each input when it is first needed, and keeps it for the next run.

    Args:
        data: A dataset, or a run directory that stands for its own splits.
        output_directory: The directory that the command writes. It also holds the decoded images
            if there is no cache directory.
        context: The device and the other processes.
        columns: The table column for each role.
    """

    def __init__(
        self,
        data: Path,
        output_directory: Path,
        context: DistributedContext,
        columns: ColumnNames | None = None,
    ):
        self.source = DatasetSource(data, columns)
        self.context = context
        self._output_directory = output_directory
        self._earlier_runs: dict[str, EarlierRun] = {}
        self._teachers: dict[str, Teacher] = {}
        self._dataset: TrainingDataset | None = None
        self._resize_config: ResizeConfig | None = None

    def load_dataset(
        self,
        resize_config: ResizeConfig,
        options: Hyperparameters,
        split_names: SplitNames | None = None,
    ) -> TrainingDataset:
        """Decode the dataset and `options.unlabeled`, unless they are loaded at this size.

        The first call fixes the splits, as `split_names` if they are given. Later calls keep them,
        so that every trial is ranked on the same images.
        """
        if self._dataset and self._resize_config == resize_config:
            return self._dataset
        # Stored splits need no earlier run, which may have been deleted.
        learned_ids = set() if split_names else self._collect_learned_ids(options)
        if self._dataset:
            split_names = self._dataset.get_split_names()
        self.unload_dataset()

        def load_and_get_digest() -> str:
            self._dataset = self._create_dataset(resize_config, options, split_names, learned_ids)
            return self._dataset.digest

        if len(set(self.context.run_on_all(load_and_get_digest))) > 1:
            raise DatasetError(
                f"the processes read different images from {self.source.data}; every machine "
                f"needs the same data, and the same versions of OpenCV and Pillow"
            )
        self._resize_config = resize_config
        assert self._dataset
        return self._dataset

    def unload_dataset(self) -> None:
        """Free the images, and let the next `load_dataset` choose new splits."""
        self._dataset = None
        self._resize_config = None

    def create_split_record(
        self, dataset: TrainingDataset, options: Hyperparameters
    ) -> SplitRecord:
        def collect_digests(indices: Tensor) -> set[str]:
            return {dataset.content_digests[index] for index in indices.tolist()}

        learned_ids = collect_digests(dataset.fit_indices)
        earlier_ids = self._collect_learned_ids(options)
        validation_ids = set()
        if self.trains_on_validation(dataset, options):
            validation_ids = collect_digests(dataset.split_indices["validation"])
        # Validation would reject file names that are not UTF-8.
        return SplitRecord.model_construct(
            data=self.source.dataset_path,
            splits=dataset.get_split_names(),
            learnt=sorted(learned_ids | earlier_ids),
            trained_validation_digests=sorted(validation_ids),
            earlier_splits=[
                run.model_config.split
                for run in self.list_earlier_runs(options)
                if run.model_config.split and run.learned_validation_ids <= earlier_ids
            ],
            columns=dict(self.source.columns),
        )

    def cross_validates(self, options: Hyperparameters) -> bool:
        """A validation split that the user made is used as it is."""
        return options.few_shot and "validation" not in self.source.splits

    def trains_on_validation(self, dataset: TrainingDataset, options: Hyperparameters) -> bool:
        """Without a test split, `eval` and the report need the validation split held out."""
        return self.cross_validates(options) and "test" in dataset.split_indices

    @cached_property
    def has_foundation_weights(self) -> bool:
        """It is cached, so that all trials of a sweep train the same network."""
        return all(self.context.run_on_all(load_foundation_weights))

    @cached_property
    def has_small_photo_weights(self) -> bool:
        return all(self.context.run_on_all(lambda: load_small_photo_weights(DEFAULT_BACKBONE)))

    def list_unlabeled_samples(self, options: Hyperparameters) -> list[Sample]:
        if not options.unlabeled:
            return []
        source = self.source
        return find_unlabeled_samples(
            Path(options.unlabeled), source.dataset_path, source.class_names
        )

    def get_init_run(self, options: Hyperparameters) -> EarlierRun | None:
        return self._get_earlier_run(options.init, "init") if options.init else None

    def get_teacher(self, options: Hyperparameters) -> Teacher | None:
        if not options.teacher:
            return None
        if options.teacher not in self._teachers:
            run = self._get_earlier_run(options.teacher, "teacher")
            self.source.encoding.validate_teacher(run.model_config)
            self._teachers[options.teacher] = Teacher(
                run, self.source.dataset_path, self._output_directory, self.context
            )
        return self._teachers[options.teacher]

    def get_teacher_digest(self, options: Hyperparameters) -> str | None:
        if not options.teacher:
            return None
        return self._get_earlier_run(options.teacher, "teacher").weights_digest

    def list_earlier_runs(self, options: Hyperparameters) -> list[EarlierRun]:
        """The `init` run, then the `teacher` run, of those that are set."""
        paths = {"init": options.init, "teacher": options.teacher}
        return [self._get_earlier_run(path, name) for name, path in paths.items() if path]

    def _collect_learned_ids(self, options: Hyperparameters) -> set[str]:
        """The images that the earlier runs were trained on, which must not be held out."""
        ids = {image for run in self.list_earlier_runs(options) for image in run.learned_ids}
        # A student gets neither the teacher's weights, nor its predictions for held-out images.
        if init_run := self.get_init_run(options):
            ids |= init_run.learned_validation_ids
        return ids

    def _get_earlier_run(self, path: str, parameter: str) -> EarlierRun:
        if RunDirectory(self._output_directory).would_replace(Path(path)):
            raise InvalidArgumentError(
                "out", f"the run in `out` would replace the `{parameter}` run; choose another `out`"
            )
        if path not in self._earlier_runs:
            self._earlier_runs[path] = self.context.run_on_primary(
                lambda: EarlierRun.read(Path(path), parameter)
            )
        return self._earlier_runs[path]

    def _create_dataset(
        self,
        resize_config: ResizeConfig,
        options: Hyperparameters,
        split_names: SplitNames | None,
        learned_ids: set[str],
    ) -> TrainingDataset:
        dataset = create_dataset(
            self.source,
            resize_config,
            device=self.context.device,
            scratch_directory=self._output_directory,
            validation_fraction=options.validation,
            split_names=split_names,
            learned_ids=learned_ids,
            unlabeled_samples=self.list_unlabeled_samples(options),
        )
        log_dataset_summary(
            dataset.samples,
            dataset.pixel_digests,
            dataset.duplicate_groups,
            {split: indices.tolist() for split, indices in dataset.split_indices.items()},
            self.source.class_names,
        )
        return dataset
