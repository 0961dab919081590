"""Import the object referenced by `file.py:name` or `package.module:name`."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ineq.cli.terminal import format_names
from ineq.errors import IneqError


def import_object(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not (source and name):
        is_data_file = Path(reference).exists() and not reference.endswith(".py")
        raise IneqError(
            f"{reference!r} does not reference a Python object. Use file.py:name or "
            "package.module:name." + (" Pass a checkpoint with --weights." if is_data_file else "")
        )
    # Unlike `python -m`, the console script does not put the working directory on `sys.path`.
    _prepend_to_sys_path(Path.cwd())
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise IneqError(f"Cannot open {source}: no such file. Check the path.")
    hint = "Check that Python can import it" + (
        ". For a file with relative imports, use package.module:name." if is_file else "."
    )
    with wrap_errors(f"Importing {source}", hint):
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    try:
        return attrgetter(name)(module)
    except AttributeError as error:
        defined_names = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise IneqError(
            f"{source} has no attribute {name!r}. It defines {format_names(defined_names)}."
        ) from error


@contextmanager
def wrap_errors(action: str, hint: str) -> Iterator[None]:
    """Re-raise an exception from user code as an `IneqError` with its file and line."""
    try:
        yield
    except SystemExit as error:
        raise IneqError(
            f"{action} called sys.exit({error.code!r}). Move the code that parses arguments or "
            "exits under `if __name__ == '__main__':`."
        ) from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((f for f in reversed(frames) if not _is_library_file(f.filename)), None)
        location = f" at line {frame.lineno} of {Path(frame.filename).name}" if frame else ""
        cause = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        raise IneqError(f"{action} failed{location}: {cause}. {hint}") from error


def _is_library_file(filename: str) -> bool:
    return filename.startswith(("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])))


def _prepend_to_sys_path(directory: Path) -> None:
    if sys.path[:1] != [str(directory)]:
        sys.path.insert(0, str(directory))


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    _prepend_to_sys_path(path.parent)  # The file may import sibling modules.
    # A file such as `token.py` must not replace an imported module of the same name.
    for name in path.stem, str(path):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
