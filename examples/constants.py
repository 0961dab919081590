"""Compare the tightness of three constants on networks trained on MNIST."""

import torch
import torch.nn.functional as F
from torch import nn

import ineq
from examples.common import Split, compute_accuracy, load_mnist, make_argument_parser, print_table

CONSTANTS = ("published", "layerwise", "optimal")


def train_model(model: nn.Module, data: Split, epoch_count: int) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(epoch_count):
        for indices in torch.randperm(len(data.x)).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model(data.x[indices]), data.y[indices]).backward()
            optimizer.step()
    return model


def main(argv: list[str] | None = None) -> None:
    quick = make_argument_parser(__doc__).parse_args(argv).quick
    data, widths = load_mnist(validation=0), [784, *[32 if quick else 256] * 3, 10]
    torch.manual_seed(0)
    networks = {
        "plain, untrained": (ineq.MLP(widths), 0),
        "plain": (ineq.MLP(widths), 10),
        "LayerNorm": (ineq.MLP(widths, norm="layer"), 10),
        "residual": (ineq.MLP(widths, residual=True), 10),
    }
    rows = []
    for name, (model, epoch_count) in networks.items():
        train_model(model, data.train, min(epoch_count, 1) if quick else epoch_count)
        reports = [ineq.check(model, *data.test, f=F.cross_entropy, constant=c) for c in CONSTANTS]
        medians = [f"{report.summary()['tightness_median']:.2f}" for report in reports]
        rows.append([name, f"{compute_accuracy(model, data.test):.1f}%", *medians])
    print_table(["Network", "Test accuracy", *CONSTANTS], rows)


if __name__ == "__main__":
    main()
