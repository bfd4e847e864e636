"""Fits a model's thresholds to labelled samples, or transfers another model's thresholds without labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.calibration import Calibration
from reidmix.matching.grading import apply_fisher_transform
from reidmix.matching.similarity import FloatArray, IndexArray, compute_pairwise_similarities, l2_normalize
from reidmix.matching.thresholds import DEFAULT_FALSE_MATCH_RATE, PAIRINGS, ImpostorTail, Thresholds
from reidmix.media.tracklets import CROPS_PER_TRACKLET

MIN_PERSON_COUNT = 20
MIN_DATA_MESSAGE = f"Thresholds need at least {2 * MIN_PERSON_COUNT} images of {MIN_PERSON_COUNT} people"
_MIN_IMPOSTOR_PAIRS, _MAX_ROWS = 500, 3000
_TRANSFER_Z_SCORES = np.linspace(1, 3, 8)  # standard deviations above the impostor mean


class LabelledSample(Protocol):
    @property
    def person(self) -> str: ...

    @property
    def camera(self) -> str: ...


LabelledSite = tuple[Sequence[LabelledSample], FloatArray]  # a site's samples and their L2-normalised embeddings


class LabelledEmbeddings(NamedTuple):
    vectors: FloatArray
    people: IndexArray
    cameras: IndexArray

    def select_rows(self, selection: NDArray[np.bool_]) -> Self:
        return type(self)(self.vectors[selection], self.people[selection], self.cameras[selection])


def build_image_and_track_embeddings(
    samples: Sequence[LabelledSample], vectors: FloatArray
) -> tuple[LabelledEmbeddings, LabelledEmbeddings]:
    """Return image and track embeddings. A track is the mean of one person's images from one camera.

    Distractors are excluded, because two of them may show the same person.
    """
    labelled_rows = [row for row, sample in enumerate(samples) if sample.person]
    labels = ([samples[row].person for row in labelled_rows], [samples[row].camera for row in labelled_rows])
    images = LabelledEmbeddings(vectors[labelled_rows], *(np.unique(names, return_inverse=True)[1] for names in labels))
    rows_by_track = defaultdict(list)
    for row, key in enumerate(zip(images.people, images.cameras, strict=True)):
        rows_by_track[key].append(row)
    groups = [rows[:: -(-len(rows) // CROPS_PER_TRACKLET)] for rows in rows_by_track.values() if len(rows) > 1]
    means = np.array([images.vectors[rows].mean(0) for rows in groups], np.float32).reshape(-1, vectors.shape[1])
    first_rows = [rows[0] for rows in groups]
    return images, LabelledEmbeddings(means, images.people[first_rows], images.cameras[first_rows])


def fit_thresholds(
    sites: Mapping[str, LabelledSite], false_matches: float = DEFAULT_FALSE_MATCH_RATE
) -> Thresholds | None:
    """Return the thresholds fitted on `sites`, or None if they have too few people or impostor pairs."""
    site_embeddings = [build_image_and_track_embeddings(*site) for site in sites.values()]
    if sum(len(np.unique(images.people)) for images, _ in site_embeddings) < MIN_PERSON_COUNT:
        return None
    raw = _fit_tails([[rows._replace(vectors=l2_normalize(rows.vectors)) for rows in site] for site in site_embeddings])
    if PAIRINGS[0] not in raw:
        return None
    thresholds = Thresholds(raw=raw, calibrated=raw, false_matches=false_matches, fitted_on=list(sites))
    calibrated, reliable = [], []
    for images, tracks in site_embeddings:
        calibration = Calibration.fit(images.vectors.__getitem__, images.cameras, thresholds)
        calibrated.append(
            [
                embeddings._replace(vectors=calibration.apply(embeddings.vectors, embeddings.cameras))
                for embeddings in (images, tracks)
            ]
        )
        reliable.append(
            [embeddings.select_rows(calibration.is_reliable(embeddings.cameras)) for embeddings in calibrated[-1]]
        )
    # Cameras with few people are only weakly calibrated, so tails from reliable cameras take precedence.
    return thresholds.model_copy(update={"calibrated": _fit_tails(calibrated) | _fit_tails(reliable)})


def transfer_thresholds(
    thresholds: Thresholds, old_embeddings: FloatArray, new_embeddings: FloatArray, cameras: IndexArray
) -> Thresholds:
    """Transfer `thresholds` to a new model, from both models' embeddings of the same images.

    Near the thresholds, an affine map matches the similarity quantiles of `old_embeddings` to those of
    `new_embeddings`. The same fraction of pairs then passes under both models, so no identity labels are needed.
    """
    cameras = np.unique(cameras, return_inverse=True)[1]

    def transfer_tails(tails: Mapping[str, ImpostorTail], *model_embeddings: FloatArray) -> dict[str, ImpostorTail]:
        scores = [apply_fisher_transform(compute_pairwise_similarities(rows)) for rows in model_embeddings]
        levels = tails[PAIRINGS[0]].centre + tails[PAIRINGS[0]].spread * _TRANSFER_Z_SCORES
        fractions = (scores[0][:, None] < levels).mean(0).clip(0.01, 0.998)
        old_quantiles, new_quantiles = (np.quantile(model_scores, fractions) for model_scores in scores)
        slope = (new_quantiles.std() + 1e-4) / (old_quantiles.std() + 1e-4)
        shift = new_quantiles.mean() - slope * old_quantiles.mean()
        return {
            name: ImpostorTail(centre=shift + slope * tail.centre, spread=slope * tail.spread)
            for name, tail in tails.items()
        }

    def calibrate_embeddings(vectors: FloatArray, model_thresholds: Thresholds) -> FloatArray:
        return Calibration.fit(vectors.__getitem__, cameras, model_thresholds).apply(vectors, cameras)

    new_thresholds = thresholds.model_copy(
        update={"raw": transfer_tails(thresholds.raw, old_embeddings, new_embeddings)}
    )
    tails = transfer_tails(
        thresholds.calibrated,
        calibrate_embeddings(old_embeddings, thresholds),
        calibrate_embeddings(new_embeddings, new_thresholds),
    )
    return new_thresholds.model_copy(update={"calibrated": tails})


def _fit_tails(sites: Sequence[Sequence[LabelledEmbeddings]]) -> dict[str, ImpostorTail]:
    tails = {}
    for name, (index_a, index_b) in zip(PAIRINGS, ((0, 0), (0, 1), (1, 1)), strict=True):
        impostor_scores = np.concatenate([_compute_impostor_scores(site[index_a], site[index_b]) for site in sites])
        if len(impostor_scores) >= _MIN_IMPOSTOR_PAIRS:
            tails[name] = _fit_tail(impostor_scores)
    return tails


def _compute_impostor_scores(embeddings_a: LabelledEmbeddings, embeddings_b: LabelledEmbeddings) -> FloatArray:
    slice_a, slice_b = (slice(None, None, 1 + len(rows.people) // _MAX_ROWS) for rows in (embeddings_a, embeddings_b))
    return (embeddings_a.vectors[slice_a] @ embeddings_b.vectors[slice_b].T)[
        embeddings_a.people[slice_a, None] != embeddings_b.people[slice_b]
    ]


def _fit_tail(impostor_scores: FloatArray) -> ImpostorTail:
    """Fit a normal tail to the highest reliably estimated quantiles, for extrapolation to large galleries."""
    min_fraction = max(20 / len(impostor_scores), 1e-5)
    fractions = np.geomspace(min(0.2, 1000 * min_fraction), min_fraction, 8)
    z_values = apply_fisher_transform(np.quantile(impostor_scores, 1 - fractions).astype(float))
    spread, centre = np.polyfit([-NormalDist().inv_cdf(fraction) for fraction in fractions], z_values, 1)
    return ImpostorTail(centre=centre, spread=max(0, spread))
