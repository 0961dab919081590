"""The `ineq` command. `--help` imports `app` and `options`, so they must not import torch."""

EXIT_ERROR = 2
EXIT_STATUS_BY_VERDICT = {"holds": 0, "violated": 1, "vacuous": 3}
