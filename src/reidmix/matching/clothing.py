"""Parses English clothing descriptions into attributes, and formats attribute probabilities as a description.

The vocabulary has no body attributes. A description is split into clauses at punctuation and at words such as "with".
Within a clause, colours apply to the next garment, and a negation to the next garment and its alternatives.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any, NamedTuple

from reidmix.errors import InputError

COLOURS = ("black", "white", "grey", "red", "orange", "yellow", "green", "blue", "purple", "pink", "brown")
# If an example names no attribute of a group, its labels for that group are unknown.
TOPS, BOTTOMS = (tuple(f"{colour} {part}" for colour in COLOURS) for part in ("top", "bottom"))
ATTRIBUTE_GROUPS = (TOPS, BOTTOMS, ("short sleeves", "long sleeves"), ("shorts", "skirt", "trousers"))
ACCESSORIES = ("hat", "backpack", "bag")  # negative unless an example names them
ATTRIBUTES = (*chain(*ATTRIBUTE_GROUPS), *ACCESSORIES)
MAX_DESCRIPTION_LENGTH = 500  # characters
SUPPORTED_ATTRIBUTES_TEXT = (
    "the colours of top and bottom, short or long sleeves, shorts, skirt, trousers, hat, backpack and bag"
)
_MIN_COLOUR_PROBABILITY, _MIN_ATTRIBUTE_PROBABILITY = 0.4, 0.6  # for format_description


class _Garment(NamedTuple):
    parts: tuple[str, ...] = ()  # the body parts that its colour applies to
    attribute: str = ""
    is_implied: bool = False  # if True, a colour replaces the attribute: "red jacket" is any red top


def _map_phrases(phrases: str, value: Any) -> dict[str, Any]:
    return {phrase.replace("_", " "): value for phrase in phrases.split()}


_TOP, _BOTTOM, _FULL_BODY = ("top",), ("bottom",), ("top", "bottom")
_COLOUR_WORDS: dict[str, tuple[str, ...]] = (
    {colour: (colour,) for colour in COLOURS}
    | _map_phrases("gray silver charcoal", ("grey",))
    | _map_phrases("navy navy_blue turquoise teal", ("blue",))
    | _map_phrases("maroon burgundy crimson scarlet", ("red",))
    | _map_phrases("beige khaki tan camel", ("brown",))
    | _map_phrases("violet lilac", ("purple",))
    | _map_phrases("olive lime", ("green",))
    | _map_phrases("cream off_white", ("white",))
)
_SHADES = _map_phrases("dark", ("black", "grey", "blue", "brown")) | _map_phrases(
    "light pale", ("white", "grey", "yellow", "pink")
)
_SINGULAR_GARMENTS: dict[str, _Garment] = (
    _map_phrases("top shirt blouse vest waistcoat jersey upper upper_body", _Garment(_TOP))
    | _map_phrases("jacket coat raincoat overcoat parka anorak blazer fleece", _Garment(_TOP, "long sleeves", True))
    | _map_phrases("hoodie hoody sweater sweatshirt jumper pullover cardigan", _Garment(_TOP, "long sleeves", True))
    | _map_phrases("t_shirt tshirt tee tee_shirt polo polo_shirt tank_top", _Garment(_TOP, "short sleeves", True))
    | _map_phrases("short_sleeve short_sleeved shortsleeve sleeveless bare_arm", _Garment(_TOP, "short sleeves"))
    | _map_phrases("long_sleeve long_sleeved longsleeve", _Garment(_TOP, "long sleeves"))
    | _map_phrases("bottom lower lower_body", _Garment(_BOTTOM))
    | _map_phrases(
        "trouser pant long_trouser long_pant jean slack chino legging",
        _Garment(_BOTTOM, "trousers", True),
    )
    | _map_phrases("shorts short_trouser short_pant bermuda", _Garment(_BOTTOM, "shorts"))
    | _map_phrases("skirt miniskirt", _Garment(_BOTTOM, "skirt"))
    | _map_phrases("dress", _Garment(_FULL_BODY, "skirt"))
    | _map_phrases("suit tracksuit overall", _Garment(_FULL_BODY, "trousers", True))
    | _map_phrases("clothes clothing outfit uniform", _Garment(_FULL_BODY))
    | _map_phrases("hat cap baseball_cap beanie", _Garment((), "hat"))
    | _map_phrases("backpack back_pack rucksack knapsack", _Garment((), "backpack"))
    | _map_phrases("bag handbag hand_bag purse satchel tote tote_bag", _Garment((), "bag"))
    | _map_phrases("shoulder_bag messenger_bag shopping_bag plastic_bag carrier_bag", _Garment((), "bag"))
)
_GARMENTS = {name + suffix: garment for name, garment in _SINGULAR_GARMENTS.items() for suffix in ("", "s", "es")}
_MATERIALS = _map_phrases(  # unrecognised, but allowed between a colour and its garment
    "leather denim wool woollen woolen woolly cotton puffer padded hooded striped checked plaid winter rain sports "
    "cargo baggy tight short long",
    None,
)
_NEGATIONS = {"no", "not", "without", "neither", "never", "isnt", "wasnt", "doesnt", "didnt", "hasnt", "hadnt"}
_CLAUSE_DELIMITERS = {*",;.+\n", "with", "in", "but", "over", "under", "plus"}
_AND, _OR = {"and", "&"}, {"or", "nor", "/"}
_STOP_WORDS = _map_phrases(
    "a an the some any of pair is was are were has had have on also who that their his her he she they it somebody "
    "someone person wearing wears wear wore worn dressed carrying carries carried holding "
    "colour color coloured colored",
    None,
)
_PHRASES = sorted((name for name in (*_COLOUR_WORDS, *_GARMENTS) if " " in name), key=len, reverse=True)
_TOKEN_PATTERN = re.compile(rf"\b(?:{'|'.join(_PHRASES)})\b|\w+|[^\w ]")


class Term(NamedTuple):
    """A disjunction of `attributes`: true if any is present or, if `is_negated`, if none is."""

    attributes: tuple[str, ...]
    is_negated: bool = False

    def __str__(self) -> str:
        return ("no " if self.is_negated else "") + " or ".join(self.attributes)


@dataclass
class Description:
    terms: list[Term] = field(default_factory=list)
    unrecognized_words: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return ", ".join(map(str, self.terms))


def parse_description(text: str) -> Description:
    """Parse `text`. The result has no terms if no attribute is recognised."""
    if len(text) > MAX_DESCRIPTION_LENGTH:
        raise InputError(f"a description may have {MAX_DESCRIPTION_LENGTH} characters, not {len(text):,}")
    normalized = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    normalized = re.sub(r"(?:[^\S\n]|[-‐‑–—_:\"“”()!?])+", " ", normalized)
    normalized = re.sub(r"\b(?:all in|in all|all) (\w+)", r"\1 clothes", normalized)
    normalized = re.sub(r"\bnot (?:dressed )?(?:in|with)\b", "not", normalized)
    description = Description()
    tokens = (token for token in _TOKEN_PATTERN.findall(normalized) if token not in _STOP_WORDS)
    for is_delimiter, clause in groupby(tokens, _CLAUSE_DELIMITERS.__contains__):
        if not is_delimiter:
            _ClauseParser(description).parse_tokens(list(clause))
    return Description(list(dict.fromkeys(description.terms)), list(dict.fromkeys(description.unrecognized_words)))


@dataclass
class _ClauseParser:
    description: Description
    pending_colours: list[list[str]] = field(default_factory=list)  # for the next garment: an AND of OR lists
    pending_negation: str = ""  # for the next garment
    last_term_count: int = 0  # terms produced by the previous garment
    is_alternative: bool = False  # whether the next garment follows an "or"
    previous_token: str = ""

    def parse_tokens(self, tokens: list[str]) -> None:
        if tokens[0] in _GARMENTS and tokens[-1] in _COLOUR_WORDS and not _NEGATIONS & {*tokens}:  # "top red"
            runs = [list(run) for _, run in groupby(tokens, _GARMENTS.__contains__)]
            tokens = [
                token for garment, colours in zip(runs[::2], runs[1::2], strict=True) for token in colours + garment
            ]
        first_term_index = len(self.description.terms)
        for token, next_token in zip(tokens, [*tokens[1:], ""], strict=True):
            is_colour = token in _COLOUR_WORDS or (token in _SHADES and next_token not in _COLOUR_WORDS)
            if self._follows_unknown_token() and (
                is_colour or token in _NEGATIONS | _AND | _OR
            ):  # "no glasses and ..."
                self._discard_pending(keep_negation=token in _OR)
            if is_colour and self.previous_token in _OR and self.pending_colours:
                self.pending_colours[-1].append(token)
            elif is_colour:
                self.pending_colours.append([token])
            elif token in _NEGATIONS:
                self._discard_pending()
                self.pending_negation = token
            elif token in _OR and self.previous_token in _GARMENTS and len(self.description.terms) > first_term_index:
                self.is_alternative = True
            elif token in _GARMENTS:
                self._add_garment(_GARMENTS[token], token)
            elif token not in _AND | _OR:
                if token not in _MATERIALS:  # "red shoes"
                    self._discard_pending(keep_negation=True)
                self.description.unrecognized_words.append(token)
            self.previous_token = token
        if (
            self.pending_colours
            and not self._follows_unknown_token()
            and len(self.description.terms) == first_term_index
        ):  # "in red"
            for tokens in self.pending_colours:
                self.description.terms.append(
                    Term(_expand_colour_attributes(tokens, _FULL_BODY), bool(self.pending_negation))
                )
        else:
            self._discard_pending()

    def _follows_unknown_token(self) -> bool:
        vocabularies = (_COLOUR_WORDS, _SHADES, _GARMENTS, _NEGATIONS, _AND, _OR, ("",))
        return not any(self.previous_token in vocabulary for vocabulary in vocabularies)

    def _discard_pending(self, keep_negation: bool = False) -> None:
        self.description.unrecognized_words += chain(*self.pending_colours)
        self.pending_colours = []
        if self.pending_negation and not keep_negation:
            self.description.unrecognized_words.append(self.pending_negation)
            self.pending_negation = ""

    def _add_garment(self, garment: _Garment, token: str) -> None:
        terms = self.description.terms
        new_terms = [
            _expand_colour_attributes(tokens, [part]) for tokens in self.pending_colours for part in garment.parts
        ]
        is_qualified = new_terms or (garment.parts and self.previous_token in _GARMENTS)  # "short-sleeved jacket"
        if (
            garment.attribute
            and not (is_qualified and garment.is_implied)
            and not (new_terms and self.pending_negation)
        ):
            new_terms.append((garment.attribute,))
        if not garment.parts:
            self._discard_pending(keep_negation=True)
        if not new_terms and self.previous_token not in _GARMENTS:
            self.description.unrecognized_words.append(token)
        if self.is_alternative and not self.pending_negation:
            for offset in range(1, min(self.last_term_count, len(new_terms)) + 1):  # "red shorts or blue shorts"
                alternatives = dict.fromkeys(terms[-offset].attributes + new_terms.pop())
                terms[-offset] = terms[-offset]._replace(attributes=tuple(alternatives))
        terms += [Term(attributes, bool(self.pending_negation)) for attributes in new_terms]
        self.last_term_count = len(new_terms) or self.last_term_count
        self.pending_colours, self.pending_negation, self.is_alternative = [], "", False


def _expand_colour_attributes(tokens: Sequence[str], parts: Sequence[str]) -> tuple[str, ...]:
    colours = chain(*((_COLOUR_WORDS | _SHADES)[token] for token in tokens))
    return tuple(dict.fromkeys(f"{colour} {part}" for colour in colours for part in parts))


def format_description(probabilities: Mapping[str, float]) -> str:
    """Format the attributes above the minimum probabilities, for example "red top, blue shorts, backpack"."""

    def select_most_probable(names: Iterable[str], min_probability: float) -> str:
        name = max(names, key=lambda name: probabilities.get(name, 0))
        return name if probabilities.get(name, 0) >= min_probability else ""

    bottom, bottom_type = (
        select_most_probable(BOTTOMS, _MIN_COLOUR_PROBABILITY),
        select_most_probable(ATTRIBUTE_GROUPS[-1], _MIN_ATTRIBUTE_PROBABILITY),
    )
    bottom = bottom.replace("bottom", bottom_type or "bottom") or (bottom_type if bottom_type != "trousers" else "")
    accessories = (select_most_probable([name], _MIN_ATTRIBUTE_PROBABILITY) for name in ACCESSORIES)
    return ", ".join(filter(None, (select_most_probable(TOPS, _MIN_COLOUR_PROBABILITY), bottom, *accessories)))
