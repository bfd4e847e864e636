"""Adapting a model to the site that a gallery shows, without labels.

A student is fine-tuned towards `default`'s embeddings of the site. Any other model has no stronger teacher,
and is whitened. A trial fit is scored on held-out people. If the scores improve, the final fit uses all people.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from reidmix import outputs
from reidmix.data.seen_hashes import SeenHashes
from reidmix.distributed import get_world
from reidmix.errors import InputError
from reidmix.evaluation.metrics import score
from reidmix.files import make_absolute
from reidmix.gallery.gallery import Gallery
from reidmix.gallery.identities.pseudo_labels import SiteSample, sample_site
from reidmix.jobs.inheritance import MAX_COMPARED_IMAGES, inherit_probes, inherit_thresholds
from reidmix.matching.grading import apply_fisher_transform
from reidmix.matching.similarity import FloatArray, IndexArray, l2_normalize, sample_evenly
from reidmix.matching.whitening import fit_whitening
from reidmix.media.images import compute_image_fingerprint
from reidmix.methods.site import SiteDistillation
from reidmix.models import model_file
from reidmix.models.encoder import Encoder
from reidmix.models.exported import reject_exported_model
from reidmix.models.model_file import Model
from reidmix.storage.repositories import sightings
from reidmix.training import budget
from reidmix.training.trainer import Trainer

DEFAULT_MINUTES = 10
DEFAULT_DIM = 768
HELD_OUT_SHARE = 0.25  # of the people with several crops
MIN_HELD_OUT_PEOPLE, MAX_HELD_OUT_PEOPLE = 2, 150
MIN_D_PRIME_GAIN = 0.02
MAX_MAP_LOSS = 1.0  # mAP is near 100 and noisy under a model's own links
# With this many held out, a student gains more than those links can show. Its trial only guards against these losses.
MANY_HELD_OUT_PEOPLE, HARMFUL_MAP_LOSS, HARMFUL_D_PRIME_LOSS = 10, 3.0, 0.3
# The fractions of the time left that are spent on embedding the site for a student, the trial, and the final fit.
_EMBEDDING_SHARE, _TRIAL_SHARE, _FINAL_SHARE = 0.35, 0.22, 0.85
TRIAL_EPOCHS, EPOCHS = 12, 40  # at most


class HeldOutScore(NamedTuple):
    map: float
    d_prime: float  # the distance between genuine and impostor similarities, in standard deviations


@dataclass(frozen=True)
class AdaptationResult:
    """The result of adapting to a gallery. The scores use pseudo-labels, not ground truth."""

    crops: int
    people: int
    held_out: int  # people; 0 if there were too few
    before: HeldOutScore | None
    after: HeldOutScore | None
    is_student: bool = False

    @property
    def helped(self) -> bool:
        """If False, the written model has the initial model's weights."""
        has_many_people = self.is_student and self.held_out >= MANY_HELD_OUT_PEOPLE
        return self._is_better() or (has_many_people and self._is_better(-HARMFUL_D_PRIME_LOSS, HARMFUL_MAP_LOSS))

    def _is_better(self, d_prime_gain: float = MIN_D_PRIME_GAIN, map_loss: float = MAX_MAP_LOSS) -> bool:
        before, after = self.before, self.after
        return bool(
            before and after and after.d_prime >= before.d_prime + d_prime_gain and after.map > before.map - map_loss
        )

    @property
    def verdict(self) -> str:
        if not (self.before and self.after):
            return (
                f"Nothing was learnt: {self.crops:,} crops are too few to test a change on. "
                f"That takes {2 * MIN_HELD_OUT_PEOPLE} people, each linked across several. The model is unchanged."
            )
        scores = (
            f"mAP {self.before.map:.1f} → {self.after.map:.1f}, d′ {self.before.d_prime:.2f} → {self.after.d_prime:.2f}"
        )
        outcome = "Adapting did not help, so the model is unchanged."
        if self._is_better():
            outcome = "Adapting helped."
        elif self.helped:
            outcome = "Adapting did no harm, and is kept: among this many people it gains more than the links can show."
        return f"{outcome} On {self.held_out:,} held-out people, labelled by linking: {scores}."


class _FittedModel(NamedTuple):
    model: Model
    embed: Callable[[IndexArray], FloatArray]  # rows of the sample


def learn_site(
    gallery: Gallery,
    out: Path,
    model: Encoder | None = None,
    minutes: float | None = None,
    overwrite: bool = False,
    started: float | None = None,
) -> AdaptationResult:
    """Write the adapted model. By default it starts from the gallery's own."""
    started = time.monotonic() if started is None else started
    seconds = 60 * budget.validate_minutes(DEFAULT_MINUTES if minutes is None else minutes)
    if get_world().world_size > 1:
        raise InputError(f"{gallery.path}: adapting to a gallery takes one process; leave out torchrun")
    outputs.check_replaceable(out, overwrite)
    initial_encoder = model or gallery.encoder
    reject_exported_model(initial_encoder.model, out)

    def compute_deadline(fraction: float) -> float:
        return (now := time.monotonic()) + fraction * (started + seconds - now)

    teacher = _select_teacher(initial_encoder)
    gallery.flush()
    gallery.link_new()
    site = sample_site(
        gallery.database, teacher, compute_deadline(_FINAL_SHARE if teacher is initial_encoder else _EMBEDDING_SHARE)
    )

    fit = partial(_fit_whitened_model if teacher is initial_encoder else _fit_distilled_model, initial_encoder, site)

    def embed_with_initial_model(rows: IndexArray) -> FloatArray:
        return (
            site.vectors[rows]
            if teacher is initial_encoder
            else initial_encoder.embed([site.paths[row] for row in rows])
        )

    held_out_rows = _select_held_out_rows(site.people)
    adaptation = AdaptationResult(
        len(site.paths), site.people.max().item() + 1, 0, None, None, is_student=teacher is not initial_encoder
    )
    result = initial_encoder.model
    if len(held_out_rows):
        trial = fit(
            np.setdiff1d(np.arange(len(site.paths)), held_out_rows), TRIAL_EPOCHS, compute_deadline(_TRIAL_SHARE)
        )
        scores = [
            _score_held_out(vectors, site.people[held_out_rows])
            for vectors in (embed_with_initial_model(held_out_rows), trial.embed(held_out_rows))
        ]
        adaptation = replace(
            adaptation, held_out=len(np.unique(site.people[held_out_rows])), before=scores[0], after=scores[1]
        )
    if adaptation.helped:
        fitted = fit(np.arange(len(site.paths)), EPOCHS, compute_deadline(_FINAL_SHARE))
        result = _finalize_model(
            fitted, embed_with_initial_model, initial_encoder, teacher, site, gallery.path, adaptation
        )
    elif not result.header.thresholds:
        rows = sample_evenly(len(site.paths), MAX_COMPARED_IMAGES)
        paths = [site.paths[row] for row in rows]
        header = inherit_thresholds(
            result.header, teacher.header, site.vectors[rows], embed_with_initial_model(rows), paths, site.cameras[rows]
        )
        result = replace(result, header=header)
    with gallery.database.read() as transaction:
        sampled_ids = set(site.sighting_ids.tolist())
        if adaptation.helped and len(sightings.list_sightings(transaction, sampled_ids)) < len(sampled_ids):
            raise InputError(f"{gallery.path}: a sampled sighting was deleted during adaptation; adapt again")
    outputs.write_files({out: model_file.serialize_model(result)}, overwrite)
    return adaptation


def _select_teacher(initial_encoder: Encoder) -> Encoder:
    """Return `default` for a student of its dimension. Any other model is its own teacher."""
    if initial_encoder.header.method != "student" or initial_encoder.dim != DEFAULT_DIM:
        return initial_encoder
    return Encoder.from_model(model_file.read_model("default", initial_encoder.hardware, {}), initial_encoder.hardware)


def _select_held_out_rows(people: IndexArray) -> IndexArray:
    """Return the rows of a sample of the people who have several crops. It is empty if there are too few."""
    candidates = np.flatnonzero(np.bincount(people) > 1)
    count = np.clip(int(HELD_OUT_SHARE * len(candidates)), MIN_HELD_OUT_PEOPLE, MAX_HELD_OUT_PEOPLE)
    chosen = np.random.default_rng(0).permutation(candidates)[: count if len(candidates) >= 2 * count else 0]
    return np.flatnonzero(np.isin(people, chosen))


def _score_held_out(vectors: FloatArray, people: IndexArray) -> HeldOutScore:
    rows, pairs = np.arange(len(people)), np.triu_indices(len(people), 1)
    scores = score(vectors, vectors, query_ids=people, gallery_ids=people, query_cameras=rows, gallery_cameras=rows)
    values, is_same = apply_fisher_transform((vectors @ vectors.T)[pairs]), people[pairs[0]] == people[pairs[1]]
    genuine, impostor = values[is_same], values[~is_same]
    return HeldOutScore(
        scores.map, float((genuine.mean() - impostor.mean()) / np.sqrt((genuine.var() + impostor.var()) / 2 + 1e-12))
    )


def _fit_whitened_model(
    initial_encoder: Encoder, site: SiteSample, rows: IndexArray, _epochs: int, _deadline: float
) -> _FittedModel:
    matrix = fit_whitening(site.vectors[rows], site.people[rows], site.cameras[rows])
    network, hardware = initial_encoder.model.network, initial_encoder.hardware
    network = copy.deepcopy(network, {id(buffer): buffer for buffer in network.buffers()})  # CLIP's stay shared
    network.apply_whitening(torch.from_numpy(matrix))
    return _FittedModel(
        replace(initial_encoder.model, network=network.to(hardware.device)),
        lambda selected_rows: l2_normalize(site.vectors[selected_rows] @ matrix),
    )


def _fit_distilled_model(
    initial_encoder: Encoder, site: SiteSample, rows: IndexArray, epochs: int, deadline: float
) -> _FittedModel:
    vectors, people, paths = site.vectors[rows], site.people[rows], [site.paths[row] for row in rows]
    vectors = l2_normalize(vectors @ fit_whitening(vectors, people, site.cameras[rows]))
    method = SiteDistillation(
        initial_encoder.model, paths, vectors, people, site.negative_pairs, epochs, initial_encoder.hardware
    )
    try:
        state = method.create_state(budget.fit_plan(method, deadline, 0)[0])
    except budget.BudgetTooShortError as error:  # its message states the minutes of this fit only
        raise InputError("--minutes is too short to learn this site on this computer; give it twice as long") from error
    Trainer(state, None, now := time.monotonic(), (deadline - now) / 60).run(None)
    encoder = Encoder.from_model(
        model := replace(initial_encoder.model, network=state.network.eval()), initial_encoder.hardware
    )
    return _FittedModel(model, lambda selected_rows: encoder.embed([site.paths[row] for row in selected_rows]))


def _finalize_model(
    fitted: _FittedModel,
    embed_with_initial_model: Callable[[IndexArray], FloatArray],
    initial_encoder: Encoder,
    teacher: Encoder,
    site: SiteSample,
    gallery_directory: Path,
    adaptation: AdaptationResult,
) -> Model:
    """Add probes, thresholds, and the hashes by which `evaluate` recognises the site's crops."""
    rows = sample_evenly(len(site.paths), MAX_COMPARED_IMAGES)
    paths, before, after = [site.paths[row] for row in rows], embed_with_initial_model(rows), fitted.embed(rows)
    header = inherit_probes(initial_encoder.header, initial_encoder.model.header, before, after)
    header = inherit_thresholds(header, initial_encoder.header, before, after, paths, site.cameras[rows])
    record = {
        "adapted": {
            "gallery": make_absolute(gallery_directory).name,
            "crops": adaptation.crops,
            "people": adaptation.people,
        }
    }
    seen = (
        SeenHashes(frozenset([*map(compute_image_fingerprint, site.paths), *site.source_fingerprints]))
        | initial_encoder.model.seen
        | teacher.model.seen
    )
    return Model(header.model_copy(update={"training": header.training | record}), fitted.model.network, seen)
