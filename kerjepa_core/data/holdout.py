"""Choose the validation images that the probes are scored on."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from kerjepa_core.choices import suggest_choice
from kerjepa_core.data.discovery import normalize_unicode
from kerjepa_core.data.label_tables import Labels
from kerjepa_core.data.layout import MAX_OUTLIER_FRACTION, Layout
from kerjepa_core.data.notes import format_names, make_notes


def assign_validation_split(
    layout: Layout, digests: Mapping[str, str], *, holdout: bool
) -> list[str]:
    """Finalize ``layout.train`` and ``layout.val`` in place, holding images out if necessary.

    Args:
        layout: The splits that the directories and tables define.
        digests: Each image's content hash. Images with equal hashes stay in one split.
        holdout: Replace the validation split with a tenth of the labelled training images.

    Returns:
        The sorted class names, or an empty list if no probe is possible.
    """
    class_set = set(layout.train.values()) - {""}
    classes = sorted(class_set)
    if len(classes) < 2:
        layout.val = {}
        return []
    unknown_class_images = [name for name, label in layout.val.items() if label not in class_set]
    if unknown_class_images:
        unknown = sorted(set(layout.val.values()) - class_set)
        layout.notes.append(
            f"Validation has classes that training lacks: {format_names(unknown)}. "
            + suggest_choice(unknown[0], classes)
        )
        if len(unknown_class_images) > MAX_OUTLIER_FRACTION * len(layout.val):
            layout.notes.append("So the directories or labels are not used as classes.")
            layout.train, layout.val = dict.fromkeys(layout.train, ""), {}
            return []
        layout.notes += make_notes("Not used", unknown_class_images, qualifier="of those classes")
        layout.val = {name: label for name, label in layout.val.items() if label in class_set}
    groupings = _select_groupings(layout) if holdout or not layout.val else {}
    if not layout.val:
        summary = _hold_out_tenth(layout, digests, groupings)
        if not layout.val:
            layout.notes.append("No class has two distinct images, so the classes are not used.")
            return []
        layout.notes.append(
            f"No labelled validation split: {summary}. "
            "If these are not classes, pass --labels none."
        )
    if holdout:
        summary = _hold_out_tenth(layout, digests, groupings)
        if not layout.val:
            raise ValueError("holdout=True needs a class with two distinct training images.")
        layout.notes.append(f"Scoring on training images: {summary}; validation stays unseen.")
    if absent := sorted(class_set - set(layout.val.values())):
        layout.notes.append(f"No validation image of: {format_names(absent)}.")
    return classes


def split_stratified(
    labels: Labels, groupings: Iterable[Mapping[str, str]] = (), fraction: float = 0.1
) -> tuple[Labels, Labels]:
    """Hold out about ``fraction`` of each class, never splitting a group or emptying a class.

    Groups are visited in the order of a hash of their names. So the result is the same on every
    machine, and adding files moves few others across the split.

    Args:
        labels: Each image's class. Unlabelled images are never held out.
        groupings: Mappings from image to key. Images that share a key in any of them are grouped.
        fraction: The target for each class, which is rounded to at least one image.

    Returns:
        The labels of the training images and of the held-out images.
    """
    names = sorted((name for name, label in labels.items() if label), key=_hash_name)
    class_sizes = Counter(labels[name] for name in names)
    quotas = {c: min(max(1, round(fraction * n)), n - 1) for c, n in class_sizes.items()}
    held_out: set[str] = set()
    held_counts: Counter[str] = Counter()

    oversized = []
    for group in _merge_groups(names, groupings):
        counts = (
            {labels[group[0]]: 1} if len(group) == 1 else Counter(map(labels.__getitem__, group))
        )
        if all(held_counts[c] + n <= quotas[c] for c, n in counts.items()):
            held_out.update(group)
            held_counts.update(counts)
        elif len(group) > 1:
            oversized.append((group, counts))
    # A class that is still far below its quota takes its smallest group, and exceeds the quota.
    for group, counts in sorted(oversized, key=lambda item: len(item[0])):
        is_needed = any(
            held_counts[c] < quotas[c] / 2 and (not held_counts[c] or 2 * n < class_sizes[c])
            for c, n in counts.items()
        )
        if is_needed and all(held_counts[c] + n < class_sizes[c] for c, n in counts.items()):
            held_out.update(group)
            held_counts.update(counts)
    return (
        {name: label for name, label in labels.items() if name not in held_out},
        {name: label for name, label in labels.items() if name in held_out},
    )


def _select_groupings(layout: Layout) -> dict[str, dict[str, str]]:
    """Return the groupings that identify subjects, in decreasing order of their subject count."""
    groupings = {}
    for source, keys in layout.find_groupings().items():
        pairs = {(label, keys.get(name)) for name, label in layout.train.items() if label}
        is_class = len(pairs) == len({label for label, _ in pairs})
        if source != "directories" and (is_class or len(set(keys.values())) <= 2):
            layout.notes.append(f"Not subjects: {source}, with two values or one per class.")
        else:
            groupings[source] = keys
    return dict(sorted(groupings.items(), key=lambda item: -len(set(item[1].values()))))


def _hold_out_tenth(
    layout: Layout, digests: Mapping[str, str], groupings: dict[str, dict[str, str]]
) -> str:
    """Replace ``layout.val`` with about a tenth of ``layout.train``, and describe its size."""
    labels = layout.train
    layout.train, layout.val = split_stratified(labels, [digests, *groupings.values()])
    while groupings and not layout.val:
        source, _ = groupings.popitem()
        layout.notes.append(f"No class has two independent groups, so {source} span both splits.")
        layout.train, layout.val = split_stratified(labels, [digests, *groupings.values()])
    count, total = len(layout.val), sum(map(bool, labels.values()))
    for subjects in groupings.values():
        groups = dict.fromkeys(subjects[name] for name in layout.val if name in subjects)
        layout.notes += make_notes("Held out whole", groups, "group")
    if groupings and count > total / 4:
        layout.notes.append("The groups are large. For another split, add val/ or a split column.")

    # An unlabelled image is trained on, unless that would leak a held-out image or group.
    leaking: set[str] = set()
    unlabelled = [name for name, label in layout.train.items() if not label]
    for keys in digests, *groupings.values():
        held_keys = {keys[name] for name in layout.val if name in keys}
        leaking.update(name for name in unlabelled if keys.get(name) in held_keys)
    layout.train = {name: label for name, label in layout.train.items() if name not in leaking}
    layout.notes += make_notes(
        "Not used", sorted(leaking), "unlabelled image", "with a held-out duplicate or group"
    )
    return f"{count:,} of {total:,} labelled images ({count / total:.0%}) are held out"


def _hash_name(name: str) -> bytes:
    return hashlib.sha256(ascii(normalize_unicode(name)).encode()).digest()


def _merge_groups(names: list[str], groupings: Iterable[Mapping[str, str]]) -> list[list[str]]:
    """Return the connected components of images that share a key, in the order of ``names``."""
    # Union-find. scipy's DisjointSet would add a slow import to every load.
    parents = {name: name for name in names}

    def find_root(name: str) -> str:
        while parents[name] != name:
            parents[name] = name = parents[parents[name]]
        return name

    for keys in groupings:
        first_with_key: dict[str, str] = {}
        for name in names:
            if name in keys and (first := first_with_key.setdefault(keys[name], name)) != name:
                parents[find_root(name)] = find_root(first)
    components = defaultdict(list)
    for name in names:
        components[find_root(name)].append(name)
    return list(components.values())
