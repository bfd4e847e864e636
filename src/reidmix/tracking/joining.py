"""Joining pieces of tracks end to start, across ever longer gaps (Huang, Wu and Nevatia, 2008)."""

import numpy as np

from reidmix.matching.similarity import l2_normalize
from reidmix.tracking.appearance import SimilarityStatistics, find_concurrent_pairs
from reidmix.tracking.association import solve_assignment
from reidmix.tracking.kalman import IMPOSTOR_STD, Floats, compute_log_likelihood_ratios
from reidmix.tracking.pieces import MAX_MISSED_SECONDS, Piece, compute_reliabilities

MAX_JOIN_GAP_SECONDS = 20.0
ROUND_GAPS_SECONDS = (0.7, 1.5, 3.0, 6.0, MAX_JOIN_GAP_SECONDS, MAX_JOIN_GAP_SECONDS)
# Standard deviations of centre x, centre y, width and height in box heights: at once, and after one second.
END_STD, DRIFT_STD = np.array([0.074, 0.074, 0.095, 0.095]), np.array([0.17, 0.063, 0.03, 0.04])
VELOCITY_DECAY_SECONDS = 4.0
APPEARANCE_WEIGHT, MAX_APPEARANCE_SCORE = 2.5, 8.0  # a factor, and a bound in nats
NEUTRAL_SHARE = 0.63  # see `score_similarities`
NEAREST_TRACK_MARGIN = 0.04  # the neutral similarity is at most this far below that to the nearest concurrent piece
MAX_REJOIN_MOTION_SCORE = 7.0  # nats
SAME_TRACK_BONUS, GAP_PENALTY, MIN_JOIN_SCORE = 1.0, 0.45, 4.2  # nats


def join_pieces(pieces: list[Piece], statistics: SimilarityStatistics) -> list[Piece]:
    """A piece that has an identity is never appended to another."""
    for max_gap_seconds in ROUND_GAPS_SECONDS if pieces else ():
        successors = dict(solve_assignment(_score_joins(pieces, statistics, max_gap_seconds), MIN_JOIN_SCORE))
        chains = [[first] for first in sorted(set(range(len(pieces))) - set(successors.values()))]
        for chain in chains:
            while chain[-1] in successors:
                chain.append(successors[chain[-1]])
        pieces = [
            Piece(np.concatenate([pieces[index].observations for index in chain])) if chain[1:] else pieces[chain[0]]
            for chain in chains
        ]
    return pieces


def _score_joins(pieces: list[Piece], statistics: SimilarityStatistics, max_gap_seconds: float) -> Floats:
    """Return the log-likelihood ratio that the piece of each column continues the piece of each row."""
    firsts, lasts = (np.array([piece.observations[end] for piece in pieces]) for end in (0, -1))
    gaps = firsts["time"] - lasts["time"][:, None]
    is_next_step = firsts["step"] == lasts["step"][:, None] + 1
    rows, columns = np.nonzero((gaps > 0) & ((gaps <= max_gap_seconds) | is_next_step) & (firsts["identity"] == 0))
    ends, gaps = np.array([piece.ends for piece in pieces]), gaps[rows, columns]
    is_same_track = lasts["track"][rows] == firsts["track"][columns]
    motion_scores = _score_motion(ends[rows, 1], ends[columns, 0], gaps[:, None]) + SAME_TRACK_BONUS * is_same_track
    # These were split by appearance. The online tracker made their boxes continuous, so that proves little.
    is_change = is_same_track & (gaps <= MAX_MISSED_SECONDS)
    motion_scores[is_change] = motion_scores[is_change].clip(max=MAX_REJOIN_MOTION_SCORE)
    appearance_scores = _score_appearance(pieces, np.stack([firsts["time"], lasts["time"]], 1), statistics)
    scores = np.full((len(pieces), len(pieces)), -1e3)
    scores[rows, columns] = motion_scores + appearance_scores[rows, columns] - GAP_PENALTY * np.log1p(gaps)
    return scores


def _score_motion(ends: Floats, starts: Floats, gaps: Floats) -> Floats:
    """`ends` and `starts` hold a box and its velocity: (pairs, 2, 4)."""
    heights = (np.abs(ends[:, 0, 3:]) + np.abs(starts[:, 0, 3:])) / 2
    effective_seconds = VELOCITY_DECAY_SECONDS * -np.expm1(-gaps / VELOCITY_DECAY_SECONDS)
    shifts = effective_seconds * (ends[:, 1] + starts[:, 1]) / 2 * [1, 1, 0, 0]
    deviations = np.minimum(np.hypot(END_STD, DRIFT_STD * gaps), IMPOSTOR_STD)
    return compute_log_likelihood_ratios((starts[:, 0] - ends[:, 0] - shifts) / heights, deviations, IMPOSTOR_STD)


def _score_appearance(pieces: list[Piece], time_spans: Floats, statistics: SimilarityStatistics) -> Floats:
    zeros = 0 * next((piece.appearance for piece in pieces if piece.appearance is not None), np.zeros(1, np.float32))
    sums = np.array([zeros if piece.appearance is None else piece.appearance for piece in pieces])
    weights, means = np.linalg.norm(sums, axis=1), l2_normalize(sums)
    similarities, reliabilities = means @ means.T, compute_reliabilities(weights)
    nearest = np.where(find_concurrent_pairs(time_spans), similarities, -1).max(1)
    min_neutral = (nearest + nearest[:, None]) / 2 - NEAREST_TRACK_MARGIN
    scores = APPEARANCE_WEIGHT * statistics.score_similarities(similarities, NEUTRAL_SHARE, min_neutral)
    return scores.clip(max=MAX_APPEARANCE_SCORE) * np.minimum(reliabilities, reliabilities[:, None])
