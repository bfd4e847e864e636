"""Time commands from a cold start, against importing the runtime alone.

python benchmarks/starting.py PHOTO GALLERY...
"""

import subprocess
import sys
import time
from statistics import median

from common import create_parser


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("photo")
    parser.add_argument("galleries", nargs="+")
    options = parser.parse_args()
    commands = [["-c", "import torch"], ["-m", "reidmix", "--help"]]
    commands += [["-m", "reidmix", "search", gallery, options.photo] for gallery in options.galleries]
    durations = {" ".join(arguments): [] for arguments in commands}
    for arguments in commands * 5:
        start_time = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        durations[" ".join(arguments)].append(time.perf_counter() - start_time)
    for command, seconds in durations.items():
        print(f"| python {command} | {median(seconds):.2f} s |")


if __name__ == "__main__":
    main()
