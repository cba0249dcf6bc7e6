"""The files that `gradbook bench` writes: one for each suite. Every published figure comes from them.

results = recorded()
row = results.one(suite="head", case="default", shape="8192x4096x128256", candidate="gradbook")
row.ms, row.memory_mib, row.times_floor
for shape, rows in results.select(suite="layers", case="rms_norm").by("shape").items(): ...
"""

import dataclasses
import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

FORMAT = "gradbook-bench"
FORMAT_VERSION = 1

Key = Literal["suite", "case", "shape", "candidate"]

_PACKAGE = Path(__file__).resolve().parents[1]
_SCHEMA = _PACKAGE / "measure/results.schema.json"
CHECKOUT = _PACKAGE.parents[1] if _PACKAGE.parent.name == "kernels" else None  # None in an installed wheel


class ResultsError(ValueError):
    """A file of results cannot be read."""


@dataclass(frozen=True)
class Row:
    """One candidate, measured on one case at one shape.

    Attributes:
        ms: The median time of a call, in milliseconds.
        spread: The interquartile range of that time, divided by its median.
        rounds: How many times went into the median.
        memory_mib: The peak memory above the inputs and their gradients.
        floor_ms: The time of the bare matmuls, or of moving the op's bytes at the GPU's copy rate.
        metrics: Further figures, by name, such as `tokens_per_s` or `dW.norm`.
        failure: Why there is no measurement: the peer is not installed, raised, or gave a wrong answer.
    """

    suite: str
    case: str
    shape: str
    candidate: str
    ms: float | None = None
    spread: float | None = None
    rounds: int | None = None
    memory_mib: float | None = None
    floor_ms: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None

    def __getitem__(self, name: str) -> float:
        """A figure that must be there, whether a field or a metric: `row["ms"]`, `row["peak_gib"]`."""
        value = self.metrics[name] if name in self.metrics else getattr(self, name, None)
        if not isinstance(value, int | float):
            where = f"{self.candidate} on {self.suite}/{self.case} at {self.shape}"
            raise LookupError(f"{where} has no {name}" + (f": {self.failure}" if self.failure else ""))
        return value

    @property
    def times_floor(self) -> float:
        """The time as a multiple of the floor's."""
        return self["ms"] / self["floor_ms"]

    @property
    def share_of_floor(self) -> float:
        """The speed as a share of the floor's: for an op bound by memory, its share of the copy rate."""
        return self["floor_ms"] / self["ms"]


@dataclass(frozen=True)
class Run:
    """Where, when and how one suite was measured."""

    suite: str
    card: str
    versions: dict[str, str]
    commit: str
    date: str
    method: str


@dataclass(frozen=True)
class Results:
    """Rows, and the runs that they came from. Iterating gives the rows."""

    runs: tuple[Run, ...] = ()
    rows: tuple[Row, ...] = ()

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, other: "Results") -> "Results":
        return Results(self.runs + other.runs, self.rows + other.rows)

    def select(self, **keys: str) -> "Results":
        """The rows with that `suite`, `case`, `shape` and `candidate`. Each key is optional."""
        rows = tuple(row for row in self if all(getattr(row, key) == value for key, value in keys.items()))
        suites = {row.suite for row in rows}
        return Results(tuple(run for run in self.runs if run.suite in suites), rows)

    def measured(self) -> "Results":
        """Without the rows of candidates that were missing or failed."""
        return Results(self.runs, tuple(row for row in self if row.failure is None))

    def one(self, **keys: str) -> Row:
        """The only row with those keys. Raises `LookupError` if there are none or several."""
        found = self.select(**keys)
        if len(found) != 1:
            known = {key: self.values(cast(Key, key)) for key in keys}
            raise LookupError(f"{len(found)} rows match {keys}, but one must; the results have {known}")
        return found.rows[0]

    def values(self, key: Key) -> list[str]:
        """The distinct values of a key, in the order in which they were measured."""
        return list(dict.fromkeys(getattr(row, key) for row in self))

    def by(self, key: Key) -> dict[str, "Results"]:
        """The rows, grouped by a key."""
        return {value: self.select(**{str(key): value}) for value in self.values(key)}

    @property
    def run(self) -> Run:
        """The run behind these rows, which must be of one suite: `results.select(suite="head").run.card`."""
        if len(self.runs) != 1:
            raise LookupError(f"these results come from {len(self.runs)} runs; select one suite first")
        return self.runs[0]


def save(results: Results, path: str | Path) -> None:
    """Write one suite's results as JSON, with a line for each row."""
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(results.run)}
    lines = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    rows = ",\n".join(f"  {json.dumps(_compact(row), allow_nan=False)}" for row in results)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["{", *lines, ' "rows": [', rows, " ]", "}", ""]), encoding="utf-8")


def load(path: str | Path) -> Results:
    """Read a file that `save` wrote, or every such file in a folder.

    Raises:
        ResultsError: if the file is missing, damaged, not ours, or in a newer format.
    """
    path = Path(path)
    if path.is_dir():
        return sum(map(load, files_at(path)), Results())
    try:
        # Given bytes, json detects UTF-16 and a BOM. NaN is read as a string, which the schema refuses.
        return _parse(json.loads(path.read_bytes(), parse_constant=str))
    except OSError as error:
        raise ResultsError(f"cannot read {path}: {error.strerror}") from error
    except ResultsError as error:
        raise ResultsError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ResultsError(f"{path} is damaged, or is not JSON: {error}") from error


def files_at(path: Path) -> list[Path]:
    """The path itself, or the JSON files in it if it is a folder."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise ResultsError(f"{path} holds no .json files")
    return files


def recorded_folder() -> Path:
    """The checkout's `results/`, or the wheel's copy of it."""
    return CHECKOUT / "results" if CHECKOUT else _PACKAGE / "measure/recorded"


def recorded(card: str = "h100") -> Results:
    """The results that ship with gradbook, from the checkout's `results/` or the wheel's copy of it.

    What a model learns does not depend on the card, so those suites may have been recorded on a CPU.

    Raises:
        ResultsError: if nothing is recorded for that card.
    """
    if files := sorted(recorded_folder().glob(f"{card}-*.json")):
        on_a_cpu = sorted(recorded_folder().glob("cpu-*quality.json"))
        files += [file for file in on_a_cpu if file.with_name(card + file.name[3:]) not in files]
        return sum(map(load, files), Results())
    raise ResultsError(f"no results are recorded for {card!r}; `gradbook bench --output results` makes them")


def _compact(row: Row) -> dict[str, Any]:
    def rounded(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: rounded(item) for key, item in value.items()}
        return float(f"{value:.5g}") if isinstance(value, float) else value

    return rounded({key: value for key, value in dataclasses.asdict(row).items() if value not in (None, {})})


def _parse(data: Any) -> Results:
    import fastjsonschema  # here, because measuring and saving do not need it

    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ResultsError(f'not written by `gradbook bench`, whose files have "format": "{FORMAT}"')
    if isinstance(version := data.get("format_version"), int | float) and version > FORMAT_VERSION:
        raise ResultsError(
            f"its format is version {version}, but this gradbook reads up to {FORMAT_VERSION}; upgrade it"
        )
    try:
        fastjsonschema.validate(json.loads(_SCHEMA.read_bytes()), data)
    except fastjsonschema.JsonSchemaValueException as error:
        raise ResultsError(f"{error.message}, but is {reprlib.repr(error.value)}") from None
    run, rows = _build(Run, data), tuple(_build(Row, item) for item in data["rows"])
    seen = set()
    for number, row in enumerate(rows, 1):
        if row.suite != run.suite:
            raise ResultsError(f"row {number} is of suite {row.suite!r}, but the file is of {run.suite!r}")
        if (key := (row.case, row.shape, row.candidate)) in seen:
            raise ResultsError(f"row {number} repeats {key}")
        seen.add(key)
    return Results((run,), rows)


def _build(kind: Any, data: dict[str, Any]) -> Any:
    """A `Run` or a `Row`. Keys that a newer version has added are skipped."""
    return kind(**{spec.name: data[spec.name] for spec in dataclasses.fields(kind) if spec.name in data})
