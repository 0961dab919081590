import gc
from collections import Counter, defaultdict
from itertools import combinations

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

pytest.register_assert_rewrite(
    "tests.circuit_helpers", "tests.properties.assertions", "tests.report_helpers"
)

_COMMON_SETTINGS = {
    "deadline": None,
    "database": None,
    "suppress_health_check": [HealthCheck.too_slow],
}
_PHASES_WITHOUT_EXPLAIN = set(Phase) - {Phase.explain}  # Explaining takes minutes.
settings.register_profile("quick", max_examples=12, derandomize=True, **_COMMON_SETTINGS)
settings.register_profile(
    "deep", max_examples=1100, derandomize=False, phases=_PHASES_WITHOUT_EXPLAIN, **_COMMON_SETTINGS
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


def select_covering_items(items):
    """Greedily select items until each parameter value occurs in at least one."""
    required, pairs = {}, {}
    for item in items:
        # By identity, since a value may be unhashable.
        values = [(name, id(value)) for name, value in item.callspec.params.items()]
        required[item], pairs[item] = set(values), list(combinations(values, 2))
    uncovered, use_counts, selected = set().union(*required.values()), Counter(), set()
    while uncovered:
        gains = {item: len(required[item] & uncovered) for item in items}
        max_gain = max(gains.values())
        # Ties go to the least used values and pairs, so that short parameter lists rotate.
        best = min(
            (item for item in items if gains[item] == max_gain),
            key=lambda item: sum(use_counts[key] for key in (*required[item], *pairs[item])),
        )
        selected.add(best)
        uncovered -= required[best]
        use_counts.update([*required[best], *pairs[best]])
    return selected


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects.
def pytest_collection_modifyitems(items):
    """Mark the items of a `covering` test as `exhaustive`, except for a covering subset."""
    groups = defaultdict(list)
    for item in items:
        if item.get_closest_marker("covering"):
            groups[item.parent, item.originalname].append(item)
    for group in groups.values():
        marker = group[0].get_closest_marker("covering")
        candidates = [
            item
            for item in group
            if not item.get_closest_marker("exhaustive")
            and all(item.callspec.params[name] in values for name, values in marker.kwargs.items())
        ]
        for item in set(group) - select_covering_items(candidates):
            item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    # Otherwise each full collection and `gc.get_objects()` traverses all imported modules.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # nanobind reports frozen objects as leaks at exit.
