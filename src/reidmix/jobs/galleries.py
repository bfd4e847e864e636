"""Preparing the galleries that a job is given as data."""

from pathlib import Path

from reidmix.distributed import get_world
from reidmix.files import Paths, as_paths
from reidmix.gallery.gallery import Gallery
from reidmix.storage.layout import is_gallery


def link_galleries(data: Paths) -> list[Path]:
    """A gallery's people are its labels, so its new tracks are linked first. Return the paths."""
    paths = as_paths(data)
    for path in filter(is_gallery, paths if get_world().is_main else ()):
        with Gallery(path) as gallery:
            gallery.link_new()
    get_world().barrier()
    return paths
