import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.runs.split_record import SplitRecord
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.train.config import TrainConfig
from dnnpipe.train.losses import ClassificationLoss, SoftTargets
from dnnpipe.train.targets import SingleLabelEncoding
from tests.helpers import (
    COLORS,
    create_color_image,
    write_classes,
    write_file,
)
from tests.train.helpers import run_train


def test_the_distillation_loss_has_the_gradient_of_hintons():
    torch.manual_seed(0)
    student_logits = torch.randn(4, 3, requires_grad=True)
    teacher_probabilities = (torch.randn(4, 3) / 2).softmax(1)
    labels = torch.tensor([0, 1, 2, 0])
    weights = torch.full([4], 0.5)
    criterion = ClassificationLoss(TrainConfig(), SingleLabelEncoding(("a", "b", "c")), labels)
    soft_targets = SoftTargets(teacher_probabilities, weights, weights, temperature=2)
    label_losses = criterion(student_logits, labels)
    actual = soft_targets.combine_losses(label_losses, criterion, student_logits, torch.arange(4))
    log_probabilities = (student_logits / 2).log_softmax(1)
    divergence = functional.kl_div(log_probabilities, teacher_probabilities, reduction="sum")
    cross_entropy = functional.cross_entropy(student_logits, labels, reduction="sum")
    expected = (cross_entropy + 4 * divergence) / 2
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), student_logits),
        torch.autograd.grad(expected, student_logits),
    )


def test_a_student_learns_from_its_teacher_what_its_own_labels_lack(
    run, unlabeled_directory, tmp_path
):
    """Its few labels are all of gray images. It has another size, and only two of the classes."""
    for number, name in enumerate(["green", "red"] * 2):
        write_file(
            tmp_path / "data/train" / name / f"{number}.png", np.full((8, 8, 3), 90 + number, "B")
        )
    for split in ("val", "test"):
        write_classes(tmp_path / "data" / split, 5, first=200 + 10 * len(split))
        shutil.rmtree(tmp_path / "data" / split / "blue")
    options = {"model": "mlp:192-16-2", "size": 8, "pixels": "unit", "epochs": 40, "lr": 0.01}
    student = run_train(
        tmp_path / "data",
        tmp_path / "run",
        teacher=run.path,
        unlabeled=unlabeled_directory,
        **options,
    )
    assert student.test_accuracy == 1
    assert student.epochs[-1].train_accuracy < 1  # It counts only the images that have labels.


def test_the_teachers_training_images_are_not_held_out(tmp_path):
    data = write_classes(tmp_path / "data", 10)
    first = run_train(data, tmp_path / "first", size=8, epochs=1)
    for file in list(data.glob("*/*.png")):  # The split follows from the names.
        file.rename(file.with_name(f"x{file.name}"))
    second = run_train(data, tmp_path / "second", size=8, epochs=1, teacher=first.path)
    learned, splits = (SplitRecord.read(result.path).splits for result in (first, second))
    held_out = {name.replace("/x", "/") for name in splits["validation"] + splits["test"]}
    assert held_out and held_out.isdisjoint(learned["train"])


def test_multi_label_distillation(run, unlabeled_directory, tmp_path):
    names = list(COLORS)
    rows = ["path,labels"]
    for i in range(45):
        pair = names[i % 3], names[i // 3 % 3]
        write_file(
            tmp_path / f"{i}.png",
            np.hstack([create_color_image(name, i, (6, 12)) for name in pair]),
        )
        rows.append(f"{i}.png,{';'.join(dict.fromkeys(pair))}")
    table = write_file(tmp_path / "labels.csv", "\n".join(rows).encode())
    with pytest.raises(InvalidArgumentError, match="`unlabeled`"):
        run_train(table, tmp_path / "a", unlabeled=unlabeled_directory)
    with pytest.raises(InvalidArgumentError, match="single-label"):
        run_train(table, tmp_path / "a", teacher=run.path)
    first = run_train(table, tmp_path / "a", epochs=25)
    second = run_train(
        table, tmp_path / "b", epochs=15, teacher=first.path, unlabeled=unlabeled_directory
    )
    assert load_classifier(second.path).config.thresholds
    assert second.epochs[-1].train_accuracy > 0.8
