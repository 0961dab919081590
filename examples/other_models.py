"""Check the bound on models from other libraries, and on three custom modules."""

import argparse
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn import datasets, neural_network, preprocessing
from torch import Tensor, nn
from torch.distributions import Categorical

import ineq
from examples.common import print_table


class Problem(NamedTuple):
    """The arguments of `ineq.check`."""

    model: nn.Module
    x: Any
    y: Tensor | None = None
    f: Callable[..., Tensor] | None = None


def train_problem(problem: Problem, step_count: int = 100, lr: float = 3e-3) -> Problem:
    """Train `problem.model` in place with full-batch Adam, and leave it in evaluation mode."""
    model, x, y, f = problem
    assert f is not None
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(step_count):
        optimizer.zero_grad()
        f(model(*x) if isinstance(x, tuple) else model(x), y).backward()
        optimizer.step()
    model.eval()
    return problem


def load_standardized(load_dataset: Callable[..., Any]) -> tuple[Any, Any]:
    features, targets = load_dataset(return_X_y=True)
    return preprocessing.scale(features), targets


def train_on_breast_cancer(model: nn.Module) -> Problem:
    x, y = (
        torch.tensor(array, dtype=torch.float32)
        for array in load_standardized(datasets.load_breast_cancer)
    )
    return train_problem(
        Problem(model, x, y[:, None], F.binary_cross_entropy_with_logits), step_count=30
    )


def build_rtdl_mlp_problem() -> Problem:
    from rtdl_revisiting_models import MLP

    return train_on_breast_cancer(MLP(d_in=30, d_out=1, n_blocks=2, d_block=64, dropout=0.1))


def build_rtdl_resnet_problem() -> Problem:
    from rtdl_revisiting_models import ResNet

    sizes = {"d_block": 32, "d_hidden": None, "d_hidden_multiplier": 2.0}
    return train_on_breast_cancer(
        ResNet(d_in=30, d_out=1, n_blocks=2, dropout1=0.15, dropout2=0.0, **sizes)
    )


def fit_estimator(estimator: Any, x: Any, y: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # `ineq.check` does not need convergence.
        return estimator.set_params(max_iter=60, random_state=0).fit(x, y)


def build_sklearn_classifier_problem(load_dataset: Callable[..., Any]) -> Problem:
    x, y = load_standardized(load_dataset)
    model = ineq.MLP.from_sklearn(fit_estimator(neural_network.MLPClassifier((32, 16)), x, y))
    return Problem(model, torch.tensor(x), torch.tensor(y), lambda p, y: F.nll_loss(p.log(), y))


def build_sklearn_regressor_problem() -> Problem:
    x, y = load_standardized(datasets.load_diabetes)
    y = preprocessing.scale(y)
    model = ineq.MLP.from_sklearn(
        fit_estimator(
            neural_network.MLPRegressor(hidden_layer_sizes=(32, 16), activation="tanh"), x, y
        )
    )
    return Problem(model, torch.tensor(x), torch.tensor(y)[:, None], F.mse_loss)


def build_gpt2_feed_forward_problem() -> Problem:
    """Return the third block's MLP and its inputs for one sentence, with one sample per token."""
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilgpt2"
    transformer, block_inputs = AutoModel.from_pretrained(name), []
    block = transformer.h[2].mlp
    sentence = "A penalty on the gradient of the weights also holds down that of the input."
    with (
        block.register_forward_pre_hook(lambda _, inputs: block_inputs.append(inputs[0][0])),
        torch.no_grad(),
    ):
        transformer(**AutoTokenizer.from_pretrained(name)(sentence, return_tensors="pt"))
    return Problem(block, block_inputs[0], f=lambda u: u.square().mean(1))


class SineLayer(nn.Module):
    def __init__(self, in_features: int, out_features: int, is_first: bool = False) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        init_bound = 1 / in_features if is_first else math.sqrt(6 / in_features) / 30
        nn.init.uniform_(self.linear.weight, -init_bound, init_bound)

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(30 * self.linear(x))


def build_siren_problem() -> Problem:
    """Fit one digit image as a function from pixel coordinates to intensity."""
    model = nn.Sequential(SineLayer(2, 32, is_first=True), SineLayer(32, 32), nn.Linear(32, 1))
    axis = torch.linspace(-1, 1, 8)
    image = torch.tensor(datasets.load_digits().data[3] / 16, dtype=torch.float32)
    return train_problem(
        Problem(model, torch.cartesian_prod(axis, axis), image[:, None], F.mse_loss), 20, 1e-4
    )


class Discriminator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        spectral_norm = nn.utils.parametrizations.spectral_norm
        self.main = nn.Sequential(
            spectral_norm(nn.Linear(64, 48)),
            nn.LeakyReLU(0.2, inplace=True),
            spectral_norm(nn.Linear(48, 24)),
            nn.LeakyReLU(0.2, inplace=True),
            spectral_norm(nn.Linear(24, 1)),
            nn.Sigmoid(),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.main(images.view(images.size(0), -1)).squeeze(1)


def build_discriminator_problem() -> Problem:
    real = torch.tensor(datasets.load_digits().images[:128, None] / 16, dtype=torch.float32)
    is_real = (torch.arange(256) < 128).float()
    return train_problem(
        Problem(Discriminator(), torch.cat([real, torch.rand_like(real)]), is_real, nn.BCELoss())
    )


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = nn.Linear(32, 3), nn.Linear(32, 1)
        self.body = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())

    def forward(self, state: Tensor) -> tuple[Categorical, Tensor]:
        features = self.body(state.float())
        return Categorical(logits=self.actor(features)), self.critic(features).squeeze(-1)


def build_actor_critic_problem() -> Problem:
    def compute_loss(output: tuple[Categorical, Tensor], y: Tensor) -> Tensor:
        (policy, value), (action, reward) = output, y.unbind(1)
        policy_objective = policy.log_prob(action) * (reward - value).detach()
        return (
            -policy_objective.mean()
            + 0.5 * F.mse_loss(value, reward)
            - 0.01 * policy.entropy().mean()
        )

    states, actions = torch.randn(256, 4), torch.randint(3, (256,))
    rewards = states.gather(1, actions[:, None])[:, 0]
    return train_problem(
        Problem(ActorCritic(), states, torch.stack([actions, rewards], 1), compute_loss),
        step_count=30,
    )


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "rtdl MLP": build_rtdl_mlp_problem,
    "rtdl ResNet": build_rtdl_resnet_problem,
    "scikit-learn, two classes": lambda: build_sklearn_classifier_problem(
        datasets.load_breast_cancer
    ),
    "scikit-learn, three classes": lambda: build_sklearn_classifier_problem(datasets.load_wine),
    "scikit-learn regressor": build_sklearn_regressor_problem,
    "SIREN": build_siren_problem,
    "discriminator with spectral_norm": build_discriminator_problem,
    "actor-critic": build_actor_critic_problem,
    "distilgpt2 feed-forward": build_gpt2_feed_forward_problem,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {'; '.join(PROBLEMS)}")
    rows = []
    for name in parser.parse_args(argv).names or PROBLEMS:
        torch.manual_seed(0)
        model, x, y, f = PROBLEMS[name]()
        constants = "published", "layerwise", "optimal"
        reports = [ineq.check(model, x, y, f=f, constant=constant) for constant in constants]
        print(f"{name}\n{reports[0]}\n")
        rows.append([name, *(f"{r.summary()['tightness_median']:.3g}" for r in reports)])
    print_table(["Median tightness", "published", "layerwise", "optimal"], rows)


if __name__ == "__main__":
    main()
