"""Reader for CSV files of clothing labels."""

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from reidmix.data.manifest import read_rows, resolve_image_path
from reidmix.errors import InputError, format_truncated_list
from reidmix.matching import clothing
from reidmix.matching.similarity import FloatArray


def read_clothing_labels(files: Sequence[Path]) -> tuple[list[Path], FloatArray]:
    """Return the image paths and an (images, attributes) matrix: 1 present, 0 absent, NaN unspecified."""
    labels_by_path: dict[Path, list[float]] = {}
    for file in files:
        for line, cells in read_rows(file, ("path", "wearing")):
            try:
                if not cells.get("path"):
                    raise InputError("path is empty")
                labels = _parse_labels(cells.get("wearing", ""))
                if not np.array_equal(
                    labels_by_path.setdefault(resolve_image_path(file, cells["path"]), labels), labels, equal_nan=True
                ):
                    raise InputError(f"{cells['path']} is listed earlier with a different wearing value")
            except InputError as error:
                raise InputError(f"{file}, line {line}: {error}") from error
    if not labels_by_path:
        raise InputError(f"{format_truncated_list(files) or 'the labels'}: there are no rows")
    paths = sorted(labels_by_path)
    return paths, np.array([labels_by_path[path] for path in paths], np.float32)


def _parse_labels(text: str) -> list[float]:
    description = clothing.parse_description(text)
    if description.unrecognized_words or not description.terms:
        cause = f"not understood: {', '.join(description.unrecognized_words)}" if text else "wearing is empty"
        raise InputError(f"{cause}. Supported terms: {clothing.SUPPORTED_ATTRIBUTES_TEXT}")
    labels = dict.fromkeys(clothing.ATTRIBUTES, math.nan) | dict.fromkeys(clothing.ACCESSORIES, 0.0)
    positive_terms = [term.attributes for term in description.terms if not term.is_negated]
    for group in clothing.ATTRIBUTE_GROUPS:
        if set(group) & set(chain(*positive_terms)):
            labels |= dict.fromkeys(group, 0.0)
    labels |= {name: math.nan for names in positive_terms for name in names}  # each alternative is unspecified
    labels |= {names[0]: 1.0 for names in positive_terms if len(names) == 1}
    labels |= {name: 0.0 for term in description.terms if term.is_negated for name in term.attributes}
    return list(labels.values())
