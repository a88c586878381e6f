"""What the names of folders, files and columns say about their contents."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from raynas.data.splits import TEST, TRAIN, VALIDATION

EXACT_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TEST),
}
_EVALUATION = ("eval", "evaluation")
_SPLITS = {
    **EXACT_SPLITS,
    "trainval": TRAIN,
    **dict.fromkeys(["dev", "devel", "development", "validate", "validating"], VALIDATION),
    **dict.fromkeys(["holdout", "heldout", "tests", *_EVALUATION], TEST),
}
_CONTAINERS = {
    *("image", "images", "img", "imgs", "photos", "pictures", "jpg", "jpeg", "png", "files"),
    *("data", "dataset", "set", "split", "part", "batch", "fold", "folder", "shard", "v"),
}
_UNLABELLED = {
    *("pred", "predict", "prediction", "predictions", "inference", "submission"),
    *("unlabeled", "unlabelled", "unknown", "unsupervised"),
}
MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "ann", "gt", "groundtruth"),
    *("seg", "segmentation", "segmentations", "trimap", "trimaps"),
}
_BESIDE_MASK_WORDS = {"file", "filename", "name", "path", "dir", "class", "map", "maps", "binary"}
_JOINED = re.compile(f"({'|'.join(_SPLITS)})({'|'.join(_CONTAINERS)})")


def words(name: str) -> list[str]:
    """Return a name's words in lower case: `segTrain2017` has `seg` and `train`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text = re.sub(r"(hold|held)[\W_]out", r"\1out", text)
    text = re.sub(r"train[\W_]val(id|idation)?(?![a-z])", "trainval", text)
    found: list[str] = []
    for word in re.findall(r"[^\W\d_]+", text):
        joined = _JOINED.fullmatch(word)
        found += joined.groups() if joined else [word]
    return found


def split_of(name: str, literal: bool = False) -> int | None:
    """Return the split that a name or path mentions last, if it mentions any."""
    known = EXACT_SPLITS if literal else _SPLITS
    found = re.findall("[a-z]+", name.lower()) if literal else words(name)
    return next((known[word] for word in reversed(found) if word in known), None)


def splits_of(names: Sequence[str], literal: bool = False) -> list[int | None]:
    """Return the splits of a source's parts. `eval` validates if another part is for testing."""
    splits = [split_of(name, literal) for name in names]
    others = [split_of(" ".join(w for w in words(n) if w not in _EVALUATION)) for n in names]
    if TEST in others and VALIDATION not in others:
        pairs = zip(splits, others, strict=True)
        return [VALIDATION if split == TEST and other is None else split for split, other in pairs]
    return splits


def subject(name: str) -> frozenset[str]:
    """Return the words that are not about storage: `tube` in `test_tube`, none in `test_set`."""
    return frozenset(words(name)).difference(_SPLITS, _CONTAINERS)


def is_container(name: str) -> bool:
    """Tell whether a name, such as `images` or `train_set`, is only about storage."""
    return bool(words(name)) and not subject(name)


def names_masks(name: str) -> bool:
    """Tell whether a name says only that it holds masks, as `train_masks` and `mask_path` do."""
    about = subject(re.sub(r"(?i)ground[\W_]?truth", "gt", name)) - _BESIDE_MASK_WORDS
    return bool(about) and about <= MASK_WORDS


def are_batches(names: Iterable[str]) -> bool:
    """Tell whether folders are numbered parts of one whole, as `images_1` and `images_2` are."""
    first, *others = map(words, names)
    return all(other == first for other in others) and not _CONTAINERS.isdisjoint(first)


def says_unlabelled(name: str) -> bool:
    return not _UNLABELLED.isdisjoint(words(name))


def spelling(name: str) -> str:
    """Return the form in which Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name).casefold()


def plain(value: str) -> str:
    """Return a whole number without the zeros and separators that spreadsheets drop and add."""
    if match := re.fullmatch(r"(\d{1,3}(?:[,.\s]\d{3})+|\d{1,18})(?:[.,]00?)?", value):
        return str(int(re.sub(r"\D", "", match[1])))
    return unicodedata.normalize("NFC", value)


def printable(text: str) -> str:
    """Return a text with its control characters written as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
