"""Classify directory and table names by their words: split, storage, mask or unlabelled."""

import re
from collections.abc import Collection

_SPLIT = re.compile(
    "(?P<train>train(?:ing)?|labell?ed)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?)"
)
_IMAGES = re.compile(r"(?:images|imgs?|\bimage)\b")
_STORAGE = re.compile(rf"{_IMAGES.pattern}|\b(?:data)?(?:sets?|data|split|fold|batch|extra)\b")
_MASKS = re.compile(
    r"masks?|annot(?:ations?)?|labels?(?!l?ed)|segmentations?|ground ?truths?|trimaps?|\bgt\b"
)
SUBJECT_PATTERN = (
    r"(\w+ )?(patient|subject|participant|person|donor|animal|lesion|case|study|group|slide"
    r"|specimen|exam|series|scan|session|video) ?(instance )?(u?id|name|no|nr|num|number|code)?"
    r"|p|(p|pt|pat|subj?) ?id|mrn"
)
"""The normalized words of a heading or directory that identifies a subject."""


def normalize_words(name: str) -> str:
    """Return a name's lowercase words, without digits: ``training set`` for ``TrainingSet_2``."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def parse_split(name: str) -> str | None:
    """Return ``train``, ``val`` or ``test`` if the name contains exactly one of them, else None."""
    splits = {match.lastgroup for match in _SPLIT.finditer(normalize_words(name))}
    return splits.pop() if len(splits) == 1 else None


def strip_generic_words(name: str) -> str:
    """Remove digits and split and storage words: return ``tube`` for ``test_tube_images2``."""
    return _STORAGE.sub("", _SPLIT.sub(" ", normalize_words(name))).replace(" ", "")


def find_splits(path: str) -> set[str]:
    """Return the splits named by whole words: ``val`` in ``val_labels``, none in ``values``."""
    words = [word for word in normalize_words(path).split() if not strip_generic_words(word)]
    return {split for word in words if (split := parse_split(word))}


def is_unlabelled_name(name: str) -> bool:
    """Return whether a directory is named like ``unlabeled`` or ``unsupervised``."""
    return bool(re.search(r"\b(?:un ?labell?ed|unsupervised)", normalize_words(name)))


def is_storage_name(name: str) -> bool:
    """Return whether a name has only generic words, like ``images`` or ``batch_2``."""
    return bool(normalize_words(name)) and not strip_generic_words(name)


def are_storage_directories(names: Collection[str]) -> bool:
    """Return whether sibling directories organize files, rather than being classes."""
    return all(map(is_storage_name, names)) or any(
        normalize_words(name) in ("images", "imgs", "img") for name in names
    )


def find_mask_directories(names: Collection[str], *, legacy: bool = False) -> list[str]:
    """Return the sibling directories that hold segmentation masks or other annotations.

    Those are ``masks`` beside a directory named for images, and ``train_masks`` beside a split.
    With ``legacy``, so is ``face_mask`` beside ``face``, as for runs of format 2.
    """

    def get_base_name(name: str) -> str:
        return _STORAGE.sub("", _MASKS.sub(" ", normalize_words(name))).replace(" ", "")

    candidates = {name for name in names if _MASKS.search(normalize_words(name))}
    if not candidates:
        return []
    others = [name for name in names if name not in candidates and normalize_words(name)]
    has_images = any(_IMAGES.search(normalize_words(name)) for name in others)
    base_names = {
        get_base_name(name)
        for name in others
        if legacy or find_splits(name) or is_storage_name(name)
    }
    return [
        name
        for name in sorted(candidates)
        if get_base_name(name) in base_names
        or (has_images and not _IMAGES.search(normalize_words(name)))
    ]
