"""NumPy reference implementations of the centralised optimizers, with P as an explicit matrix."""

import numpy as np
import torch
from torch import nn

import ineq.optim

# Conv2d, Conv1d and Linear weights, a bias, and two weights with fan-in 1.
SHAPES = [(3, 2, 2, 2), (2, 2, 3), (4, 5), (4,), (3, 1), (2, 1, 1, 1)]
CENTERED_INDICES = {False: [0, 1, 2], True: [0]}  # By `conv_only`.
STEP_COUNT = 40
TOLERANCES = {"rtol": 1e-9, "atol": 1e-11}


def project(array):
    fan_in = array[0].size
    matrix = np.eye(fan_in) - np.ones((fan_in, fan_in)) / fan_in
    return (array.reshape(-1, fan_in) @ matrix).reshape(array.shape)


def make_weights(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    # The nonzero mean makes P(λw) differ from λw.
    return [nn.Parameter(torch.randn(s, generator=generator).to(dtype) + 0.5) for s in SHAPES]


def compute_loss(weights, step):
    return sum(torch.sin(weight + step).sum() for weight in weights)


def take_steps(optimizer, steps=range(STEP_COUNT), scheduler=None):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for step in steps:
        optimizer.zero_grad()
        compute_loss(weights, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights


def compute_momentum_direction(g, state, t):
    state["buffer"] = 0.9 * state.get("buffer", 0) + g
    return state["buffer"]


def compute_adam_direction(g, state, t):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    return state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + 1e-8)


def compute_adagrad_direction(g, state, t):
    state["sum"] = state.get("sum", 0) + g**2
    return g / (np.sqrt(state["sum"]) + 1e-10)


def compute_expected_weights(
    compute_direction,
    *,
    centered=CENTERED_INDICES[False],
    coupled=0,
    decoupled=0,
    on="gradient",
    sign=1,
    gamma=1,
    steps=range(STEP_COUNT),
):
    results = []
    for index, weight in enumerate(make_weights()):
        w, state = weight.detach().numpy(), {}
        p = project if index in centered else np.array
        for t, step in enumerate(steps, 1):
            g = sign * np.cos(w + step) + coupled * w
            direction = compute_direction(p(g) if on == "gradient" else g, state, t)
            update = -0.05 * gamma**step * (direction + decoupled * w)
            w = w + (p(update) if on == "update" else update)
        results.append(torch.from_numpy(w))
    return results


PRESETS = {
    "SGD_GC": (compute_momentum_direction, "coupled"),
    "SGD_GCC": (compute_momentum_direction, "coupled"),
    "SGDW_GCC": (compute_momentum_direction, "decoupled"),
    "Adam_GC": (compute_adam_direction, "coupled"),
    "Adam_GCC": (compute_adam_direction, "coupled"),
    "AdamW_GCC": (compute_adam_direction, "decoupled"),
    "Adagrad_GCC": (compute_adagrad_direction, "coupled"),
}


def make_preset(name, weights=None, **options):
    momentum = {"momentum": 0.9} if name.startswith("SGD") else {}
    options = {"lr": 0.05, "weight_decay": 0.1, **momentum, **options}
    return getattr(ineq.optim, name)(weights or make_weights(), **options)


def compute_expected_preset_weights(name, weight_decay=0.1, **options):
    compute_direction, decay = PRESETS[name]
    centered = CENTERED_INDICES[name.endswith("GCC")]
    return compute_expected_weights(
        compute_direction, centered=centered, **{decay: weight_decay}, **options
    )


def compute_weight_sums(weights):
    return torch.cat([weight.detach().flatten(1).sum(1) for weight in weights])
