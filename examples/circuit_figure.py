"""Draw a gated residual block beside its circuit."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from PIL import Image

from examples.common import parse_arguments

Point = tuple[float, float]

LINE_COLOR, INCLUDED_COLOR, SHORTED_COLOR = "0.1", "#1f62a8", "0.55"
FILL_COLORS = {LINE_COLOR: "white", INCLUDED_COLOR: "#e3eefa", SHORTED_COLOR: "0.95"}
# Both panels share these coordinates, so that each layer is aligned with its resistor.
SKIP_X, GATE_X, BRANCH_X, UP_X = 0.0, 1.3, 2.1, 2.9
INPUT_Y, IN_Y, FORK_Y, SPLIT_Y = 10.1, 9.0, 8.0, 7.45
GATE_Y, MERGE_Y, OUT_Y, OUTPUT_Y = 6.55, 4.5, 1.35, 0.2


def draw_wire(axes: Axes, *points: Point, color: str = LINE_COLOR, has_arrow: bool = False) -> None:
    axes.plot(*zip(*points[: len(points) - has_arrow], strict=True), color=color, lw=1.8)
    if has_arrow:
        arrow_patch = FancyArrowPatch(
            points[-2], points[-1], arrowstyle="-|>", shrinkA=0, shrinkB=13
        )
        arrow_patch.set(color=color, linewidth=1.8, mutation_scale=14)
        axes.add_patch(arrow_patch)


def draw_label(
    axes: Axes, position: Point, text: str, color: str = LINE_COLOR, ha: str = "center"
) -> None:
    axes.text(*position, text, color=color, ha=ha, va="center", size=13)


def draw_box(axes: Axes, position: Point, text: str, color: str = LINE_COLOR) -> None:
    shape = "circle,pad=0.2" if len(text) == 1 else "round,pad=0.35"
    bbox = {"boxstyle": shape, "fc": FILL_COLORS[color], "ec": color, "lw": 1.5}
    axes.text(
        *position,
        text.center(6) if text[1:] else text,
        ha="center",
        va="center",
        size=13,
        bbox=bbox,
    )


def draw_resistor(axes: Axes, position: Point, name: str, color: str = INCLUDED_COLOR) -> None:
    """Draw a resistor over the vertical wire at `position`."""
    x, y = position
    axes.plot([x, x], [y + 0.45, y - 0.45], color="white", lw=4, solid_capstyle="butt")
    x_offsets = [0, *[0.16, -0.16] * 3, 0]
    y_offsets = [0.45, *(0.375 - 0.15 * index for index in range(6)), -0.45]
    draw_wire(
        axes, *((x + dx, y + dy) for dx, dy in zip(x_offsets, y_offsets, strict=True)), color=color
    )
    draw_label(axes, (x + 0.26, y), rf"$R_\mathrm{{{name}}}$", color, "left")


def draw_network(axes: Axes) -> None:
    silu_y, down_y, add_y = 5.45, 3.4, 2.5
    for path in (
        [(SKIP_X, INPUT_Y - 0.3), (SKIP_X, IN_Y)],
        [(SKIP_X, IN_Y), (SKIP_X, add_y)],
        [
            (SKIP_X, FORK_Y),
            (BRANCH_X, FORK_Y),
            (BRANCH_X, SPLIT_Y),
            (GATE_X, SPLIT_Y),
            (GATE_X, GATE_Y),
        ],
        [(BRANCH_X, SPLIT_Y), (UP_X, SPLIT_Y), (UP_X, GATE_Y)],
        [(GATE_X, GATE_Y), (GATE_X, silu_y)],
        [(GATE_X, silu_y), (GATE_X, MERGE_Y), (BRANCH_X, MERGE_Y)],
        [(UP_X, GATE_Y), (UP_X, MERGE_Y), (BRANCH_X, MERGE_Y)],
        [(BRANCH_X, MERGE_Y), (BRANCH_X, down_y)],
        [(BRANCH_X, down_y), (BRANCH_X, add_y), (SKIP_X, add_y)],
        [(SKIP_X, add_y), (SKIP_X, OUT_Y)],
        [(SKIP_X, OUT_Y), (SKIP_X, OUTPUT_Y)],
    ):
        draw_wire(axes, *path, has_arrow=True)
    for position, name in (
        ((SKIP_X, IN_Y), "in"),
        ((BRANCH_X, down_y), "down"),
        ((SKIP_X, OUT_Y), "out"),
    ):
        draw_box(axes, position, name, INCLUDED_COLOR)
    for position, name in ((GATE_X, GATE_Y), "gate"), ((UP_X, GATE_Y), "up"):
        draw_box(axes, position, name, SHORTED_COLOR)
    for position, name in (
        ((GATE_X, silu_y), "silu"),
        ((BRANCH_X, MERGE_Y), "×"),
        ((SKIP_X, add_y), "+"),
    ):
        draw_box(axes, position, name)
    draw_label(axes, (SKIP_X - 0.2, silu_y), "skip", ha="right")


def draw_circuit(axes: Axes) -> None:
    join_y, down_y = 5.6, 3.4
    draw_wire(axes, (SKIP_X, FORK_Y), (BRANCH_X, FORK_Y), (BRANCH_X, SPLIT_Y), color=SHORTED_COLOR)
    draw_wire(axes, (BRANCH_X, join_y), (BRANCH_X, MERGE_Y), (SKIP_X, MERGE_Y), color=SHORTED_COLOR)
    for x, name in (GATE_X, "gate"), (UP_X, "up"):
        draw_wire(
            axes,
            (BRANCH_X, SPLIT_Y),
            (x, SPLIT_Y),
            (x, join_y),
            (BRANCH_X, join_y),
            color=SHORTED_COLOR,
        )
        draw_resistor(axes, (x, GATE_Y), name, SHORTED_COLOR)
    draw_wire(axes, (SKIP_X, INPUT_Y - 0.3), (SKIP_X, OUTPUT_Y + 0.3))
    for y, name in (IN_Y, "in"), (down_y, "down"), (OUT_Y, "out"):
        draw_resistor(axes, (SKIP_X, y), name)
    axes.plot(SKIP_X, MERGE_Y, "o", color=LINE_COLOR)
    draw_label(axes, (SKIP_X - 0.2, GATE_Y), "the skip\nis a wire", ha="right")
    draw_label(axes, (BRANCH_X + 0.2, 4.95), "shorted:\nno current", "0.4", "left")
    draw_label(axes, (1.2, down_y), "ends the branch,\nso it is in series", INCLUDED_COLOR, "left")


def main(argv: Sequence[str] | None = None) -> None:
    path = parse_arguments(__doc__, argv).output_directory / "circuit.png"
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = (
        (draw_network, "The network", "h + down(silu(gate(h)) × up(h))"),
        (draw_circuit, "Its circuit", r"$C = R_\mathrm{in} + R_\mathrm{down} + R_\mathrm{out}$"),
    )
    for axes, (draw_panel, title, formula) in zip(figure.subplots(1, 2), panels, strict=True):
        draw_panel(axes)
        for position, text in (
            ((SKIP_X, INPUT_Y), "x"),
            ((SKIP_X - 0.3, FORK_Y), "h"),
            ((SKIP_X, OUTPUT_Y), "output"),
        ):
            draw_label(axes, position, text)
        axes.plot(SKIP_X, FORK_Y, "o", color=LINE_COLOR, zorder=3)
        axes.set_title(f"{title}\n{formula}", size=14)
        axes.set(xlim=(-1.5, 4.2), ylim=(-0.1, 10.6))
        axes.set_axis_off()
    figure.savefig(path, dpi=100)
    Image.open(path).convert("RGB").quantize().save(path)  # A palette halves the file.


if __name__ == "__main__":
    main()
