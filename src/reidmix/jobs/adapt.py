"""Domain adaptation: fine-tuning on a gallery, or fitting RaMoE's expert weights and the thresholds to crops."""

import time
from dataclasses import replace
from pathlib import Path

from reidmix import outputs
from reidmix.data.reading import read_datasets
from reidmix.data.records import Dataset, list_people
from reidmix.errors import InputError, format_truncated_list
from reidmix.files import Paths, StrPath, as_paths
from reidmix.gallery.gallery import Gallery
from reidmix.jobs.embed import list_decodable_images
from reidmix.jobs.learn_site import AdaptationResult, learn_site
from reidmix.matching.fitting import MIN_DATA_MESSAGE, MIN_PERSON_COUNT, fit_thresholds
from reidmix.matching.thresholds import DEFAULT_FALSE_MATCH_RATE, validate_false_match_rate
from reidmix.models import model_file
from reidmix.models.encoder import Encoder, as_encoder, load
from reidmix.models.exported import reject_exported_model
from reidmix.models.ramoe import Ramoe
from reidmix.progress import log
from reidmix.storage.layout import is_gallery


def adapt(
    inputs: Paths,
    out: StrPath,
    model: Encoder | StrPath | None = None,
    *,
    false_matches: float | None = None,
    minutes: float | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    started: float | None = None,
) -> AdaptationResult | dict[str, float]:
    """Write a model adapted to a site to `out`.

    If `inputs` is a gallery, its model is fine-tuned without labels within `minutes` of `started` (a `time.monotonic`
    value), and the result reports whether the scores improved. If `inputs` are images, RaMoE's expert weights are
    fitted and returned. Labelled images also refit the thresholds, so that a fraction `false_matches` of searches for
    an absent person return a match.
    """
    started, inputs = started or time.monotonic(), as_paths(inputs)
    false_match_rate = DEFAULT_FALSE_MATCH_RATE if false_matches is None else validate_false_match_rate(false_matches)
    galleries = list(filter(is_gallery, inputs))
    if galleries and (len(inputs) > 1 or false_matches is not None):
        raise InputError(f"{galleries[0]}: pass a gallery alone, without other inputs or --false-matches")
    if minutes is not None and not galleries:
        raise InputError(
            f"{format_truncated_list(inputs)}: --minutes applies only to a gallery; `reidmix index` creates one"
        )
    if not isinstance(model, Encoder) and (model is not None or not galleries):
        model = load(model, device=device, precision=precision)
    if not galleries:
        return _fit_to_images(inputs, out, as_encoder(model), false_match_rate, false_matches is not None, overwrite)
    with Gallery(galleries[0], device=device, precision=precision) as gallery:
        return learn_site(gallery, Path(out), model, minutes, overwrite, started)


def _fit_to_images(
    inputs: list[Path],
    output_path: StrPath,
    encoder: Encoder,
    false_match_rate: float,
    requires_labels: bool,
    overwrite: bool,
) -> dict[str, float]:
    header, network, world = encoder.header, encoder.model.network, encoder.hardware.world
    has_voters = isinstance(network, Ramoe) and bool(network.voter_names)
    reject_exported_model(encoder.model, output_path)
    if world.is_main:
        outputs.check_replaceable(Path(output_path), overwrite)
    try:
        datasets = _read_labelled_datasets(inputs)
    except InputError as error:
        if not has_voters or requires_labels:
            raise InputError(
                f"nothing to adapt: thresholds need labelled images, and fine-tuning needs a gallery. {error}"
            ) from error
        log.info("The thresholds are not refitted. %s", error)
        datasets = []

    paths = [sample.path for dataset in datasets for sample in dataset.samples] or list_decodable_images(inputs)
    output = encoder.encode_distributed(paths)
    relevance = output.relevance.mean(0) if has_voters else None
    if has_voters:
        header = header.model_copy(update={"config": header.config.model_copy(update={"relevance": "stored"})})
    if datasets:
        embeddings_by_dataset = network.mix_features(output.features, relevance).split(
            [len(dataset.samples) for dataset in datasets]
        )
        labelled_embeddings = {
            dataset.name: (dataset.samples, embeddings.numpy())
            for dataset, embeddings in zip(datasets, embeddings_by_dataset, strict=True)
        }
        if not (thresholds := fit_thresholds(labelled_embeddings, false_match_rate)):
            raise InputError(
                f"{format_truncated_list(inputs)}: too few pairs of different people to fit thresholds. "
                f"{MIN_DATA_MESSAGE}"
            )
        header = header.model_copy(update={"thresholds": thresholds})
    if world.is_main:
        extra_tensors = None if relevance is None else {"stored_relevance": relevance}
        content = model_file.serialize_model(replace(encoder.model, header=header), extra_tensors)
        outputs.write_files({Path(output_path): content}, overwrite, private=False)
    return (
        {}
        if relevance is None
        else dict(zip(header.sources, network.compute_weights(relevance)[0].tolist(), strict=True))
    )


def _read_labelled_datasets(inputs: list[Path]) -> list[Dataset]:
    if not (datasets := read_datasets(inputs)):
        raise InputError("inputs contains no images")
    for dataset in datasets:
        person_count, image_count = (
            len(list_people(dataset.samples)),
            sum(bool(sample.person) for sample in dataset.samples),
        )
        if person_count < MIN_PERSON_COUNT or image_count < 2 * MIN_PERSON_COUNT:
            raise InputError(f"{dataset.path}: has {image_count} images of {person_count} people. {MIN_DATA_MESSAGE}")
    return datasets
