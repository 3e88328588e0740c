"""Which rows of a log belong to one recording."""

import numpy as np

from surefoot.base.errors import InputError
from surefoot.streaming.readers.columns import TraceOptions, possible_ids
from surefoot.streaming.readers.tables import Column, Rows, Table

MAX_RECORDINGS = 100_000
LONG_GAP_SECONDS, LONG_GAP_STEPS = 600, 100
"""On a wall clock, a gap that is longer than both separates two recordings."""
_YEAR = 3e7


def split_by_id(
    table: Table, options: TraceOptions, times: Column, *, is_player_log: bool
) -> tuple[int | None, dict[str, Rows]]:
    """The column that names each row's playback, if any, and the rows of each.

    In a log of rates, a name such as `device` or `id` counts only if the rows show it to be one.
    """
    column = options.find_column(table, "playback", weak=is_player_log)
    if column is not None:
        groups = table.groups(column)
        if "playback" in options.columns or is_player_log or 1 < len(groups) <= len(table) / 2:
            return column, groups
    if not is_player_log:
        for column in possible_ids(table):
            groups = table.groups(column)
            if _are_interleaved(groups, times):
                return column, groups
    return None, {"": np.arange(len(table))}


def split_in_time(table: Table, rows: Rows, times: Column) -> list[Rows]:
    """A recording ends at a repeated header, where the clock starts again, and at a long gap."""
    own = times[rows]
    steps = np.diff(own)
    section = np.searchsorted(table.restarts, table.line_numbers[rows]) if table.restarts else None
    is_break = np.zeros(len(steps), bool) if section is None else np.diff(section) > 0
    if len(rows) >= 4 and (steps > 0).any():
        step = np.median(steps[steps > 0])
        starts_again = (steps < -1.5 * step) & (own[1:] <= own[0] + step / 2)
        # Rows in falling order are no recordings: time must rise before and after.
        starts_again &= np.append(False, steps[:-1] > 0) & np.append(steps[1:] > 0, False)
        is_break |= starts_again
        if own[0] > _YEAR:
            is_break |= steps > max(LONG_GAP_SECONDS, LONG_GAP_STEPS * step)
    return np.split(rows, np.flatnonzero(is_break) + 1)


def name_recordings(
    name: str, table: Table, groups: dict[str, Rows], times: Column
) -> list[tuple[str, str | None, Rows]]:
    """Each recording's name, playback and rows."""
    recordings: list[tuple[str, str | None, Rows]] = []
    for key, rows in groups.items():
        parts = split_in_time(table, rows, times)
        for number, part in enumerate(parts, 1):
            suffix = (f"#{key}" if key else "") + (f"#{number}" if len(parts) > 1 else "")
            recordings.append((name + suffix, key or None, part))
        if len(recordings) > MAX_RECORDINGS:
            raise InputError(f"{table.label} holds over {MAX_RECORDINGS:,} recordings, the limit.")
    if len(recordings) > len(groups):
        table.notes.append(
            "it was split into recordings where the header repeats, the clock starts again or "
            "there is a long gap"
        )
    return recordings


def _are_interleaved(groups: dict[str, Rows], times: Column) -> bool:
    """Whether the groups were recorded at once, or each on a clock of its own."""
    if not 1 < len(groups) <= min(len(times) // 2, MAX_RECORDINGS):
        return False
    if any((np.diff(times[rows]) < 0).any() for rows in groups.values()):
        return False
    changes = sum(np.count_nonzero(np.diff(rows) > 1) for rows in groups.values())
    return bool(changes > 0.25 * len(times) or (np.diff(times) < 0).any())
