"""Write the CSV files that `reidmix fit-probes` reads, from the public attribute labels of Market-1501 and PETA.

    python benchmarks/clothing_labels.py OUT --market MARKET market_attribute.mat
    python benchmarks/clothing_labels.py OUT --peta IMAGES Label.txt

Market-1501's labels are by Lin et al. (2019), and PETA's by Deng et al. (2014). Labels about the body are omitted.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from common import create_parser
from scipy.io import loadmat

from reidmix.data.reading import read_dataset
from reidmix.data.records import group_by_person
from reidmix.media.listing import expand_image_paths
from reidmix.media.tables import format_csv

IMAGES_PER_PERSON = 2  # of Market-1501
PETA_TERMS = {
    "upperBodyShortSleeve": "short sleeves",
    "upperBodyNoSleeve": "short sleeves",
    "upperBodyLongSleeve": "long sleeves",
    "lowerBodyShorts": "shorts",
    "lowerBodyHotPants": "shorts",
    "lowerBodyShortSkirt": "skirt",
    "lowerBodyLongSkirt": "skirt",
    "lowerBodyTrousers": "trousers",
    "lowerBodyJeans": "trousers",
    "lowerBodySuits": "trousers",
    "accessoryHat": "hat",
    "carryingBackpack": "backpack",
    "carryingMessengerBag": "bag",
    "carryingPlasticBags": "bag",
}
PETA_COLOUR_PATTERN = re.compile("(upper|lower)Body(Black|Blue|Brown|Green|Grey|Orange|Pink|Purple|Red|White|Yellow)")


def read_market_labels(image_directory: Path, label_file: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield image paths and clothing terms. Attribute values are 1 or 2; the two splits order fields differently."""
    samples_by_person = {
        int(person): samples for person, samples in group_by_person(read_dataset(image_directory).samples).items()
    }
    for split in loadmat(label_file, simplify_cells=True)["market_attribute"].values():
        for row, person in enumerate(split.pop("image_index")):
            attributes = {name for name, values in split.items() if values[row] == 2}
            terms = [
                f"{colour[2]} {'top' if colour[1] == 'up' else 'bottom'}"
                for name in sorted(attributes)
                if (colour := re.fullmatch("(up|down)(.+)", name))
            ]
            terms.append("short sleeves" if "up" in attributes else "long sleeves")
            terms.append("skirt" if "clothes" not in attributes else "shorts" if "down" in attributes else "trousers")
            terms += sorted({name.removeprefix("hand") for name in attributes} & {"hat", "backpack", "bag"})
            samples = samples_by_person[int(person)]
            yield from (
                (samples[(2 * index + 1) * len(samples) // (2 * IMAGES_PER_PERSON)].path, terms)
                for index in range(IMAGES_PER_PERSON)
            )


def read_peta_labels(image_directory: Path, label_file: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield image paths and clothing terms. A line starts with an image name, or with a person's file name prefix."""
    attributes_by_name = {
        name: attributes for name, *attributes in map(str.split, filter(str.strip, label_file.read_text().splitlines()))
    }
    for image in expand_image_paths([image_directory]):
        if attributes := attributes_by_name.get(image.name) or attributes_by_name.get(image.stem.partition("_")[0]):
            colours = filter(None, map(PETA_COLOUR_PATTERN.fullmatch, attributes))
            terms = [f"{colour[2].lower()} {'top' if colour[1] == 'upper' else 'bottom'}" for colour in colours]
            yield image, terms + sorted({PETA_TERMS[attribute] for attribute in attributes if attribute in PETA_TERMS})


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("out", type=Path)
    dataset_options = parser.add_mutually_exclusive_group(required=True)
    for name in ("--market", "--peta"):
        dataset_options.add_argument(name, type=Path, nargs=2)
    options = parser.parse_args()
    rows = read_market_labels(*options.market) if options.market else read_peta_labels(*options.peta)
    table = [(path.absolute(), ", ".join(terms)) for path, terms in dict(rows).items() if terms]
    options.out.write_text(format_csv(["path", "wearing"], table), "utf-8")


if __name__ == "__main__":
    main()
