"""A few points that stand for many."""

import numpy as np

_POOL = 6000  # points that they are chosen from


def farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Farthest-point sampling, as columns. Unlike a sample in time, it also covers what was visited briefly."""
    points = points[:: -(-len(points) // _POOL)]
    squares, chosen, distances = (points**2).sum(axis=1), [0], np.full(len(points), np.inf)
    for _ in range(count - 1):
        distances = np.minimum(distances, squares - 2 * points @ points[chosen[-1]] + squares[chosen[-1]])
        chosen.append(int(distances.argmax()))
    return points[chosen].T
