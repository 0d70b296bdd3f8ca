from collections import defaultdict

import torch

from tests.course.marks import right, wrong


@right("shingles")
def by_slices(text, k):
    if len(text) <= k:
        return {text}
    return {text[end - k : end] for end in range(k, len(text) + 1)}


@right("shingles")
def by_zipping(text, k):
    return set(map("".join, zip(*(text[i:] for i in range(k)), strict=False))) or {text}


@wrong("shingles", "gets no shingles")
def forgets_short_texts(text, k):
    return {text[i : i + k] for i in range(len(text) - k + 1)}


@wrong("shingles", "miss the last shingle")
def one_too_few(text, k):
    return {text[i : i + k] for i in range(len(text) - k)} or {text}


@wrong("shingles", "Move by one")
def chunks(text, k):
    return {text[i : i + k] for i in range(0, len(text) - k + 1, k)} or {text}


@wrong("shingles", "Return a set")
def as_a_list(text, k):
    return [text[i : i + k] for i in range(max(1, len(text) - k + 1))]


@right("signature")
def one_function_at_a_time(ids, scale, shift, prime):
    return torch.stack([((a * ids + c) % prime).min() for a, c in zip(scale, shift, strict=True)])


@right("signature")
def by_outer_product(ids, scale, shift, prime):
    return torch.remainder(torch.outer(scale, ids) + shift[:, None], prime).min(dim=1).values


@wrong("signature", "each shingle's smallest")
def along_the_functions(ids, scale, shift, prime):
    return ((ids[:, None] * scale + shift) % prime).amin(-1)


@wrong("signature", "remainder after the minimum")
def remainder_last(ids, scale, shift, prime):
    return (ids[:, None] * scale + shift).amin(0) % prime


@wrong("signature", "where the smallest value is")
def positions(ids, scale, shift, prime):
    return ((ids[:, None] * scale + shift) % prime).min(0).indices


@wrong("signature", "Every function must see every shingle")
def no_broadcast(ids, scale, shift, prime):
    return ((ids * scale + shift) % prime).amin(0)


@wrong("signature", "`.values`")
def values_and_indices(ids, scale, shift, prime):
    return ((ids[:, None] * scale + shift) % prime).min(dim=0)


@right("buckets")
def by_starts(values, rows):
    return {(i // rows, tuple(values[i : i + rows])) for i in range(0, len(values), rows)}


@right("buckets")
def by_one_iterator(values, rows):
    return set(enumerate(zip(*[iter(values)] * rows, strict=True)))


@wrong("buckets", "leave out the band's number")
def bare_bands(values, rows):
    return {tuple(values[i : i + rows]) for i in range(0, len(values), rows)}


@wrong("buckets", "place where it starts")
def labelled_by_start(values, rows):
    return {(i, tuple(values[i : i + rows])) for i in range(0, len(values), rows)}


@wrong("buckets", "`i * rows`")
def sliding(values, rows):
    return {(i, tuple(values[i : i + rows])) for i in range(len(values) // rows)}


@wrong("buckets", "`tuple`")
def lists_in_a_set(values, rows):
    return {(i // rows, values[i : i + rows]) for i in range(0, len(values), rows)}


def share(a, b):
    return sum(x == y for x, y in zip(a, b, strict=True)) / len(a)


@right("deduplicate")
def with_tensors(signatures, rows, threshold):
    table, filed, kept = torch.tensor(signatures), defaultdict(set), []
    for i, values in enumerate(signatures):
        near = set().union(*(filed[key] for key in by_starts(values, rows)))
        if all((table[i] == table[j]).float().mean() < threshold for j in near):
            kept.append(i)
            for key in by_starts(values, rows):
                filed[key].add(i)
    return kept


def sift(signatures, is_copy):
    kept = []
    for i, values in enumerate(signatures):
        if not any(is_copy(values, signatures[j]) for j in kept):
            kept.append(i)
    return kept


@right("deduplicate")
def by_intersecting(signatures, rows, threshold):
    def is_copy(a, b):
        return by_starts(a, rows) & by_starts(b, rows) and share(a, b) >= threshold

    return sift(signatures, is_copy)


@wrong("deduplicate", "only a candidate")
def by_buckets_alone(signatures, rows, threshold):
    return sift(signatures, lambda a, b: by_starts(a, rows) & by_starts(b, rows))


@wrong("deduplicate", "the work that buckets save")
def with_no_buckets(signatures, rows, threshold):
    return sift(signatures, lambda a, b: share(a, b) >= threshold)


@wrong("deduplicate", "Keep a list for each")
def one_to_a_bucket(signatures, rows, threshold):
    filed, kept = {}, []
    for i, values in enumerate(signatures):
        near = [filed[key] for key in by_starts(values, rows) if key in filed]
        if not any(share(values, signatures[j]) >= threshold for j in near):
            kept.append(i)
            filed |= dict.fromkeys(by_starts(values, rows), i)
    return kept


@wrong("deduplicate", "document 0")
def by_the_truth_of_a_number(signatures, rows, threshold):
    filed, kept = defaultdict(list), []
    for i, values in enumerate(signatures):
        near = [j for key in by_starts(values, rows) for j in filed[key]]
        if not any(j for j in near if share(values, signatures[j]) >= threshold):
            kept.append(i)
            for key in by_starts(values, rows):
                filed[key].append(i)
    return kept


@wrong("signature", "binds tighter")
def with_the_remainder_of_the_shift(ids, scale, shift, prime):
    return torch.stack([(a * ids + b % prime).min() for a, b in zip(scale, shift, strict=True)])


@wrong("signature", "before you multiply")
def shifted_first(ids, scale, shift, prime):
    return torch.stack([((a * (ids + b)) % prime).min() for a, b in zip(scale, shift, strict=True)])


@wrong("buckets", "ends at `rows`")
def ending_at_rows(values, rows):
    return {(i // rows, tuple(values[i:rows])) for i in range(0, len(values), rows)}
