import math
from functools import cache

from tests.course.marks import right, wrong


def spell(text, vocab, unknown):
    return [piece for c in text for piece in ([c] if c in vocab else unknown(c))]


@right("fallback")
def fallback_by_hex(text, vocab):
    return spell(text, vocab, lambda c: [f"<0x{h}>" for h in c.encode().hex(" ").upper().split()])


@right("fallback")
def fallback_by_recursion(text, vocab):
    if not text:
        return ()
    first = [text[0]] if text[0] in vocab else map("<0x{:02X}>".format, bytes(text[0], "utf-8"))
    return (*first, *fallback_by_recursion(text[1:], vocab))


@wrong("fallback", "Unicode number")
def fallback_by_ord(text, vocab):
    return spell(text, vocab, lambda c: [f"<0x{ord(c):02X}>"])


@wrong("fallback", "lower case", "only one digit")
def fallback_by_builtin_hex(text, vocab):
    return spell(text, vocab, lambda c: [f"<{hex(b)}>" for b in c.encode()])


@wrong("fallback", "only one digit")
def fallback_unpadded(text, vocab):
    return spell(text, vocab, lambda c: [f"<0x{b:X}>" for b in c.encode()])


@wrong("fallback", "as one list")
def fallback_nested(text, vocab):
    return [c if c in vocab else [f"<0x{b:02X}>" for b in c.encode()] for c in text]


@wrong("fallback", "whole text into bytes")
def fallback_over_bytes(text, vocab):
    return [chr(b) if chr(b) in vocab else f"<0x{b:02X}>" for b in text.encode()]


@right("wordpiece")
def wordpiece_by_shrinking(word, vocab):
    out, start, end = [], 0, len(word)
    while start < end:
        piece = ("##" if out else "") + word[start:end]
        if piece in vocab:
            out.append(piece)
            start, end = end, len(word)
        else:
            end -= 1
    return out if start == len(word) else ["[UNK]"]


@right("wordpiece")
def wordpiece_by_searching_the_vocabulary(word, vocab):
    out = []
    while word != "##":
        fits = [piece for piece in vocab if word.startswith(piece) and len(piece) > 2 * bool(out)]
        if not fits:
            return ["[UNK]"]
        out.append(max(fits, key=len))
        word = "##" + word[len(out[-1]) :]
    return out


def match(word, vocab, choose=max, mark="##", stuck=lambda out: ["[UNK]"], extra=0):
    out = []
    while word:
        prefix = mark if out else ""
        sizes = [n for n in range(1, len(word) + 1) if prefix + word[:n] in vocab]
        if not sizes:
            return stuck(out)
        out.append(prefix + word[: choose(sizes)])
        word = word[choose(sizes) + (extra if prefix else 0) :]
    return out


@wrong("wordpiece", "shortest piece")
def wordpiece_shortest(word, vocab):
    return match(word, vocab, choose=min)


@wrong("wordpiece", "never use `##`")
def wordpiece_unmarked(word, vocab):
    return match(word, vocab, mark="")


@wrong("wordpiece", "keep the pieces so far")
def wordpiece_with_a_partial_word(word, vocab):
    return match(word, vocab, stuck=lambda out: [*out, "[UNK]"])


@wrong("wordpiece", "jump two letters")
def wordpiece_by_the_length_of_the_piece(word, vocab):
    return match(word, vocab, extra=2)


@wrong("wordpiece", "return the string")
def wordpiece_with_a_bare_string(word, vocab):
    return match(word, vocab, stuck=lambda out: "[UNK]")


@wrong("wordpiece", "never goes back")
def wordpiece_with_backtracking(word, vocab, mark=""):
    for end in range(len(word), 0, -1):
        if mark + word[:end] in vocab:
            rest = wordpiece_with_backtracking(word[end:], vocab, "##")
            if rest != ["[UNK]"]:
                return [mark + word[:end], *rest]
    return ["[UNK]"] if word else []


def table(word, scores, empty=-math.inf, total=lambda before, score: before + score):
    best, back = [0] + [empty] * len(word), [0] * (len(word) + 1)
    for end in range(1, len(word) + 1):
        for start in range(end):
            piece = word[start:end]
            if piece in scores and total(best[start], scores[piece]) > best[end]:
                best[end], back[end] = total(best[start], scores[piece]), start
    out, end = [], len(word)
    while end:
        out.insert(0, word[back[end] : end])
        end = back[end]
    return out


@right("viterbi")
def viterbi_with_pointers(word, scores):
    return table(word, scores)


@right("viterbi")
def viterbi_from_the_right(word, scores):
    @cache
    def cut(rest):
        options = [(p, *cut(rest[len(p) :])) for p in scores if rest.startswith(p)]
        return max(options, key=lambda pieces: sum(map(scores.get, pieces)), default=())

    return cut(word)


@wrong("viterbi", "reverse order")
def viterbi_backwards(word, scores):
    return table(word, scores)[::-1]


@wrong("viterbi", "a 0 beats them all")
def viterbi_from_zeros(word, scores):
    return table(word, scores, empty=0)


@wrong("viterbi", "by their own scores")
def viterbi_without_the_past(word, scores):
    return table(word, scores, total=lambda before, score: score)


@wrong("viterbi", "least likely")
def viterbi_by_cost(word, scores):
    return table(word, scores, total=lambda before, score: before - score)


@wrong("viterbi", "logarithms: add them")
def viterbi_by_multiplying(word, scores):
    return table(word, scores, total=lambda before, score: before * score)


@wrong("viterbi", "as WordPiece does")
def viterbi_by_longest_match(word, scores):
    return match(word, scores, mark="")


@wrong("viterbi", "tries every cut")
def viterbi_by_brute_force(word, scores):
    fits = [piece for piece in scores if word.startswith(piece)]
    options = [[piece, *viterbi_by_brute_force(word[len(piece) :], scores)] for piece in fits]
    return max(options, key=lambda pieces: sum(map(scores.get, pieces)), default=[])


@wrong("fallback", "padded with a space")
def fallback_pads_with_spaces(text, vocab):
    return spell(text, vocab, lambda c: [f"<0x{b:2X}>" for b in c.encode()])


@wrong("fallback", "spell the whole text")
def fallback_encodes_the_text(text, vocab):
    return spell(text, vocab, lambda c: [f"<0x{b:02X}>" for b in text.encode()])


def bite_and_remove(word, vocab, remove):
    pieces = []
    while word:
        mark = "##" if pieces else ""
        fits = [word[:n] for n in range(1, len(word) + 1) if mark + word[:n] in vocab]
        if not fits:
            return ["[UNK]"]
        pieces.append(mark + fits[-1])
        word = remove(word, fits[-1])
    return pieces


@wrong("wordpiece", "`lstrip`")
def wordpiece_strips(word, vocab):
    return bite_and_remove(word, vocab, str.lstrip)


@wrong("wordpiece", "`replace`")
def wordpiece_replaces(word, vocab):
    return bite_and_remove(word, vocab, lambda word, piece: word.replace(piece, ""))


@wrong("wordpiece", "besides its `##`")
def wordpiece_bites_the_mark(word, vocab):
    pieces = []
    while fits := [word[:n] for n in range(1, len(word) + 1) if word[:n] in vocab]:
        pieces.append(fits[-1])
        if fits[-1] == word:
            return pieces
        word = "##" + word.removeprefix(fits[-1])
    return ["[UNK]"]


@wrong("viterbi", "outlives the call")
def viterbi_with_a_lasting_table(word, scores, memo={}):  # noqa: B006
    if word and word not in memo:
        heads = [word[:n] for n in range(1, len(word) + 1) if word[:n] in scores]
        cuts = [[head, *viterbi_with_a_lasting_table(word[len(head) :], scores)] for head in heads]
        memo[word] = max(cuts, key=lambda cut: sum(scores.get(piece, -99) for piece in cut))
    return memo.get(word, [])


@wrong("viterbi", "no candidate ever beat")
def viterbi_keeps_cuts_from_zero(word, scores):
    best = [(0, [])] * (len(word) + 1)
    for end in range(1, len(word) + 1):
        for start, (total, cut) in enumerate(best[:end]):
            piece = word[start:end]
            if piece in scores and total + scores[piece] > best[end][0]:
                best[end] = total + scores[piece], [*cut, piece]
    return best[-1][1]


@wrong("viterbi", "can fall below")
def viterbi_with_a_high_floor(word, scores):
    best = [(0, [])] + [(-999, [])] * len(word)
    for end in range(1, len(word) + 1):
        for start in range(end):
            piece = word[start:end]
            if piece in scores and best[start][0] + scores[piece] > best[end][0]:
                best[end] = (best[start][0] + scores[piece], [*best[start][1], piece])
    return best[-1][1]


@wrong("viterbi", "store its total")
def viterbi_never_updates_best(word, scores):
    best = [0] + [-math.inf] * len(word)
    back = [0] * (len(word) + 1)
    for j in range(1, len(word) + 1):
        for i in range(j):
            if word[i:j] in scores:
                total = best[i] + scores[word[i:j]]
                if total > best[j]:
                    back[j] = i
    out, j = [], len(word)
    while j > 0:
        out.append(word[back[j] : j])
        j = back[j]
    return out[::-1]
