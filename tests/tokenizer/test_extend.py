import json
import re
import shutil
import sys

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from companion.errors import CompanionError
from companion.tokenizer import Tokenizer, load_tokenizer, save_tokenizer, train_tokenizer
from companion.tokenizer.extend import changed_ids, extend_tokenizer, old_pieces
from tests.helpers import exchange, story_texts
from tests.tokenizer.languages import ARABIC, GREEK, RUSSIAN, babble

NEW = 60
ENGLISH = "“Don’t,” said Mia — it’s  12°C…\n\tOK? £3"
# English in the new text must not earn merges of its own.
TEXTS = [*babble(ARABIC), *[f"zqx zqx {ENGLISH}"] * 200]
ANY_TEXT = st.text(ARABIC + GREEK + RUSSIAN + "  ،.a") | st.text()


def most_free(tokenizer, texts, keep=()):
    with pytest.raises(CompanionError, match=r"can free only \d+ ids, and 99999 were") as refusal:
        extend_tokenizer(tokenizer, texts, 99_999, "replace", keep)
    return int(re.search(r"\d+", str(refusal.value))[0])


@pytest.fixture(scope="module", params=["bpe", "sentencepiece"])
def old(request):
    texts = [*story_texts(40), *babble(GREEK), *babble(RUSSIAN), *["café naïve 🙂"] * 20]
    return train_tokenizer(texts, 700, request.param)


@pytest.fixture(scope="module", params=["add", "replace"])
def extended(request, old, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_tokenizer(extend_tokenizer(old, TEXTS, NEW, request.param), folder)
    new, judge = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return new, request.param, judge


def test_the_new_tokens_are_real_and_shorten_the_language(old, extended):
    new, mode, _ = extended
    assert new.vocab_size == old.vocab_size + NEW * (mode == "add")
    assert len(changed_ids(old, new)) == NEW * (mode == "replace")
    assert new._added == old._added
    pieces = old_pieces(old, new)
    assert len(pieces) == NEW
    for token, ids in pieces.items():
        assert b"".join(map(old.token_bytes, ids)) == new.token_bytes(token)
    unseen = " ".join(babble(ARABIC, seed=1))
    assert len(new.encode(unseen)) < 0.4 * len(old.encode(unseen))


@given(text=st.text(st.characters(codec="ascii") | st.sampled_from(ENGLISH)))
def test_english_keeps_its_ids(old, extended, text):
    text = f"{text} zqx {ENGLISH} café 🙂 {story_texts(1)[0]}"
    assert extended[0].encode(text) == old.encode(text)


def test_conversations_keep_their_ids(old, extended):
    turns = exchange("Who is <|end|>?", "Mia.")
    assert extended[0].encode_chat(turns) == old.encode_chat(turns)
    assert (extended[0].chat_template, extended[0].stop_ids) == (old.chat_template, old.stop_ids)


@given(parts=st.lists(ANY_TEXT | st.sampled_from(babble(ARABIC, 5) + babble(GREEK, 5))))
def test_any_text_decodes_to_itself_and_the_judges_agree(extended, parts):
    (new, _, judge), text = extended, "".join(parts).replace("▁", "")
    ids = new.encode(text)
    assert new.decode(ids) == text
    assert judge(text).input_ids == ids
    if new._sentencepiece_model:
        library = sentencepiece.SentencePieceProcessor(model_proto=new._sentencepiece_model)
        assert library.encode(text) == ids


def test_a_kept_script_keeps_its_ids_and_another_can_go_altogether(old):
    most = most_free(old, TEXTS, ["Greek"])
    assert 0 < most < most_free(old, TEXTS)
    assert most == most_free(old, TEXTS + babble(GREEK))  # the text's own scripts need no naming
    new = extend_tokenizer(old, TEXTS, most, "replace", ["Greek"])
    greek, russian = " ".join(babble(GREEK, seed=1)), " ".join(babble(RUSSIAN, seed=1))
    assert new.encode(greek) == old.encode(greek)
    assert len(new.encode(russian)) > 0.9 * len(russian.encode())
    assert new.decode(new.encode(russian)) == russian


def test_a_short_text_frees_no_more_ids_than_it_fills(old):
    new = extend_tokenizer(old, ["مرحبا مرحبا"], NEW, "replace")
    assert 0 < len(changed_ids(old, new)) == len(old_pieces(old, new)) < 20
    assert new.vocab_size == old.vocab_size


def test_extending_twice(old):
    once = extend_tokenizer(old, TEXTS, 30)
    twice = extend_tokenizer(once, TEXTS, 30)
    assert twice.vocab_size == old.vocab_size + 60 and not changed_ids(once, twice)
    assert len(twice.encode(TEXTS[0])) < len(once.encode(TEXTS[0]))
    assert extend_tokenizer(old, TEXTS, 30).fingerprint == once.fingerprint


def test_control_tokens_after_the_vocabulary_keep_their_ids(old, tmp_path):
    """As in Qwen and Llama 3. One more is listed only in tokenizer_config.json."""
    backend = tokenizers.Tokenizer.from_str(old._definition)
    backend.add_special_tokens(["<|im_start|>"])
    listed = {"added_tokens_decoder": {"701": {"content": "<|im_end|>", "special": True}}}
    base = Tokenizer(backend.to_str(), old._settings | listed, (), old._sentencepiece_model)
    save_tokenizer(new := extend_tokenizer(base, TEXTS, NEW), tmp_path)
    judge = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert judge("<|im_start|><|im_end|>").input_ids == [700, 701]
    assert len(judge) == new.vocab_size == 702 + NEW
    assert judge(TEXTS[0]).input_ids == new.encode(TEXTS[0])
    if new._sentencepiece_model:
        library = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
        assert library.encode(TEXTS[0]) == new.encode(TEXTS[0])
        assert library.id_to_piece(700) == "<|im_start|>" and library.is_control(700)


def test_mistakes_are_explained(old):
    with pytest.raises(CompanionError, match="nothing in it to learn"):
        extend_tokenizer(old, story_texts(50), NEW)
    with pytest.raises(CompanionError, match=r"no script called `cyrilic`.*cyrillic"):
        extend_tokenizer(old, TEXTS, NEW, "replace", ["han,cyrilic"])
    other = tokenizers.Tokenizer(tokenizers.models.Unigram([("</s>", 0.0), ("a", -1.0)], 0))
    with pytest.raises(CompanionError, match="This tokenizer is Unigram"):
        extend_tokenizer(Tokenizer(other.to_str(), {}), TEXTS, NEW)
    if old._sentencepiece_model:
        another = train_tokenizer(babble(GREEK), 300, "sentencepiece")._sentencepiece_model
        for model, cause in ((b"version https://git-lfs", "damaged"), (another, "other pieces")):
            with pytest.raises(CompanionError, match=cause):
                extend_tokenizer(Tokenizer(old._definition, old._settings, (), model), TEXTS, NEW)


def test_only_extending_a_tokenizer_model_needs_the_extra(tmp_path, monkeypatch):
    trained = train_tokenizer(story_texts(40), 400, "sentencepiece")
    save_tokenizer(trained, tmp_path)
    for module in ("sentencepiece", "sentencepiece.sentencepiece_model_pb2"):
        monkeypatch.setitem(sys.modules, module, None)
    loaded = load_tokenizer(tmp_path)
    assert loaded.encode(ENGLISH) == trained.encode(ENGLISH)
    with pytest.raises(CompanionError, match=r"pip install.*\[sentencepiece\]"):
        extend_tokenizer(loaded, TEXTS, NEW)


def test_the_samples_in_a_tokenizer_model_are_dropped():
    old = train_tokenizer(story_texts(40), 400, "sentencepiece")
    sample = b"\x22\x0f\x0a\x0d\x0a\x02hi\x12\x07old cut"  # field 4, self_test_data
    model = old._sentencepiece_model + sample
    new = extend_tokenizer(Tokenizer(old._definition, old._settings, (), model), TEXTS, NEW)
    assert new._sentencepiece_model == extend_tokenizer(old, TEXTS, NEW)._sentencepiece_model


def read(real_data, name):
    return (real_data / name).read_text(encoding="utf-8")


def check_on_real_text(real_data, encode_before, encode_after, decode, share):
    arabic = read(real_data, "arabic/pud_sentences.txt")
    assert len(encode_after(arabic)) <= share * len(encode_before(arabic))
    chinese = read(real_data, "chinese/cmrc2018_wikipedia.txt")[:5000]
    for text in (arabic, chinese, "Привет, κόσμε! שלום 안녕  🙂\x04\x1d\U00050000"):
        assert decode(encode_after(text)) == text
    for name in ("tinyshakespeare.txt", "tinystories_train_head.txt"):
        english = read(real_data, f"english/{name}")[:60_000] + ENGLISH
        assert encode_after(english) == encode_before(english)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("mode", ["add", "replace"])
def test_smollm2_on_real_arabic(real_data, from_hub, tmp_path, mode):
    folder = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    old, texts = load_tokenizer(folder), read(real_data, "arabic/arcd_wikipedia.txt").splitlines()
    count = 4000 if mode == "add" else most_free(old, texts)
    save_tokenizer(extend_tokenizer(old, texts, count, mode), tmp_path)
    before, after = map(transformers.AutoTokenizer.from_pretrained, (folder, tmp_path))
    assert len(after) == len(before) + 4000 * (mode == "add")
    # With the few hundred ids that it can free, a half is out of reach.
    share = 0.5 if mode == "add" else 0.6
    check_on_real_text(real_data, before.encode, after.encode, after.decode, share)
    turns = exchange("Who?", "Mia.")
    assert after.apply_chat_template(turns) == before.apply_chat_template(turns)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["add", "replace"])
def test_mistral_on_real_arabic(real_data, cli, tmp_path, mode):
    model, corpus = real_data / "tokenizers/mistral_v1.model", real_data / "arabic"
    options = ["--new-tokens", 4000, "--mode", mode, "--out", tmp_path, "--json"]
    report = json.loads(
        cli("tokenizer", "extend", model, corpus / "arcd_wikipedia.txt", *options).out
    )
    before = sentencepiece.SentencePieceProcessor(str(model))
    after = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert after.vocab_size() == report["vocab_size"]["after"] == 32_000 + 4000 * (mode == "add")
    check_on_real_text(real_data, before.encode, after.encode, after.decode, 0.5)
    theirs, text = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        read(corpus, "pud_sentences.txt"),
    )
    assert theirs.encode(text) == after.encode(text, add_bos=True)


@pytest.mark.slow
def test_mistral_as_transformers_saves_it(real_data, tmp_path):
    """Its tokenizer.json spells a space as ▁, and Chinese needs many new characters."""
    folder, out = tmp_path / "mistral", tmp_path / "out"
    model = real_data / "tokenizers/mistral_v1.model"
    bpe = json.loads(load_tokenizer(model)._definition)["model"]
    vocab = {piece.replace(" ", "▁"): i for piece, i in bpe["vocab"].items()}
    merges = [tuple(half.replace(" ", "▁") for half in merge) for merge in bpe["merges"]]
    transformers.LlamaTokenizer(vocab, merges).save_pretrained(folder)
    shutil.copyfile(model, folder / "tokenizer.model")
    lines = read(real_data, "chinese/cmrc2018_wikipedia.txt").splitlines()
    old = load_tokenizer(folder)
    assert old.token_id("▁the")
    save_tokenizer(new := extend_tokenizer(old, lines[100:400], 2000, "replace"), out)
    library = sentencepiece.SentencePieceProcessor(str(out / "tokenizer.model"))
    theirs, unseen = transformers.AutoTokenizer.from_pretrained(out), lines[:100]
    assert new.encode_batch(unseen) == library.encode(unseen)
    assert theirs(unseen, add_special_tokens=False).input_ids == library.encode(unseen)
    assert sum(map(len, new.encode_batch(unseen))) < 0.85 * sum(map(len, old.encode_batch(unseen)))
