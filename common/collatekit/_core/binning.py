"""Fill rows of one capacity with samples of given lengths. Pure NumPy; the sampler adds epochs."""

from bisect import bisect_left, insort

import numpy as np


def best_fit(lengths: np.ndarray, counts: np.ndarray, budget: int) -> np.ndarray:
    """Each sample's row, if each in turn goes into the fullest row that still has room for it.

    `counts[i]` samples have `lengths[i]`. They are placed together, in a few steps.
    """
    rows: list[int] = []
    by_room: dict[int, list[int]] = {}  # the open rows
    rooms: list[int] = []  # its keys, sorted
    opened = 0
    for length, left in zip(lengths.tolist(), counts.tolist(), strict=True):
        while left:
            place = bisect_left(rooms, length)
            room = rooms[place] if place < len(rooms) else budget
            each = min(room // length, left) if length else left  # samples that each row takes
            if place == len(rooms):
                chosen = list(range(opened, opened := opened + left // each))
            else:
                chosen = by_room[room][-(left // each) :]
                del by_room[room][-(left // each) :]
                if not by_room[room]:
                    del by_room[room], rooms[place]
            rows += chosen * each
            left -= len(chosen) * each
            if (room := room - each * length) not in by_room:
                insort(rooms, room)
            by_room.setdefault(room, []).extend(chosen)
    return np.array(rows, np.int64)
