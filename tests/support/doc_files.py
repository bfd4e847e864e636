from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOC_FILES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CONTRIBUTING.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]
