"""Train an MLP on scikit-learn's digits and check the bound on its test images."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import ineq


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    permutation = torch.randperm(len(images))
    x, y = (
        torch.tensor(images / 16, dtype=torch.float32)[permutation],
        torch.tensor(labels)[permutation],
    )
    train_slice, test_slice = slice(360, None), slice(360)

    model = ineq.MLP([64, 128, 128, 10], activation="relu")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(x[train_slice]), y[train_slice]).backward()
        optimizer.step()

    accuracy = (model(x[test_slice]).argmax(1) == y[test_slice]).float().mean()
    print(f"A 64-128-128-10 ReLU network on digits, test accuracy {accuracy:.1%}.\n")
    print(ineq.check(model, x[test_slice], y[test_slice], f=F.cross_entropy))


if __name__ == "__main__":
    main()
