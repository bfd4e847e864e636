"""Text that leaves the program."""


def to_valid_text(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode. They stand for the bytes of a file name that are not UTF-8.

    Call it at a boundary: where text is written to a file, a response or the database.
    """
    return text.encode(errors="replace").decode()
