"""Describing a gallery or a model."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from reidmix.files import StrPath
from reidmix.gallery.cameras.cleanup import resume_cleanup
from reidmix.gallery.erasure.execution import resume_erasures
from reidmix.gallery.model_cache import ModelCache
from reidmix.models.header import BUNDLED_MODELS, find_bundled_name, read_header, resolve_model_path
from reidmix.runtime.device_config import DeviceConfig
from reidmix.storage.database import Database, Transaction
from reidmix.storage.layout import FORMAT, is_gallery
from reidmix.storage.records import SourceKind, SourceState, format_timestamp
from reidmix.storage.repositories import cameras, models, people, sightings, sources, state, tombstones


def info(location: StrPath) -> dict[str, Any]:
    """Describe a gallery, or a model: a bundled one, a run directory or a model file."""
    if not is_gallery(Path(location)):
        return _describe_model(resolve_model_path(location))
    with Database(Path(location)) as database:
        resume_erasures(database)
        resume_cleanup(database, ModelCache(DeviceConfig()))
        with database.read() as transaction:
            return _describe_gallery(transaction)


def _describe_gallery(transaction: Transaction) -> dict[str, Any]:
    model, erased_count = (
        models.get_active_model(transaction),
        sources.count_sources(transaction, state=SourceState.ERASED),
    )
    model_fields = _describe_model(model.require_file(), model.aliases)
    if state.is_model_provisional(transaction):
        model_fields["name"] += ", until the first index chooses the model"
    return {
        "kind": "gallery",
        "format": FORMAT,
        "megabytes": round(state.compute_size_bytes(transaction) / 1e6, 1),
        "videos": sources.count_sources(transaction, SourceKind.VIDEO, SourceKind.LIVE),
        "images": sources.count_sources(transaction, SourceKind.IMAGE),
        "sightings": state.get_counters(transaction).sighting_count,
        "tracks": sightings.count_tracks(transaction),
        "people": people.count_people(transaction),
        "not_linked": people.count_unlinked(transaction),
        "forgotten": erased_count + tombstones.count_tombstones(transaction),
        "read_by_fallback_detector": sources.count_read_by_fallback(transaction),
        "cameras": [
            {
                "name": camera.name or "",
                "sources": camera.source_count,
                "sightings": camera.sighting_count,
                "first": _format_local_time(camera.first_time),
                "last": _format_local_time(camera.last_time),
            }
            for camera in cameras.compute_statistics(transaction)
        ],
        "model": model_fields,
    }


def _format_local_time(timestamp: float | None) -> str | None:
    return format_timestamp(None if timestamp is None else datetime.fromtimestamp(timestamp).astimezone())


def _describe_model(path: Path, aliases: Sequence[str] = ()) -> dict[str, Any]:
    header = read_header(path)
    earlier_names = (f"{alias}, of an earlier release" for alias in aliases if alias in BUNDLED_MODELS)
    return {
        "kind": "model",
        "name": find_bundled_name(path) or next(earlier_names, str(path)),
        "format": header.format,
        "megabytes": round(path.stat().st_size / 1e6, 1),
        "method": "the default recipe" if header.method == "tuned" else header.method,
        "backbone": header.config.backbone,
        "input": "{}×{}".format(*header.size),
        "trained_on": header.sources,
        "steps": header.training.get("plan", {}).get("steps"),
        "thresholds_fitted_on": header.thresholds.fitted_on if header.thresholds else [],
        "probes_fitted_on": header.probes.fitted_on if header.probes else [],
    }
