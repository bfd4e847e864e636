"""A model's impostor distribution, and the similarity thresholds that it gives for a false-match rate."""

import math
from statistics import NormalDist

from pydantic import Field

from reidmix.errors import InputError
from reidmix.settings import Settings

# Indexed by the number of tracks (mean embeddings) in a pair.
PAIRINGS = ("images", "image and track", "tracks")
DEFAULT_FALSE_MATCH_RATE = 0.01


class ImpostorTail(Settings):
    """The upper tail of the similarities between different people, as a normal distribution of their atanh."""

    centre: float
    spread: float = Field(ge=0)

    def compute_upper_quantile(self, fraction: float) -> float:
        """Return the similarity that `fraction` of impostor pairs exceed."""
        return math.tanh(self.centre - self.spread * NormalDist().inv_cdf(fraction))


class Thresholds(Settings):
    raw: dict[str, ImpostorTail]  # by pairing; a pairing with too few samples is absent
    calibrated: dict[str, ImpostorTail]
    # The fraction of searches for an absent person that return a match.
    false_matches: float = Field(DEFAULT_FALSE_MATCH_RATE, gt=0, lt=1)
    fitted_on: list[str]

    def compute_threshold(
        self,
        pairing: str = "images",
        candidate_count: int = 1,
        calibration_strength: float = 0,
        false_matches: float | None = None,
    ) -> float:
        """Return the similarity that the best of `candidate_count` impostors exceeds at the rate `false_matches`.

        `calibration_strength` interpolates between the raw (0) and calibrated (1) thresholds.
        """
        false_match_rate = self.false_matches if false_matches is None else validate_false_match_rate(false_matches)
        raw, calibrated = (
            tail.compute_upper_quantile(compute_pair_false_match_rate(false_match_rate, candidate_count))
            for tail in self.get_tails(pairing)
        )
        return raw + calibration_strength * (calibrated - raw)

    def get_tails(self, pairing: str) -> tuple[ImpostorTail, ImpostorTail]:
        """Return the raw and calibrated tails of `pairing`, or of the nearest earlier pairing that was fitted."""
        pairing = next(name for name in PAIRINGS[PAIRINGS.index(pairing) :: -1] if name in self.raw)
        return self.raw[pairing], self.calibrated[pairing]


def compute_pair_false_match_rate(false_matches: float, candidate_count: int) -> float:
    """Return the per-pair false-match rate that gives `false_matches` per search of `candidate_count` items."""
    return -math.expm1(math.log1p(-false_matches) / max(1, candidate_count))


def validate_false_match_rate(false_matches: float) -> float:
    if not 0 < false_matches < 1:
        raise InputError(f"the false-match rate must be between 0 and 1, such as 0.01, not {false_matches}")
    return false_matches
