"""One column that a forest was trained on, and how later labels find its categories."""

import dataclasses
import functools
import unicodedata
from collections.abc import Hashable, Iterable

import numpy as np

from taylorjax.inputs.tables.columns import Kind, is_number, label_text
from taylorjax.inputs.tables.text import number_in

_EXACT_FLOATS = 2**53  # from here on, one float stands for several integers


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    kind: Kind
    categories: tuple[str, ...] = ()  # a category's code in the matrix is its place here
    ordered: bool = False  # whether the categories rise in that order

    @functools.cached_property
    def codes(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @functools.cached_property
    def numbers(self) -> dict[int, float]:
        """For the code of each category that spells a number, that number."""
        return {code: x for code, x in enumerate(map(number_in, self.categories)) if x is not None}

    def code(self, label: object) -> float:
        """A label's code, also in another spelling, as when a CSV file turns "01" into 1. NaN if it is new."""
        text, is_rounded = label_text(label), isinstance(label, float) and abs(label) >= _EXACT_FLOATS
        if text in self.codes and not is_rounded:
            return self.codes[text]
        if is_number(label) and not self.numbers:
            raise ValueError(
                f"X's column {self.name!r} held labels such as {self.categories[:2]}, not the number {text}"
            )
        if is_rounded:
            codes = self._by_float.get(label, [])
        else:
            codes = self._by_text.get(text.strip()) or self._by_spelling.get(self._spelling(text), [])
        if len(codes) > 1:
            held = [self.categories[code] for code in codes[:3]]
            raise ValueError(
                f"X's column {self.name!r} holds {label!r}, which could be any of the labels {held}"
            )
        return codes[0] if codes else np.nan

    def _spelling(self, text: str) -> Hashable:
        if (number := number_in(text)) is None:
            text = unicodedata.normalize("NFKC", " ".join(text.split()))
            return text if self._minds_case else text.casefold()
        return (
            number if isinstance(number, int) or number.is_integer() else f"{number:.6g}"
        )  # as float32 keeps

    @functools.cached_property
    def _minds_case(self) -> bool:
        """Whether two categories differ in case alone, as genotypes do."""
        return len(set(map(str.casefold, self.categories))) < len(self.categories)

    @functools.cached_property
    def _by_text(self) -> dict[Hashable, list[int]]:
        return _grouped(enumerate(map(str.strip, self.categories)))

    @functools.cached_property
    def _by_spelling(self) -> dict[Hashable, list[int]]:
        return _grouped(enumerate(map(self._spelling, self.categories)))

    @functools.cached_property
    def _by_float(self) -> dict[Hashable, list[int]]:
        return _grouped(
            (code, float(self.categories[code]))
            for code in self.numbers
            if self.categories[code][-1:].isdigit()
        )


def _grouped(keys: Iterable[tuple[int, Hashable]]) -> dict[Hashable, list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for code, key in keys:
        groups.setdefault(key, []).append(code)
    return groups
