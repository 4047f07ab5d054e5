"""From readings to estimates, with intervals as good as their counts allow."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, pairwise, zip_longest
from pathlib import Path
from statistics import fmean

from harness.acceptance import intervals
from harness.acceptance.engines.files import Source
from harness.acceptance.engines.reading import BENCHMARK, REQUEST, Counts, Means, Reading
from harness.errors import BadInput, require_one_of
from reports.acceptance import LEVEL, Acceptance, Estimate

Found = tuple[Source, Reading]


@dataclass(frozen=True)
class Measurement:
    engine: str
    version: str
    time: datetime  # of its last reading, or else of its last file
    acceptance: Acceptance
    notes: list[str]  # what was read, and what its intervals assume


def measurements(sources: Sequence[Source], model: str | None = None) -> list[Measurement]:
    """One for each benchmark run, which is whole and has its own date. All else is pooled."""
    found = _of_one_model([(source, r) for source in sources for r in source.readings], model)
    formats = {reading.format: source.path for source, reading in found}
    if len(formats) > 1:
        kinds = " and ".join(f"{format} ({path})" for format, path in formats.items())
        raise BadInput(f"cannot pool {kinds}. Ingest each by itself")
    found = _without_repeats(found)
    if not any(_has_rounds(reading) for _, reading in found):
        names = ", ".join(str(source.path) for source in sources)
        raise BadInput(f"{names}: no speculative rounds were counted. Did the server have traffic?")
    if found[0][1].format.unit == BENCHMARK:
        return [_pooled([one]) for one in found if _has_rounds(one[1])]
    return [_pooled(found)]


def _has_rounds(reading: Reading) -> bool:
    return isinstance(reading.figures, Means) or reading.figures.rounds > 0


def _of_one_model(found: list[Found], model: str | None) -> list[Found]:
    models = sorted({reading.model for _, reading in found if _has_rounds(reading)} - {""})
    if model is None:
        if len(models) > 1:
            raise BadInput(f"found the models {', '.join(map(repr, models))}. Choose with --model")
        return found
    if not models:
        raise BadInput("these files name no model that has rounds, so --model cannot choose one")
    require_one_of(models, model, "model")
    return [(source, reading) for source, reading in found if reading.model == model]


def _without_repeats(found: list[Found]) -> list[Found]:
    unique: dict[Hashable, Found] = {}
    for place, (source, reading) in enumerate(found):
        key = place if reading.identity is None else (reading.identity, reading.figures)
        unique.setdefault(key, (source, reading))
    return list(unique.values())


def _pooled(found: list[Found]) -> Measurement:
    readings = [reading for _, reading in found if _has_rounds(reading)]
    format = readings[0].format
    counts = [r.figures for r in readings if isinstance(r.figures, Counts)]
    if not counts:
        acceptance, how = _of_means([r.figures for r in readings if isinstance(r.figures, Means)])
    else:
        acceptance, how = (_of_requests if format.unit == REQUEST else _of_totals)(counts)
    model = next((f" of {r.model!r}" for r in readings if r.model), "")
    plural = "s" if len(readings) > 1 else ""
    paths = _listed(list(dict.fromkeys(source.path for source, _ in found)))
    notes = [
        f"Read {format}{model} from {paths}: {len(readings):,} {format.unit}{plural}.",
        *dict.fromkeys(note for _, reading in found for note in reading.notes),
        format.caveat,
        *how,
    ]
    version = next((r.version for r in reversed(readings) if r.version), "")
    times = [r.time for r in readings if r.time] or [source.saved for source, _ in found]
    return Measurement(format.engine, version, max(times), acceptance, list(filter(None, notes)))


def _listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(str, paths[:3])) + more


def _of_means(means: list[Means]) -> tuple[Acceptance, list[str]]:
    rates = [m.rate for m in means if m.rate is not None]
    cumulative = [fmean(column) for column in zip(*(m.cumulative for m in means), strict=False)]
    acceptance = Acceptance(
        Estimate(fmean(m.length for m in means)),
        rate=Estimate(fmean(rates)) if rates else None,
        cumulative=[Estimate(rate) for rate in cumulative],
        conditional=[Estimate(min(b / a, 1)) for a, b in pairwise([1, *cumulative]) if a],
    )
    unweighted = "Each weighs the same, however busy it was." if len(means) > 1 else ""
    return acceptance, [unweighted, "There are no counts, so there is no interval."]


def _of_requests(counts: list[Counts]) -> tuple[Acceptance, list[str]]:
    rounds, accepted = [c.rounds for c in counts], [c.accepted for c in counts]
    drafted = [c.drafted or 0 for c in counts]
    drafts = max(1, *(max(c.drafts or 0, -(-c.accepted // c.rounds)) for c in counts))
    columns = list(zip(*_positions(counts), strict=True))
    acceptance = Acceptance(
        intervals.accepted_length(accepted, rounds, drafts),
        sum(rounds),
        intervals.share(accepted, drafted) if all(drafted) else None,
        [intervals.share(column, rounds) for column in columns],
        [intervals.share(b, a) for a, b in pairwise([rounds, *columns]) if any(a)],
    )
    how = f"The {LEVEL:.0%} intervals go by requests, and allow for rounds of one being alike."
    if len(counts) == 1:
        how = "One request shows no spread between requests, so there is no interval."
    return acceptance, [*_about_positions(counts), how]


def _of_totals(counts: list[Counts]) -> tuple[Acceptance, list[str]]:
    rounds, accepted = sum(c.rounds for c in counts), sum(c.accepted for c in counts)
    if not all(c.drafts and c.accepted <= c.drafts * c.rounds for c in counts):
        how = "Nothing says how many drafts a round has, so there is no interval."
        return Acceptance(Estimate(1 + accepted / rounds), rounds), [how]
    drafts = max(c.drafts or 0 for c in counts)
    by_position = [sum(column) for column in zip(*_positions(counts), strict=True)]
    has_spread = bool(by_position) and all(c.positions_add_up for c in counts)
    # At worst, a round accepts all its drafts or none, and is worth one trial.
    worth = intervals.trials_per_round(by_position, rounds, drafts) if has_spread else 1
    full = intervals.binomial(accepted / (drafts * rounds), worth * rounds)
    drafted = sum(c.drafted or 0 for c in counts)
    rate: Estimate | None = full
    if not all(c.drafted is not None for c in counts) or not drafted:
        rate = None
    elif drafted != drafts * rounds:
        rate = intervals.binomial(accepted / drafted, drafted / drafts)
    acceptance = Acceptance(
        intervals.as_length(full, drafts),
        rounds,
        rate,
        [intervals.binomial(n / rounds, rounds) for n in by_position],
        [intervals.binomial(b / a, a) for a, b in pairwise([rounds, *by_position]) if a],
    )
    how = (
        f"Totals cannot be grouped by sequence, so the {LEVEL:.0%} intervals take rounds to be "
        "independent, and are too narrow if prompts differ."
    )
    spread = "" if has_spread else "They allow for the widest spread that rounds can have."
    return acceptance, [*_about_positions(counts), how, spread]


def _positions(counts: list[Counts]) -> list[tuple[int, ...]]:
    """A row for each, all of one length and never rising. No rows unless each has positions."""
    if any(c.accepted and not c.by_position for c in counts):
        return []
    rows = [list(accumulate((c.rounds, *c.by_position), min))[1:] for c in counts]
    return list(zip(*zip_longest(*rows, fillvalue=0), strict=True))


def _about_positions(counts: list[Counts]) -> list[str]:
    positions = max(len(c.by_position) for c in counts)
    if not positions:
        return []
    if any(c.accepted and not c.by_position for c in counts):
        return ["Only some have counts by position, so those are left out."]
    notes = []
    if not all(c.positions_add_up for c in counts):
        notes.append("Warning: the positions do not add up to the accepted drafts. Is one missing?")
    if any(c.drafted is not None and c.drafted < positions * c.rounds for c in counts):
        notes.append(f"Some rounds had under {positions} drafts. One not made counts as rejected.")
    return notes
