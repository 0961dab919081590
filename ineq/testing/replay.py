"""Print a reproduction script for a failing example. Hypothesis's output truncates tensors."""

from typing import Any
from weakref import WeakKeyDictionary

from hypothesis.control import BuildContext, cleanup, current_build_context
from hypothesis.control import currently_in_test_context as is_in_test
from hypothesis.reporting import report

from ineq.testing.source import IMPORT_LINES, generate_source

BEGIN_MARKER = "# ---- ineq: paste this to run the case again ----"
END_MARKER = "# ---- end of the case ----"


class _ReplayScript:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.source_by_variable: dict[str, str] = {}

    def define_variable(self, base_name: str, value: Any) -> str:
        """Return the name of a variable with the current state of `value`, adding it if new."""
        source = generate_source(value)
        for name, existing_source in self.source_by_variable.items():
            if existing_source == source:
                return name
        if source is None:
            self.lines.append(f"# Define {base_name} first: it is your own {type(value).__name__}.")
            return base_name
        is_taken = base_name in self.source_by_variable
        name = f"{base_name}_{len(self.source_by_variable)}" if is_taken else base_name
        self.source_by_variable[name] = source
        self.lines.append(f"{name} = {source}".replace("\n@.", f"\n{name}."))
        return name

    def print_script(self) -> None:
        report("\n".join(["", BEGIN_MARKER, *IMPORT_LINES, *self.lines, END_MARKER]))


_SCRIPTS: WeakKeyDictionary[BuildContext, _ReplayScript] = WeakKeyDictionary()


def _get_current_script() -> _ReplayScript | None:
    """Return None except in the final run of a failing example, so others have no overhead."""
    if not is_in_test() or not (context := current_build_context()).is_final:
        return None
    if context not in _SCRIPTS:
        _SCRIPTS[context] = _ReplayScript()
        cleanup(_SCRIPTS[context].print_script)  # Runs after the test, when the script is complete.
    return _SCRIPTS[context]


def record_draw[T](name: str, value: T) -> T:
    if script := _get_current_script():
        script.define_variable(name, value)
    return value


def record_failed_call(function_name: str, arguments: dict[str, Any]) -> None:
    if script := _get_current_script():
        keywords = [
            f"{name}={value!r}"
            if isinstance(value, bool | int | float | str)
            else f"{name}={script.define_variable(name, value)}"
            for name, value in arguments.items()
            if value is not None
        ]
        script.lines.append(f"{function_name}({', '.join(keywords)})")
