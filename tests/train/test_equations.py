"""Training, checked against the equations of docs/methods.md written out in NumPy."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.runs.split_record import open_splits
from dnnpipe.train import amp, muon, tasks
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.train.config import TrainConfig
from dnnpipe.train.optim import Optimizer, compute_lr_factor
from tests.train.helpers import run_train


def step_sgd(theta, g, alpha, state, t):
    return theta - alpha * g


def step_momentum(theta, g, alpha, state, t):
    state["v"] = 0.9 * state["v"] + alpha * g
    return theta - state["v"]


def step_adagrad(theta, g, alpha, state, t):
    state["S"] = state["S"] + g**2
    return theta - alpha * g / (np.sqrt(state["S"]) + 1e-10)


def step_rmsprop(theta, g, alpha, state, t):
    state["S"] = 0.9 * state["S"] + 0.1 * g**2
    return theta - alpha * g / (np.sqrt(state["S"]) + 1e-6)


def step_adam(theta, g, alpha, state, t):
    state["m"] = 0.9 * state["m"] + 0.1 * g
    state["v"] = 0.999 * state["v"] + 0.001 * g**2
    return theta - alpha * state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + 1e-8)


UPDATE_RULES = {
    "sgd": step_sgd,
    "momentum": step_momentum,
    "adagrad": step_adagrad,
    "rmsprop": step_rmsprop,
    "adam": step_adam,
    "adamw": step_adam,
}


@pytest.mark.parametrize("name", UPDATE_RULES)
@given(st.integers(0, 999), st.floats(1e-3, 1), st.sampled_from([0, 0.1]))
def test_each_optimizer(name, seed, alpha, decay):
    generator = np.random.default_rng(seed)
    layer = torch.nn.Linear(4, 3, bias=False).double()
    theta = generator.normal(size=(3, 4))
    layer.weight.data = torch.tensor(theta)
    optimizer = Optimizer(layer, TrainConfig(optimizer=name, weight_decay=decay))
    state = {"S": 0, "m": 0, "v": 0}
    for t in range(1, 9):
        g = generator.normal(size=(3, 4))
        layer.weight.grad = torch.tensor(g)
        optimizer.step(alpha)
        if name == "adamw":
            theta = UPDATE_RULES[name](theta * (1 - alpha * decay), g, alpha, state, t)
        else:
            theta = UPDATE_RULES[name](theta, g + decay * theta, alpha, state, t)
    np.testing.assert_allclose(layer.weight.detach(), theta, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("row_count", [6, 50])
@pytest.mark.parametrize(("has_bf16", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_muon(monkeypatch, row_count, has_bf16, tolerance):
    monkeypatch.setattr(amp, "has_native_bf16", lambda device: has_bf16)
    generator = np.random.default_rng(0)
    module = torch.nn.Sequential(
        torch.nn.Conv2d(4, row_count, 3, bias=False), torch.nn.Linear(row_count, 2)
    )
    filters = module.to(memory_format=torch.channels_last)[0].weight
    start = filters.detach().numpy().reshape(row_count, 36).copy()
    optimizer = Optimizer(module, TrainConfig(optimizer="muon", weight_decay=0.05))
    theta, m = start, 0
    for _ in range(4):
        g = generator.normal(size=(row_count, 36))
        filters.grad = torch.empty_like(filters).copy_(torch.tensor(g).view(row_count, 4, 3, 3))
        optimizer.step(0.1)
        m = 0.9 * m + 0.1 * g
        x = 0.9 * m + 0.1 * g
        x /= np.linalg.norm(x)
        for _ in range(3):
            a = x @ x.T
            x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
        theta = theta * (1 - 0.1 * 0.05) - 0.1 * 0.2 * np.sqrt(max(row_count, 36)) * x
    error = np.linalg.norm(filters.detach().numpy().reshape(row_count, 36) - theta)
    assert error < tolerance * np.linalg.norm(theta - start)


def test_muon_resumes_from_the_state_of_the_pytorch_optimizer():
    """A released checkpoint holds that state."""
    matrices = [torch.ones(4, 5), torch.ones(4, 5)]
    gradients = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
    options = {"momentum": 0.9, "weight_decay": 0.05}
    reference = torch.optim.Muon(
        matrices[:1], lr=0.1, ns_steps=3, adjust_lr_fn="match_rms_adamw", **options
    )
    matrices[0].grad = gradients[0]
    reference.step()
    optimizer = muon.Muon([matrices[1].copy_(matrices[0])], uses_bf16=False, **options)
    state = copy.deepcopy(reference.state_dict()["state"])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    optimizer.param_groups[0]["lr"] = 0.1
    matrices[0].grad = matrices[1].grad = gradients[1]
    reference.step()
    optimizer.step()
    torch.testing.assert_close(matrices[1], matrices[0], atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "expected_factors"),
    [
        ("constant", [1, 1, 1, 1]),
        ("step", [1, 1, 0.1, 0.01]),
        ("exponential", [1, 0.01**0.1, 0.1, 0.01**0.99]),
        ("cosine", [1, 0.97553, 0.5, 0.00024672]),
        ("one-cycle", [0.05, 0.55, 0.69134, 0.00038548]),
    ],
)
def test_each_schedule(schedule, expected_factors):
    assert [compute_lr_factor(schedule, t, 100) for t in (0, 10, 50, 99)] == pytest.approx(
        expected_factors, 1e-4
    )
    assert compute_lr_factor(schedule, 0, 1) == 1


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


ACTIVATIONS = {
    "sigmoid": (sigmoid, lambda z: sigmoid(z) * (1 - sigmoid(z))),
    "tanh": (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "relu": (lambda z: z.clip(0), lambda z: z > 0),
    "leaky-relu": (lambda z: np.maximum(z, 0.2 * z), lambda z: np.where(z > 0, 1, 0.2)),
}


def compute_loss_and_gradients(x, y, weights, biases, activation, head, loss):
    """The mean loss, and its gradient for each layer's weights and bias."""
    sigma, derivative = ACTIVATIONS[activation]
    a, z = [x], []
    for w, b in zip(weights, biases, strict=True):
        z.append(a[-1] @ w + b)
        a.append(sigma(z[-1]))
    f = sigmoid(z[-1]) if head == "sigmoid" else np.exp(z[-1]) / np.exp(z[-1]).sum(1)[:, None]
    if loss == "mse":
        loss_value = ((f - y) ** 2).sum() / 2
        rest = (f - y) * f if head == "sigmoid" else ((f - y) * f).sum(1)[:, None]
        delta = f * (f - y - rest)
    else:
        loss_value = -(y * np.log(f) + (head == "sigmoid") * (1 - y) * np.log(1 - f)).sum()
        delta = f - y
    gradients = []
    for layer in reversed(range(len(weights))):
        gradients.insert(0, (a[layer].T @ delta / len(x), delta.mean(0)))
        if layer:
            delta = delta @ weights[layer].T * derivative(z[layer - 1])
    return loss_value / len(x), gradients


def read_parameters(run):
    layers = [m for m in load_classifier(run.path).modules() if isinstance(m, torch.nn.Linear)]
    biases = [0 if m.bias is None else m.bias.detach().double().numpy() for m in layers]
    return [m.weight.detach().double().numpy().T for m in layers], biases


@pytest.mark.parametrize(
    ("activation", "head", "loss", "bias"),
    [
        ("sigmoid", "sigmoid", "mse", True),
        ("tanh", "sigmoid", "cross-entropy", False),
        ("relu", "softmax", "cross-entropy", True),
        ("leaky-relu", "softmax", "mse", False),
    ],
)
def test_a_full_batch_step_is_backpropagation(
    stripes, tmp_path, monkeypatch, activation, head, loss, bias
):
    monkeypatch.setattr(tasks, "CPU_MICRO_BATCH_PIXELS", 36 * 50)  # Accumulated over six passes.
    options = {"optimizer": "sgd", "batch_size": "full", "epochs": 1, "label_smoothing": 0}
    options |= {"activation": activation, "head": head, "loss": loss, "bias": bias}
    before = run_train(stripes, tmp_path / "a", model="mlp:36-5-4-3", pixels="unit", **options)
    after = run_train(stripes, tmp_path / "b", init=before.path, lr=0.5, **options)

    samples = open_splits(after.path)["train"]
    x = np.array([sample.source.ravel() for sample in samples]) / 255
    y = np.eye(3)[[int(sample.label) for sample in samples]]
    weights, biases = read_parameters(before)
    loss_value, gradients = compute_loss_and_gradients(
        x, y, weights, biases, activation, head, loss
    )
    for w, b, (dw, db), new_w, new_b in zip(
        weights, biases, gradients, *read_parameters(after), strict=True
    ):
        np.testing.assert_allclose(new_w, w - 0.5 * dw, atol=1e-6)
        np.testing.assert_allclose(new_b, b - 0.5 * db * bias, atol=1e-6)
    [epoch] = after.epochs
    assert (epoch.train_loss, epoch.learning_rate) == pytest.approx((loss_value, 0.5), 1e-5)
    norms = [np.sqrt((dw**2).sum() + bias * (db**2).sum()) for dw, db in gradients]
    assert list(epoch.gradient_norms.values()) == pytest.approx(norms, 1e-3)
