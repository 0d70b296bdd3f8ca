"""Tokenizer families: byte fallback, WordPiece's longest match, and Unigram's best cut."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._tokenizers_viterbi import VITERBI_MISTAKES, flawed_viterbi

# Byte fallback


def characters_or_bytes(text: str, vocab: Set[str]) -> list[str]:
    pieces = []
    for character in text:
        if character in vocab:
            pieces.append(character)
        else:
            pieces += [f"<0x{byte:02X}>" for byte in character.encode()]
    return pieces


def _fallback_cases() -> Iterator[Case]:
    for about, (text, vocab) in {
        "an unknown character of two bytes": ("cafés", "acfs"),
        "unknown characters of three and four bytes": ("a猫🙂b", "ab"),
        "a known character outside ASCII": ("né à", "né "),
        "an unknown character of one byte": ("Zoo", "o"),
        "an unknown newline": ("a\nb", "ab"),
        "only known characters": ("a bee", "abe "),
        "the byte 0": ("a\0", "a"),
    }.items():
        yield Case(about, {"text": text, "vocab": set(vocab)})
    yield Case("an empty text", {"text": "", "vocab": {"a"}}, diagnosis="An empty text gives `[]`.")


def _flawed_byte(slips: Slips, byte: int) -> Any:
    digits = format(byte, "d" if "decimal" in slips else "x" if "lower case" in slips else "X")
    digits = digits if "unpadded" in slips else digits.rjust(2, " " if "spaces" in slips else "0")
    if "numbers" in slips:
        return byte
    prefix = "0X" if "0X" in slips else "" if "no 0x" in slips else "0x"
    prefix += "0x" if "0x twice" in slips else ""
    return prefix + digits if "no brackets" in slips else f"<{prefix}{digits}>"


def _flawed_fallback(slips: Slips, text: str, vocab: Set[str]) -> list[Any]:
    if "byte by byte" in slips:
        return [chr(b) if chr(b) in vocab else _flawed_byte(slips, b) for b in text.encode()]
    pieces: list[Any] = []
    for character in text:
        known = character.isascii() if "ascii" in slips else character in vocab
        known = not known if "inverted" in slips else known and "all bytes" not in slips
        values = [ord(character)] if "code point" in slips else list(character.encode())
        spelled = [_flawed_byte(slips, b) for b in values[: 1 if "first byte" in slips else 4]]
        if "whole text" in slips:
            spelled = [_flawed_byte(slips, b) for b in text.encode()]
        if known:
            pieces += [character, *spelled] if "no else" in slips else [character]
        elif "nested" in slips:
            pieces.append(spelled)
        elif "one string" in slips:
            pieces.append("".join(spelled))
        elif "one bracket" in slips:
            pieces.append(f"<0x{character.encode().hex().upper()}>")
        elif "letters" in slips:
            pieces += "".join(spelled)
        elif "dropped" not in slips:
            pieces += spelled
    return pieces


fallback = Exercise(
    title="byte fallback",
    reference=characters_or_bytes,
    cases=_fallback_cases,
    flawed=_flawed_fallback,
    mistakes={
        "code point": "You write the character's Unicode number, `ord`, which can be far above "
        "255. Spell its UTF-8 bytes: `character.encode()`.",
        "lower case": "Your hex digits are in lower case. The vocabulary has `<0xC3>`: format "
        "with `X`, not `x`.",
        "unpadded": "A byte below 16 gets only one digit. A newline is `<0x0A>`: use `02X`.",
        "spaces": "A byte below 16 is padded with a space. Pad it with a zero: `02X`, not `2X`.",
        "whole text": "For each unknown character you spell the whole text. Encode only that "
        "character.",
        "nested": "You append a character's bytes as one list. Add them one by one, with `extend`.",
        "one string": "You join a character's bytes into one string. Each byte is its own token.",
        "one bracket": "You put all of a character's bytes in one `<0x...>`. There are only 256 "
        "byte tokens, so each byte needs its own.",
        "first byte": "You keep only the first byte of a character. It can have up to four.",
        "byte by byte": "You turn the whole text into bytes first, so a known `é` is never found. "
        "Go through the characters, and encode only the unknown ones.",
        "decimal": "You write each byte in decimal. Format it in hex, with `02X`.",
        "ascii": "You ask whether a character is ASCII. Ask whether it is in `vocab`.",
        "all bytes": "You spell every character in bytes. Keep those that are in `vocab`.",
        "no else": "A known character is kept, and then spelled in bytes too. Is `else` missing?",
        "dropped": "Unknown characters vanish. Spell them in bytes. (The byte tokens need not be "
        "in `vocab`.)",
        "letters": "You add a byte's name with `+=` or `extend`, which takes a string letter by "
        "letter. Use `append`.",
        "0X": "`upper()` has turned `0x` into `0X`. Only the two digits are capitals.",
        "0x twice": "`hex` writes a `0x` of its own, so you have two. Format with `02X`.",
        "no 0x": "Your byte tokens lack the `0x`. They look like `<0xC3>`.",
        "no brackets": "Your byte tokens lack their angle brackets. They look like `<0xC3>`.",
        "numbers": "You return the bytes as numbers. Write each as a string, such as `<0xC3>`.",
        "inverted": "Your test is the wrong way round: the known characters become bytes.",
    },
    errors={
        r"Unknown format code|unsupported format string": "`02X` formats a number. Loop over "
        "`character.encode()`, which gives one number for each byte.",
        r"^UnicodeEncodeError": "That encoding cannot spell every character. Use UTF-8.",
        r"string argument without an encoding": "To get a character's bytes, call its `.encode()`.",
    },
    gradients=False,
    seconds=1,
)

# WordPiece

UNKNOWN = "[UNK]"


def longest_match(word: str, vocab: Set[str]) -> list[str]:
    pieces, start = [], 0
    while start < len(word):
        mark = "##" if start else ""
        ends = [end for end in range(start + 1, len(word) + 1) if mark + word[start:end] in vocab]
        if not ends:
            return [UNKNOWN]
        pieces.append(mark + word[start : ends[-1]])
        start = ends[-1]
    return pieces


def _wordpiece_cases() -> Iterator[Case]:
    for about, (word, vocab) in {
        "a word of three pieces": ("unlocked", "u un lock ed ##n ##l ##lock ##ock ##e ##ed ##d"),
        "a word that is in the vocabulary": ("rain", "r ra rain ##a ##i ##n ##in"),
        "a piece that can only start a word": ("sunset", "sun set ##s ##se ##e ##t"),
        "a piece that can only continue one": ("ingot", "i in ##ing ##g ##got ##o ##ot ##t"),
        "a piece that occurs twice": ("tomtom", "tom ##t ##om ##tom"),
        "a letter that ends one piece and starts the next": ("unnamed", "un ##named ##amed"),
        "a vocabulary that holds the character #": ("né", "n #"),
        "a word with an unknown letter inside": ("cafés", "ca caf ##f ##s"),
        "a word with an unknown first letter": ("élan", "lan ##lan ##l ##a ##n"),
        "a word of one letter": ("a", "a ##a"),
    }.items():
        yield Case(about, {"word": word, "vocab": set(vocab.split())})
    yield Case(
        "a longest match that leads nowhere",
        {"word": "teams", "vocab": {"tea", "team", "##ms"}},
        diagnosis="WordPiece never goes back on a choice. If nothing fits after the longest "
        "match, the word is `[UNK]`, even where a shorter match would have worked.",
    )
    yield Case(
        "a very long piece",
        {"word": "internationalizations", "vocab": {"inter", "internationalization", "##s"}},
        diagnosis="You miss a long piece. A piece may be as long as the word.",
    )


def _flawed_ends(slips: Slips, word: str, start: int, vocab: Set[str]) -> list[int]:
    """Where a piece that begins at `start` could end."""
    marked = ("always marked" in slips or start > 0) and not {"unmarked", "marked late"} & slips
    marks = ["", "##"] if "either" in slips and start else ["##" if marked else ""]
    ends = []
    for end in range(start + 1 + ("no singles" in slips), len(word) + ("no last" not in slips)):
        if any(mark + word[start:end] in vocab for mark in marks):
            ends.append(end)
        elif "first miss" in slips:
            break
    return ends


def _flawed_wordpiece(slips: Slips, word: str, vocab: Set[str]) -> Any:
    pieces: list[str] = []
    start = 0
    while start < len(word):
        ends = _flawed_ends(slips, word, start, vocab)
        if not ends and {"unknown letter", "skips letter"} & slips:
            pieces += [UNKNOWN] if "unknown letter" in slips else []
            start += 1
            continue
        if not ends:
            if "unknown rest" in slips:
                return [*pieces, UNKNOWN]
            return pieces if "gives up" in slips else UNKNOWN if "string" in slips else [UNKNOWN]
        end = ends[0 if "shortest" in slips else -1]
        marked = ("always marked" in slips or start > 0) and not {"unmarked", "mark lost"} & slips
        pieces.append("##" * marked + word[start:end])
        start = end + 2 * (marked and "counts marks" in slips) + ("steps over" in slips)
        if "stripped" in slips:
            start = len(word) - len(word[end:].lstrip(pieces[-1].removeprefix("##")))
        if "replaced" in slips:
            word = word[:end] + word[end:].replace(pieces[-1].removeprefix("##"), "")
        if "one piece" in slips:
            break
    return pieces


wordpiece = Exercise(
    title="longest match",
    reference=longest_match,
    cases=_wordpiece_cases,
    flawed=_flawed_wordpiece,
    mistakes={
        "unmarked": "You never use `##`. Every piece but the first is looked up, and returned, "
        "with `##` in front.",
        "shortest": "You take the shortest piece that fits. Try the longest first, and stop at "
        "the first that is in `vocab`.",
        "unknown rest": "When nothing fits, you keep the pieces so far and add `[UNK]`. The whole "
        'word becomes `["[UNK]"]`.',
        "unknown letter": "You put `[UNK]` for one letter and carry on. The whole word becomes "
        '`["[UNK]"]`.',
        "marked late": "You add `##` only after the lookup, so you find pieces that can only start "
        "a word. Add it before you look in `vocab`.",
        "mark lost": "You look pieces up with `##`, and return them without. Keep the mark.",
        "always marked": "You put `##` on the first piece too. It marks only those that continue "
        "a word.",
        "counts marks": "You move forward by the length of the piece with its `##`, and jump two "
        "letters. The mark is not part of the word.",
        "no last": "No piece ever reaches the last letter. A slice stops before its end, so the "
        "longest candidate ends at `len(word)`.",
        "no singles": "You never try a piece of one letter. The shortest ends at `start + 1`.",
        "first miss": "You grow a piece until it is not in `vocab`, but a longer one may still be "
        "there: `ra` and `rain` without `rai`. Start from the longest, and shrink.",
        "either": "Inside a word you also accept pieces that have no `##`. Those only start one.",
        "string": 'You return the string `"[UNK]"`. Return a list that holds it.',
        "gives up": 'When nothing fits, you return the pieces so far. Return `["[UNK]"]`.',
        "skips letter": 'You skip a letter that does not fit. The whole word becomes `["[UNK]"]`.',
        "steps over": "You lose a letter after each piece. The next one starts at `end` itself.",
        "one piece": "You stop after the first piece. Carry on from where it ends.",
        "stripped": "`lstrip` removes any of a piece's letters, for as long as they keep coming. "
        "Take the rest of the word with a slice.",
        "replaced": "`replace` removes a piece wherever it occurs, and it may come twice. Take the "
        "rest of the word with a slice.",
    },
    errors={
        r"^TooSlow": "Your loop never ends. Move `start` to the end of each piece, and return "
        '`["[UNK]"]` when no piece fits. A piece must hold at least one letter besides its `##`.',
        r"'set' object (is not subscriptable|has no attribute)": "`vocab` is a set. Test "
        "`piece in vocab`, and return the pieces themselves.",
    },
    gradients=False,
    seconds=1,
)

# Unigram


def best_cut(word: str, scores: Mapping[str, float]) -> list[str]:
    best: list[tuple[float, list[str]]] = [(0.0, [])]
    for end in range(1, len(word) + 1):
        options = [
            (total + scores[word[start:end]], [*pieces, word[start:end]])
            for start, (total, pieces) in enumerate(best)
            if word[start:end] in scores
        ]
        best.append(max(options))
    return best[-1][1]


def _viterbi_cases() -> Iterator[Case]:
    def case(about: str, word: str, diagnosis: str = "", **pieces: float) -> Case:
        # Every letter has its own score, so that no two cuts tie.
        letters = {letter: -5 - i / 7 for i, letter in enumerate(dict.fromkeys(word))}
        return Case(about, {"word": word, "scores": pieces | letters | pieces}, diagnosis=diagnosis)

    yield case("a longest match that is a poor start", "seats", sea=-3.0, se=-3.2, ats=-2.5)
    yield case("a longest match that is a poor end", "stone", sto=-2.0, ne=-3.1, one=-2.9, st=-6.3)
    yield case(
        "three likely pieces against two rare ones",
        "unlocks",
        un=-2.0,
        lock=-3.0,
        s=-1.5,
        unl=-8.0,
        ocks=-7.5,
    )
    yield case("one rare piece against two likely ones", "inputs", input=-4.5, put=-2.6, i=-1.2)
    yield case("a word that starts with a lone letter", "aside", side=-4.0, de=-2.2, si=-2.4)
    yield case("a piece that is worse than its letters", "planet", plane=-6.0, et=-3.0, la=-14.0)
    yield case("a word of one letter", "a")
    yield case("a word of sixty letters", "abc" * 20, ab=-4.0, bc=-2.0, abc=-9.0)
    yield case(
        "a word that is best left whole",
        "rain",
        "You never try the whole word as one piece. The last piece may start at 0.",
        **{"rain": -3.0, "ra": -2.0, "in": -2.1},
    )
    yield case(
        "a word that is in the vocabulary, and better cut",
        "into",
        "You return a word whole because it is in `scores`. Two likely pieces can beat a rare one.",
        **{"into": -9.0, "in": -2.0, "to": -2.1},
    )
    yield case(
        "a word of very unlikely letters",
        "zq",
        "You start from a score that a real cut can fall below. Start from `-math.inf`.",
        **{"z": -6000.0, "q": -7000.0},
    )
    yield case(
        "an earlier word, with other scores",
        "seats",
        "You reuse a cut that was found with other scores. A default such as `memo={}`, or a "
        "global, outlives the call: start each call with an empty table.",
        seat=-2.0,
    )
    yield case(
        "a very long piece",
        "internationalizations",
        "You miss a long piece. A piece may be as long as the word.",
        internationalization=-9.0,
    )


viterbi = Exercise(
    title="the likeliest cut",
    reference=best_cut,
    cases=_viterbi_cases,
    flawed=flawed_viterbi,
    mistakes=VITERBI_MISTAKES,
    errors={
        r"^TooSlow": "Your code does not finish. If it tries every cut, a long word has too many: "
        "store the best cut of each beginning, and reuse it. If it walks back, check that each "
        "step moves to an earlier position.",
        r"^KeyError: '": "Most stretches of a word are not pieces. Skip those not in `scores`.",
        r"^TypeError.*(NoneType|None)": "A position never got its best cut. Totals are negative: "
        "start `best[0]` at 0 and the rest at `-math.inf`, and let `end` reach `len(word)`.",
        r"math domain error|expected a positive input": "The scores are logarithms already. Add "
        "them as they are.",
        r"^IndexError: list": "There is a position before each letter and one after the last, so "
        "your lists need `len(word) + 1` entries.",
    },
    gradients=False,
    seconds=2,
)
