"""Frames that nearly repeat each other, as those of a still camera do. docs/scenes.md has the method and its limits.

Distances are in cells of the thumbnail, and brightness in gray levels, unless a name says otherwise.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

SIDE = 32
MARGIN = 0.03
"""The share of each edge that is left out, since shake moves it out of view."""
BLUR = 0.7
SHAKE_PIXELS, SHAKE_SHARE = 4.5, 0.01
MAX_PIXEL_NOISE = 10.0
MAX_CHANGED = 0.3
NEIGHBOURS = 3
MIN_SIMILARITY, HIGH_SIMILARITY = 0.2, 0.7
QUERIES = 2048
"""Up to this many frames, all are compared with their neighbours in every round. Beyond it the search is thinned."""
BATCH = 32

_CENTRES = np.arange(SIDE, dtype=np.float32)
_RAMP = np.linspace(-1, 1, SIDE, dtype=np.float32)
_STEPS = np.diff(np.eye(SIDE, dtype=np.float32), append=np.eye(SIDE, dtype=np.float32)[:, -1:])
_SLOPES = np.asarray(np.gradient(np.eye(SIDE, dtype=np.float32), axis=1))
_RIDGE = np.diag(np.array([1e-3, 1, 5, 5, 5, 20, 5, 20], np.float32))


def thumbnail(frame: np.ndarray) -> np.ndarray:
    """From uint8 [height, width, 3] to float32 [SIDE * SIDE + 2]: mean gray levels on a grid, then height and width."""
    height, width = frame.shape[:2]
    across, down = max(width // (4 * SIDE), 1), max(height // (4 * SIDE), 1)
    gray = Image.fromarray(frame).convert("L").reduce((across, down)).convert("F")
    left, top = MARGIN * width / across, MARGIN * height / down
    cells = gray.resize(
        (SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, width / across - left, height / down - top)
    )
    return np.append(np.asarray(cells), (height, width)).astype(np.float32)


def find_repeats(thumbnails: Sequence[np.ndarray]) -> list[int]:
    """The number of each thumbnail's cluster, counted from 0 in order of first appearance."""
    # Sorting by content keeps the input's order out of the search, and drops exact copies.
    digests = [hashlib.sha1(each.tobytes()).digest() for each in thumbnails]
    distinct = dict(sorted(dict(zip(digests, thumbnails, strict=True)).items()))
    if not distinct:
        return []
    clusters = dict(zip(distinct, _cluster(list(distinct.values())).tolist(), strict=True))
    numbers = dict[int, int]()
    return [numbers.setdefault(clusters[digest], len(numbers)) for digest in digests]


def find_view_starts(thumbnails: Sequence[np.ndarray]) -> list[int]:
    """For each of the consecutive `thumbnails` of a scene, the index of the first one of its view.

    A view lasts while frames nearly repeat that first one. Unlike a scene, it ends when small changes add up.
    """
    starts, first, batch_size = [0], 0, 1
    while batch := thumbnails[len(starts) : len(starts) + batch_size]:
        repeats = _are_repeats(np.stack([thumbnails[first]] * len(batch)), np.stack(batch))
        starts += [first] * (len(batch) if repeats.all() else int(repeats.argmin()))
        batch_size = min(2 * batch_size, BATCH) if repeats.all() else 1
        if not repeats.all():
            starts.append(first := len(starts))
    return starts


def _cluster(thumbnails: list[np.ndarray]) -> np.ndarray:
    """Borůvka's rounds: every cluster that grew looks again for repeats among its nearest outsiders."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(thumbnails)
    keys = np.concatenate([_keys(np.stack(thumbnails[n : n + BATCH])) for n in range(0, count, BATCH)])
    clusters, queries, exhausted = np.arange(count), np.arange(count), np.zeros(count, bool)
    while len(queries):
        partners = queries.copy()
        for nearest, similarity in zip(*_nearest(keys, clusters, queries), strict=True):
            waiting = np.flatnonzero((partners == queries) & (similarity >= MIN_SIMILARITY))
            waiting = waiting[np.argsort(-similarity[waiting], kind="stable")]
            found = waiting[_compare(thumbnails, queries[waiting], nearest[waiting], similarity[waiting])]
            partners[found] = nearest[found]
        joined = partners != queries
        exhausted[queries[~joined]] = True
        links = coo_array((np.ones(len(queries)), (clusters[queries], clusters[partners])), (count, count))
        clusters = connected_components(links, directed=False)[1][clusters]
        grown = np.isin(clusters, clusters[queries[joined]])
        queries = _some_of_each(np.flatnonzero(grown & ~exhausted), clusters)
    return clusters


def _some_of_each(members: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """All of `members` up to QUERIES, and beyond that an even share of each cluster, at least one."""
    if len(members) <= QUERIES:
        return members
    members = members[np.argsort(clusters[members], kind="stable")]
    owners = clusters[members]
    ranks = np.arange(len(members)) - np.searchsorted(owners, owners)
    return members[ranks <= np.partition(ranks, QUERIES)[QUERIES]]


def _compare(thumbnails: list[np.ndarray], left: np.ndarray, right: np.ndarray, similarity: np.ndarray) -> np.ndarray:
    """Which pairs are repeats, given most similar first. After a long run of none, weak pairs are only sampled."""
    repeats, last = np.zeros(len(left), bool), 0
    for start in range(0, len(left), BATCH):
        if similarity[start] >= HIGH_SIMILARITY or start - last < QUERIES or start % (16 * BATCH) == 0:
            rows = slice(start, start + BATCH)
            repeats[rows] = _are_repeats(*(np.stack([thumbnails[n] for n in side[rows]]) for side in (left, right)))
            last = start if repeats[rows].any() else last
    return repeats


def _nearest(keys: np.ndarray, clusters: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The closest keys outside each query's cluster, and their similarities, both [NEIGHBOURS, queries]."""
    nearest, similarities = np.empty((NEIGHBOURS, len(queries)), int), np.empty((NEIGHBOURS, len(queries)))
    for rows in np.array_split(np.arange(len(queries)), 1 + len(queries) // 128):
        similarity, places = keys[queries[rows]] @ keys.T, np.arange(len(rows))
        similarity[clusters[queries[rows], None] == clusters] = -1
        for rank in range(NEIGHBOURS):
            best = similarity.argmax(1)
            nearest[rank, rows], similarities[rank, rows] = best, similarity[places, best]
            similarity[places, best] = -1
    return nearest, similarities


def _keys(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors [n, 122] of coarse detail at even local contrast, so that no border or overlay dominates."""
    cells, sizes = _unpack(thumbnails)
    detail = _blur(cells, 1) - _blur(cells, 2)
    # Horizons and borders run along whole rows or columns.
    detail -= _median(detail.mT).mT
    detail -= _median(detail)
    finest = _median(abs(_corners(cells)).reshape(len(cells), 1, -1))
    noise = (0.3 * np.minimum(finest, _max_noise(sizes))) ** 2 + 0.01
    energy = _blur(detail**2, 1.5)
    keys = _blur(detail / np.sqrt(energy + noise), 1.3)[:, 1::3, 1::3].reshape(len(cells), -1)
    # Frames with no detail above their noise find each other by one more coordinate.
    keys = np.hstack([keys, 10 * (1.5 - _mean(energy / noise)[:, 0]).clip(0)])
    return keys / (np.linalg.norm(keys, axis=1, keepdims=True) + 1e-6)


def _are_repeats(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of n pairs of thumbnails, whether little has changed beside what agrees, once they are aligned."""
    (first, sizes), (second, other_sizes) = _unpack(first), _unpack(second)
    sizes = np.minimum(sizes, other_sizes)
    max_shift = SIDE / (1 - 2 * MARGIN) * np.maximum(SHAKE_PIXELS / sizes, SHAKE_SHARE)[..., None]
    a, b, residual, shifts = _align(first, second, max_shift)
    # Noise is as strong between neighbouring cells as over several; a change of content is not.
    noise = np.minimum(2 * np.sqrt(_blur(_corners(residual) ** 2, 2)), 0.45 * _max_noise(sizes) + 0.3)
    edges = np.sqrt(_blur((_SLOPES.T @ (a + b)) ** 2 + ((a + b) @ _SLOPES) ** 2, BLUR)) / 2
    corners_a, corners_b = _corners(_blur(a, BLUR)), _corners(_blur(b, BLUR))
    agrees = _blur(corners_a * corners_b - 3 * (corners_a - corners_b) ** 2, 0.8) > 0.02**2 + (0.1 * noise) ** 2
    differs = ~agrees & (abs(residual) > 2.5 * noise + 0.06 * edges + 0.3)
    # Widening the changes weighs scattered ones above one compact object.
    changed = (_blur(differs.astype(np.float32), 1) > 0.15).mean((1, 2))
    shared = (agrees & _is_textured(a + b)).mean((1, 2))
    # A steep tone curve makes any picture match a blank one.
    like_contrast = abs(np.log((a.std((1, 2)) + 1) / (b.std((1, 2)) + 1))) < np.log(2)
    # One shape on a plain ground matches itself anywhere, so it may move less than a whole scene.
    moved = (abs(shifts) / max_shift).max((1, 2))
    return (
        (changed <= np.minimum(1.3 * shared + 0.003, MAX_CHANGED))
        & (like_contrast | (shared > 0.1))
        & (moved < np.where(shared > 0.3, 1.2, 0.7))
    )


def _is_textured(cells: np.ndarray) -> np.ndarray:
    """Where the detail has several directions (Harris), unlike that of a horizon or a border."""
    detail = cells - _blur(cells, 2)
    down, right = _SLOPES.T @ detail, detail @ _SLOPES
    yy, xx, xy = (_blur(product, 1.5) for product in (down**2, right**2, down * right))
    return yy * xx - xy**2 > 0.1 * (yy + xx) ** 2


def _align(first: np.ndarray, second: np.ndarray, max_shift: np.ndarray) -> tuple[np.ndarray, ...]:
    """Robust Lucas-Kanade fit of shift, zoom, a cubic tone curve and slight shading to pairs of [n, SIDE, SIDE].

    Returns both sides blurred and moved halfway, what is left of their difference, and the shift of every row and
    column [n, 2, SIDE].
    """
    count = len(first)
    shifts, zoom = np.zeros((count, 2, SIDE), np.float32), np.zeros((count, 2, 1), np.float32)
    a, b = _blur(first, BLUR), _blur(second, BLUR)
    residual = a - b - _mean(a - b)
    for step in range(3):
        if step:
            a, b = _warp(first, -shifts / 2), _warp(second, shifts / 2)
        difference, mean = a - b, (a + b - _mean(a + b)) / 2
        contrast = np.sqrt(_mean(mean**2)) + 1
        level, down, right = mean / contrast, _SLOPES.T @ mean, mean @ _SLOPES
        tone = [np.ones_like(level), level, level**2, level**2 * level]
        terms = np.stack([*tone, down, down * _RAMP[:, None], right, right * _RAMP], 1).reshape(count, 8, -1)
        weights = 1 / (1 + (residual / (_mean(abs(residual)) + 0.3)) ** 2) ** 2
        weighted = terms * weights.reshape(count, 1, -1)
        fit = np.linalg.solve(weighted @ terms.mT + _RIDGE, weighted @ difference.reshape(count, -1, 1))
        wider = (zoom + fit[:, 5::2]).clip(-max_shift / 3, max_shift / 3) - zoom
        move = (shifts + fit[:, 4::2] + wider * _RAMP).clip(-1.3 * max_shift, 1.3 * max_shift) - shifts
        shifts, zoom = shifts + move, zoom + wider
        residual = difference - (fit[:, :4].mT @ terms[:, :4]).reshape(a.shape)
        residual -= move[:, 0, :, None] * down + move[:, 1, None] * right
    shading = _blur(weights * residual, 3) / (_blur(weights, 3) + 1e-6)
    return a, b, residual - shading.clip(-0.1 * contrast, 0.1 * contrast), shifts


def _unpack(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cells [n, SIDE, SIDE] and frame sizes [n, 2]."""
    return thumbnails[:, :-2].reshape(-1, SIDE, SIDE), thumbnails[:, -2:]


def _max_noise(sizes: np.ndarray) -> np.ndarray:
    """[n, 1, 1]: what averaging over a cell leaves of MAX_PIXEL_NOISE."""
    return MAX_PIXEL_NOISE * SIDE / np.sqrt(sizes.prod(1).clip(SIDE**2))[:, None, None]


def _mean(cells: np.ndarray) -> np.ndarray:
    return cells.mean((1, 2), keepdims=True)


def _median(values: np.ndarray) -> np.ndarray:
    """Over the last axis. Several times faster than np.median."""
    return np.sort(values)[..., values.shape[-1] // 2, None]


def _corners(cells: np.ndarray) -> np.ndarray:
    """The mixed derivative, which is zero on gradients and on level or upright edges."""
    return _STEPS.T @ cells @ _STEPS


def _blur(cells: np.ndarray, radius: float) -> np.ndarray:
    kernel = _gaussians(_CENTRES, radius)
    return kernel.T @ cells @ kernel


def _warp(cells: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    kernels = _gaussians(_CENTRES + shifts, BLUR)
    return kernels[:, 0].mT @ cells @ kernels[:, 1]


def _gaussians(centres: np.ndarray, radius: float) -> np.ndarray:
    """[..., SIDE, SIDE]: each column averages around one of the centres [..., SIDE]."""
    # The cap keeps denormal numbers, which are slow, out of the products.
    weights = np.exp(-0.5 * np.minimum(((centres[..., None, :] - _CENTRES[:, None]) / radius) ** 2, 40))
    return weights / weights.sum(-2, keepdims=True)
