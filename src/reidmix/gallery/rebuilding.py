"""Changing a gallery's model. It stays searchable with the old one until the last commit."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path

import numpy as np

from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.gallery.model_cache import ModelCache
from reidmix.matching.similarity import FloatArray
from reidmix.media.tracklets import CROP_BATCH_SIZE
from reidmix.models.backbones import hub
from reidmix.models.encoder import Encoder
from reidmix.models.header import SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY, find_bundled_name, read_header, resolve_model_path
from reidmix.progress import Progress
from reidmix.storage.database import Database
from reidmix.storage.records import ConcurrentDeletion
from reidmix.storage.repositories import embeddings, models, sightings, state
from reidmix.storage.repositories.models import StoredModel


def list_model_aliases(model_file: Path) -> list[str]:
    """A bundled model's name keeps referring to the gallery's copy after a later release has replaced that model."""
    return list(filter(None, [find_bundled_name(model_file)]))


def replace_provisional_model(database: Database, model_cache: ModelCache, model: StrPath | None) -> None:
    """Give `model` to a gallery that was created only to hold camera settings. Any other gallery is unchanged."""

    def is_provisional() -> bool:
        with database.read() as transaction:
            return state.is_model_provisional(transaction)

    if is_provisional():
        encoder = model_cache.get_encoder(model)
        with database.lock():
            if is_provisional():
                rebuild_gallery(database, resolve_model_path(model), encoder)


def rebuild_gallery(database: Database, model_file: Path, encoder: Encoder) -> None:
    """Embed the stored crops again, so that no source is needed. The same call again resumes.

    Other writers, such as live cameras, go on meanwhile. They wait only for what they added during the rebuild.
    """
    with database.read() as transaction:
        model = models.get_active_model(transaction)
        can_keep_embeddings = _have_same_network(model.file, model_file) and embeddings.has_all_vectors(
            transaction, model
        )
    if not can_keep_embeddings:
        with database.write() as transaction:
            model = models.stage_model(transaction, model_file, encoder.dim)
        for _ in range(2):  # the second pass embeds what was added during the first, which may have taken hours
            _stage_embeddings(database, model, encoder)
    with database.lock():
        if not can_keep_embeddings:
            _stage_embeddings(database, model, encoder)
        with database.write() as transaction:
            if model not in (models.get_active_model(transaction), models.find_staged_model(transaction)):
                raise InputError(f"{database.directory}: another rebuild changed its model meanwhile")
            file_name = models.copy_model_file(transaction, model_file)
            models.activate_model(transaction, model.id, file_name, list_model_aliases(model_file))
        with database.write() as transaction:
            models.delete_obsolete_models(transaction)


def _stage_embeddings(database: Database, model: StoredModel, encoder: Encoder) -> None:
    """A sighting that is extended or deleted while it is embedded is not staged."""
    with database.read() as transaction:
        sighting_ids = embeddings.list_unstaged_ids(transaction)
    with Progress("Rebuilding", len(sighting_ids)) as progress:
        for batch_ids in batched(sighting_ids, CROP_BATCH_SIZE, strict=False):
            vectors = _embed_sightings(database, batch_ids, encoder)
            with database.write() as transaction:
                if models.find_staged_model(transaction) != model:
                    raise InputError(f"{database.directory}: another rebuild changed its model meanwhile")
                stored = sightings.list_sightings(transaction, batch_ids)
                if keys := [key for sighting in stored if (key := (sighting.id, sighting.revision)) in vectors]:
                    embeddings.stage_vectors(
                        transaction, model, [key[0] for key in keys], np.stack([vectors[key] for key in keys])
                    )
            progress.advance(len(batch_ids))


def _embed_sightings(
    database: Database, sighting_ids: Sequence[int], encoder: Encoder
) -> dict[tuple[int, int], FloatArray]:
    """Return the mean of each sighting's crops, by its id and revision."""
    crops = {}
    with database.read() as transaction:
        for sighting in sightings.list_sightings(transaction, sighting_ids):
            with suppress(ConcurrentDeletion):
                crops[sighting.id, sighting.revision] = sightings.read_blob(transaction, sighting).crops
    vectors = encoder.embed(crop.jpeg for own_crops in crops.values() for crop in own_crops)
    parts = np.split(vectors, np.cumsum([len(own_crops) for own_crops in crops.values()], dtype=int))
    return {key: part.mean(0) for key, part in zip(crops, parts, strict=False)}


def _have_same_network(old_file: Path, new_file: Path) -> bool:
    """Return True if two models differ at most in their thresholds and probes."""
    if not old_file.exists():
        return False
    ignored_fields = {"format", "thresholds", "probes", "training"}
    old_header, new_header = (read_header(file).model_dump(exclude=ignored_fields) for file in (old_file, new_file))
    return old_header == new_header and _read_weights(old_file) == _read_weights(new_file)


def _read_weights(path: Path) -> dict[str, bytes]:
    with hub.open_tensors(path, "np") as file:
        return {name: file.get_tensor(name).tobytes() for name in {*file.keys()} - {SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY}}
