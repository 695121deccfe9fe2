"""The commands that answer a question, as functions."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, Union

from ._command import Error
from ._reports import Query, Report, Rows, flatten

File = Union[str, "os.PathLike[str]"]
# The name of a built-in example, the path of a YAML file, or that file's keys.
Scenario = Union[File, Mapping[str, Any]]
Values = Mapping[str, Any]


def plain(value: Any) -> Any:
    """What JSON lacks: paths, other mappings and sequences, and NumPy's numbers and arrays."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    raise Error(f"a scenario cannot hold {value!r}")


def as_yaml(value: Any) -> str:
    """Text stays as it is, so that it means what it would in `--set`."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=plain)


def settings(values: Values | None) -> list[str]:
    if not isinstance(values or {}, Mapping):
        raise Error(f'`set` must be a dict such as {{"cluster.nodes": 4}}, and is {values!r}')
    return [f"--set={key}={as_yaml(value)}" for key, value in (values or {}).items()]


def source(scenario: Scenario) -> tuple[str, str]:
    """The argument that names the scenario, and the standard input that goes with it."""
    if isinstance(scenario, Mapping):
        return "-", json.dumps(scenario, indent=2, ensure_ascii=False, default=plain)
    return os.fspath(scenario), ""


def simulation(
    scenario: Scenario, values: Values | None, seed: int, fidelity: str | None, *flags: str
) -> Report:
    name, text = source(scenario)
    chosen = [f"--fidelity={fidelity}"] if fidelity else []
    return Query(
        ["sim", *settings(values), f"--seed={seed}", *chosen, *flags], [name], text
    ).report()


def simulate(
    scenario: Scenario, *, set: Values | None = None, seed: int = 0, fidelity: str | None = None
) -> Report:
    """Predicts a scenario's time and memory. `set` overrides values, such as "cluster.nodes".

    A workload that fails is no error: its report says so in "outcome" and "failure".
    """
    return simulation(scenario, set, seed, fidelity)


def sweep(
    scenario: Scenario,
    values: Mapping[str, Iterable[Any]],
    *,
    set: Values | None = None,
    seed: int = 0,
    fidelity: str | None = None,
) -> Rows:
    """Simulates every combination of `values`, and returns records that pandas can take."""
    if not values:
        raise Error("a sweep needs at least one key")
    for key, choices in values.items():
        if isinstance(choices, (str, Mapping)) or not isinstance(choices, Iterable):
            raise Error(f"a sweep needs a list of values for `{key}`, and has got {choices!r}")
    lists = {key: list(choices) for key, choices in values.items()}
    flags = [f"--sweep={key}={','.join(map(as_yaml, each))}" for key, each in lists.items()]
    report = simulation(scenario, set, seed, fidelity, *flags)
    points = list(itertools.product(*lists.values()))
    if len(points) != len(report["reports"]):
        raise Error("a swept value may have a comma only within brackets or braces")
    records = []
    for point, run in zip(points, report["reports"]):
        swept = dict(zip(lists, point))
        results = dict(flatten({key: value for key, value in run.items() if key != "point"}))
        # The swept keys come first, and keep their values even if a result has the same key.
        records.append({**swept, **results, **swept, "warnings": "; ".join(run["warnings"])})
    return Rows(records, report)


def plan(scenario: Scenario, *, set: Values | None = None, pin: Iterable[str] = ()) -> Report:
    """Ranks the layouts of a model. `pin` names keys of its step that keep their values."""
    name, text = source(scenario)
    pins = [f"--pin={key}" for key in ([pin] if isinstance(pin, str) else pin)]
    return Query(["plan", *settings(set), *pins], [name], text).report()


def compare(
    log: File, scenario: Scenario, *, set: Values | None = None, collective: str | None = None
) -> Report:
    """Sets a log of nccl-tests or rccl-tests beside the prediction for its cluster."""
    name, text = source(scenario)
    stated = [f"--collective={collective}"] if collective else []
    flags = ["compare", f"--scenario={name}", *settings(set), *stated]
    return Query(flags, [os.fspath(log)], text).report()


def diagnose(*sources: File | int, ras: str | None = None) -> Report:
    """Says why a job is stuck or slow, as `ringwright top` does. A healthy job has no "diagnosis".

    A source is a process id, a job's folder, a recording, flight-recorder dumps or a log. Without
    one, it looks at this user's running job, or asks NCCL's RAS service at the address `ras`.
    """
    names = [str(each) if isinstance(each, int) else os.fspath(each) for each in sources]
    return Query(["top", *([f"--ras={ras}"] if ras else [])], names).report()
