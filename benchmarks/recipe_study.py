"""Train variants of a recipe for equal steps, one change at a time, and score each on validation sets.

    python benchmarks/recipe_study.py OUT "" seed=1 model.rank=0 --source A --source B --validate C --steps 1500

A variant is a space-separated list of settings; "" is the recipe itself. `seed` and `steps` count as settings.
Finished runs are not trained again.
"""

from hashlib import sha256
from pathlib import Path

from common import create_parser

import reidmix
from reidmix.settings import parse_changes


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--source", action="append", required=True)
    parser.add_argument("--validate", action="append", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--set", action="append", default=[], help="a setting for all variants")
    options = parser.parse_args()

    for variant in options.variants:
        settings = parse_changes(["seed=0", f"steps={options.steps}", *options.set, *variant.split()])
        run_directory = options.out / sha256(repr(settings).encode()).hexdigest()[:12]
        seed, steps = int(settings.pop("seed")), int(settings.pop("steps"))
        model = reidmix.train(options.source, run_directory, settings=settings, steps=steps, seed=seed)
        targets = reidmix.evaluate(options.validate, model=model).targets
        scores = " | ".join(f"{target.map:.1f} / {target.rank1:.1f}" for target in targets)
        print(f"| {variant or 'default'} | {scores} | {run_directory.name} |", flush=True)


if __name__ == "__main__":
    main()
