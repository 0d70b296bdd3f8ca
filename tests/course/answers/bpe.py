import math
from collections import Counter, defaultdict
from itertools import pairwise

from tests.course.marks import right, wrong


@right("count")
def count_by_index(words):
    counts = defaultdict(int)
    for word, times in words:
        for i in range(1, len(word)):
            counts[word[i - 1], word[i]] += times
    return counts


@right("count")
def count_by_repeating(words):
    return dict(Counter(pair for word, times in words for pair in list(pairwise(word)) * times))


@wrong("count", "add the word's `times`")
def count_each_word_once(words):
    return Counter(pair for word, _ in words for pair in pairwise(word))


@wrong("count", "replaces its count")
def count_by_comprehension(words):
    return {pair: times for word, times in words for pair in pairwise(word)}


@wrong("count", "last pair")
def count_short(words):
    return count_by_index([(word[:-1], times) for word, times in words])


@wrong("count", "pieces joined", "add the word's `times`")
def count_joined_and_once(words):
    return Counter(a + b for word, _ in words for a, b in pairwise(word))


@wrong("count", "counted only once")
def count_by_sets(words):
    return sum((Counter(dict.fromkeys(pairwise(w), n)) for w, n in words), Counter())


@wrong("count", "is or holds a list")
def count_slices(words):
    return Counter(word[i : i + 2] for word, _ in words for i in range(len(word) - 1))


@right("merge")
def merge_on_a_stack(word, pair):
    out = []
    for piece in word:
        if out and (out[-1], piece) == pair:
            out[-1] += piece
        else:
            out.append(piece)
    return out


@right("merge")
def merge_in_a_copy(word, pair):
    word, i = list(word), 0
    while i < len(word) - 1:
        if word[i : i + 2] == list(pair):
            word[i : i + 2] = [b"".join(pair)]
        i += 1
    return tuple(word)


@wrong("merge", "right half is used again")
def merge_in_a_for_loop(word, pair):
    return [b"".join(pair) if tuple(word[i : i + 2]) == pair else p for i, p in enumerate(word)]


@wrong("merge", "lose the last piece")
def merge_short(word, pair):
    out, i = [], 0
    while i < len(word) - 1:
        found = (word[i], word[i + 1]) == pair
        out.append(word[i] + word[i + 1] if found else word[i])
        i += 1 + found
    return out


@wrong("merge", "always append the last piece")
def merge_short_and_patched(word, pair):
    return [*merge_short(word, pair), word[-1]]


@wrong("merge", "only the first occurrence")
def merge_once(word, pair):
    for i in range(len(word) - 1):
        if (word[i], word[i + 1]) == pair:
            return [*word[:i], word[i] + word[i + 1], *word[i + 2 :]]
    return word


@wrong("merge", "never equals a tuple")
def merge_by_slices(word, pair):
    return [b"".join(pair) if word[i : i + 2] == pair else p for i, p in enumerate(word)]


@wrong("merge", "modifies its input")
def merge_in_place(word, pair):
    word[:] = merge_on_a_stack(word, pair)
    return word


@wrong("merge", "past the end")
def merge_without_a_bound(word, pair):
    return [p for i, p in enumerate(word) if (p, word[i + 1]) != pair]


def merged(words, pair):
    return [(merge_on_a_stack(word, pair), times) for word, times in words]


@right("train")
def train_with_a_list_of_pieces(words, n_merges, alphabet):
    vocab, merges = list(alphabet), []
    while len(merges) < n_merges and any(len(word) > 1 for word, _ in words):
        counts = count_by_index(words)
        tied = [pair for pair, n in counts.items() if n == max(counts.values())]
        left, right = sorted(tied, key=lambda pair: [vocab.index(piece) for piece in pair])[0]
        vocab.append(left + right)
        merges.append((left, right))
        words = merged(words, (left, right))
    return merges, {piece: vocab.index(piece) for piece in sorted(vocab)}


@right("train")
def train_by_recursion(words, n_merges, alphabet):
    ids, counts = dict(zip(alphabet, range(len(alphabet)), strict=True)), count_by_repeating(words)
    if n_merges == 0 or not counts:
        return [], ids
    *_, pair = max((n, -ids[a], -ids[b], (a, b)) for (a, b), n in counts.items())
    later, ids = train_by_recursion(merged(words, pair), n_merges - 1, [*alphabet, b"".join(pair)])
    return [pair, *later], ids


def by_the_rule(counts, ids):
    return min(counts, key=lambda pair: (-counts[pair], *(ids[piece] for piece in pair)))


def train_with(words, n_merges, alphabet, choose=by_the_rule, update=merged, number=len):
    merges, ids = [], {piece: i for i, piece in enumerate(alphabet)}
    for _ in range(n_merges):
        if counts := count_by_index(words):
            merges.append(choose(counts, ids))
            ids.setdefault(b"".join(merges[-1]), number(ids))
            words = update(words, merges[-1])
    return merges, ids


@wrong("train", "counted first")
def train_by_most_common(*given):
    return train_with(*given, choose=lambda counts, _: Counter(counts).most_common(1)[0][0])


@wrong("train", "the pieces themselves")
def train_with_ties_by_spelling(*given):
    return train_with(*given, choose=lambda counts, _: min(counts, key=lambda p: (-counts[p], p)))


@wrong("train", "the highest ids")
def train_by_max(*given):
    def choose(counts, ids):
        return max(counts, key=lambda pair: (counts[pair], ids[pair[0]], ids[pair[1]]))

    return train_with(*given, choose=choose)


@wrong("train", "wins again and again")
def train_and_forget(*given):
    return train_with(*given, update=lambda words, _: words)


@wrong("train", "leave a gap")
def train_with_ids_from_one(*given):
    return train_with(*given, number=lambda ids: len(ids) + 1)


@wrong("train", "from 256", "counted first")
def train_as_if_on_bytes(words, n_merges, alphabet):
    def number(ids):
        return 256 + len(ids) - len(alphabet)

    return train_with(words, n_merges, alphabet, lambda c, _: max(c, key=c.get), number=number)


@wrong("train", "merges are right, but `ids` is not")
def train_and_return_a_list(*given):
    merges, ids = train_with(*given)
    return merges, list(ids)


@wrong("train", "no pair to choose")
def train_past_the_last_pair(words, n_merges, alphabet):
    merges, ids = [], {piece: i for i, piece in enumerate(alphabet)}
    for _ in range(n_merges):
        merges.append(by_the_rule(count_by_index(words), ids))
        ids[b"".join(merges[-1])] = len(ids)
        words = merged(words, merges[-1])
    return merges, ids


@wrong("train", "has no id")
def train_with_pairs_as_keys(words, n_merges, alphabet):
    merges, ids = [], {piece: i for i, piece in enumerate(alphabet)}
    while len(merges) < n_merges and (counts := count_by_index(words)):
        merges.append(by_the_rule(counts, ids))
        ids[merges[-1]] = len(ids)
        words = merged(words, merges[-1])
    return merges, ids


@wrong("train", "modifies its input `words`")
def train_in_place(*given):
    def update(words, pair):
        words[:] = merged(words, pair)
        return words

    return train_with(*given, update=update)


@right("encode")
def encode_by_replaying(word, ranks):
    for pair in ranks:
        word = merge_on_a_stack(word, pair)
    return word


@right("encode")
def encode_one_place_at_a_time(word, ranks):
    while len(word) > 1:
        rank, i = min((ranks.get(pair, math.inf), i) for i, pair in enumerate(pairwise(word)))
        if rank == math.inf:
            break
        word = [*word[:i], word[i] + word[i + 1], *word[i + 2 :]]
    return word


def encode_choosing(choose, word, ranks):
    while known := [pair for pair in pairwise(word) if pair in ranks]:
        word = merge_on_a_stack(word, choose(known))
    return word


@wrong("encode", "first known pair from the left")
def encode_from_the_left(word, ranks):
    return encode_choosing(lambda known: known[0], word, ranks)


@wrong("encode", "highest rank")
def encode_by_max(word, ranks):
    return encode_choosing(lambda known: max(known, key=ranks.get), word, ranks)


@wrong("encode", "alphabet")
def encode_without_a_key(word, ranks):
    return encode_choosing(min, word, ranks)


@wrong("encode", "0 counts as false")
def encode_by_truth(word, ranks):
    return encode_by_replaying(word, [pair for pair in ranks if ranks.get(pair)])


@wrong("encode", "list the pairs only once")
def encode_the_first_pairs(word, ranks):
    return encode_by_replaying(word, sorted(set(pairwise(word)) & set(ranks), key=ranks.get))


@wrong("encode", "no pair to choose")
def encode_past_one_piece(word, ranks):
    while (pair := min(pairwise(word), key=lambda p: ranks.get(p, math.inf))) in ranks:
        word = merge_on_a_stack(word, pair)
    return word


@wrong("encode", "never ends")
def encode_and_forget(word, ranks):
    while known := [pair for pair in pairwise(word) if pair in ranks]:
        merge_on_a_stack(word, min(known, key=ranks.get))
    return word


@wrong("count", "one long word")
def count_in_the_repeated_word(words):
    return Counter(pair for word, times in words for pair in pairwise(word * times))


@wrong("count", "first place where a piece occurs")
def count_finds_neighbours_by_value(words):
    counts = Counter()
    for word, times in words:
        for piece in word[:-1]:
            counts[piece, word[word.index(piece) + 1]] += times
    return counts


@wrong("merge", "Compare whole pieces")
def merge_by_replacing_text(word, pair):
    return b"|".join(word).replace(b"|".join(pair), b"".join(pair)).split(b"|")


@wrong("merge", "hold a space")
def merge_by_splitting_on_spaces(word, pair):
    text = b" " + b"  ".join(word) + b" "
    return text.replace(b" %b  %b " % pair, b" %b%b " % pair).split()


@wrong("merge", "apart into numbers")
def merge_extends_with_bytes(word, pair):
    merged, i = [], 0
    while i < len(word):
        found = tuple(word[i : i + 2]) == pair
        merged += pair[0] + pair[1] if found else [word[i]]
        i += 1 + found
    return merged


@wrong("encode", "reset it")
def encode_keeps_the_lowest_rank(word, ranks):
    lowest = math.inf
    while known := [pair for pair in pairwise(word) if ranks.get(pair, math.inf) < lowest]:
        best = min(known, key=ranks.get)
        word, lowest = merge_on_a_stack(word, best), ranks[best]
    return word


@wrong("encode", "before you look again")
def encode_in_rounds(word, ranks):
    while known := [pair for pair in pairwise(word) if pair in ranks]:
        for pair in sorted(known, key=ranks.get):
            word = merge_on_a_stack(word, pair)
    return word


@wrong("encode", "smaller than a real rank")
def encode_with_a_small_stand_in(word, ranks):
    while len(word) > 1:
        rank, i = min((ranks.get(pair, 1000), i) for i, pair in enumerate(pairwise(word)))
        if rank == 1000:
            break
        word = [*word[:i], word[i] + word[i + 1], *word[i + 2 :]]
    return word
