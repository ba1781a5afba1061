"""A folder's ids and a chat's text, against transformers, for each kind of tokenizer."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from coordinator.frontend.detokenizer import ChatDetokenizer
from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_common.tokenizer import load_tokenizer
from kvrelay_proto.errors import StartupError

WORDS = ["a", "b", ".", ",", "'", "n", "t", "s", "'s", "n't", "'ve", "re", "好"]
PIECES = [*WORDS, "▁", "▁▁", "a▁b", *(f"▁{word}" for word in WORDS)]
BYTES = [f"<0x{byte:02X}>" for byte in (*" \né龘".encode(), 0xFF)]


def numbered(tokens):
    return {token: place for place, token in enumerate(dict.fromkeys(["<unk>", *tokens]))}


def tokenizer_of(model, decoder, pre_tokenizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.decoder, tokenizer.pre_tokenizer = decoder, pre_tokenizer
    return tokenizer


def byte_level():
    vocabulary = numbered([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġd", "Ġé"])
    model = models.BPE(vocabulary, [("Ġ", "d"), ("Ġ", "é")])
    return tokenizer_of(model, decoders.ByteLevel(), pre_tokenizers.ByteLevel(add_prefix_space=False))


def sentencepiece(*last_steps):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *last_steps]
    return tokenizer_of(
        models.BPE(numbered(PIECES + BYTES), [], byte_fallback=True), decoders.Sequence(steps)
    )


def metaspace(scheme):
    model = models.Unigram([(piece, -1.0) for piece in numbered(PIECES)], 0)
    return tokenizer_of(model, decoders.Metaspace(prepend_scheme=scheme))


def wordpiece(decoder):
    return tokenizer_of(models.WordPiece(numbered([*WORDS, "##a", "##t"]), unk_token="<unk>"), decoder)


KINDS = {
    "byte-level": byte_level,
    "llama": lambda: sentencepiece(decoders.Strip(" ", 1, 0)),
    "gemma": sentencepiece,
    "metaspace-always": lambda: metaspace("always"),
    "metaspace-first": lambda: metaspace("first"),
    "metaspace-never": lambda: metaspace("never"),
    "wordpiece": lambda: wordpiece(decoders.WordPiece()),
    "no-decoder": lambda: wordpiece(None),
}


def write(folder, tokenizer, model_type="llama", **settings):
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<added>", " spaced out"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": model_type, "vocab_size": tokenizer.get_vocab_size() + 2}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    } | settings
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("kind", "cleans_up"),
    [
        *((kind, False) for kind in KINDS),
        *((kind, True) for kind in ("metaspace-always", "wordpiece", "no-decoder")),
    ],
)
def test_a_chats_pieces_join_to_transformers_text(tmp_path, kind, cleans_up):
    folder = write(tmp_path, KINDS[kind](), clean_up_tokenization_spaces=cleans_up)
    text, reference = ModelTokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    rng = random.Random(0)
    for _ in range(1500):
        # Few different tokens at a time, so that runs of bytes and of spaces are common.
        few = rng.sample(range(text.vocab_size), 4) + rng.sample(
            range(text.vocab_size)[-15:], rng.randrange(4)
        )
        token_ids, skip = rng.choices(few, k=rng.randrange(10)), rng.random() < 0.5
        detokenizer = ChatDetokenizer(text, text.token_bytes(skip), frozenset())
        streamed = "".join([*map(detokenizer.add, token_ids), detokenizer.flush()])
        assert streamed == reference.decode(token_ids, skip_special_tokens=skip), token_ids


def test_cleaning_up_is_never_applied_to_bpe(tmp_path):
    assert not ModelTokenizer(
        write(tmp_path, byte_level(), clean_up_tokenization_spaces=True)
    ).cleans_up_spaces


@pytest.mark.parametrize(
    ("model_type", "declared", "has_tekken"),
    [
        ("llama", "LlamaTokenizerFast", False),
        ("qwen2", "LlamaTokenizerFast", False),
        ("mistral", "LlamaTokenizer", False),
        ("mistral", "LlamaTokenizerFast", True),
        ("mistral", None, True),
        ("llama", None, False),
        ("gemma", "GemmaTokenizerFast", False),
    ],
)
def test_a_byte_level_file_outranks_the_declared_class(tmp_path, model_type, declared, has_tekken):
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<s>"])
    bos = tokenizer.token_to_id("<s>")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    folder = write(tmp_path, tokenizer, model_type, tokenizer_class=declared)
    if has_tekken:
        (folder / "tekken.json").write_text("{}")
    text, sentence = ModelTokenizer(folder), "Good day.\n 好 12"
    assert text.encode(sentence, True) == tokenizer.encode(sentence).ids
    assert b"".join(text.token_bytes()[each] for each in text.encode(sentence, False)).decode() == sentence


def digits_apart():
    tokenizer = byte_level()
    tokenizer.model = models.BPE(numbered([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ1"]), [("Ġ", "1")])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    return tokenizer


def prepends_space():
    tokenizer = KINDS["llama"]()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


@pytest.mark.parametrize("make", [digits_apart, prepends_space])
@pytest.mark.parametrize("declared", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer", None])
def test_no_class_rebuilds_the_file(tmp_path, make, declared):
    tokenizer, sentence = make(), " a 1</s>b e\u0301"
    text = ModelTokenizer(write(tmp_path, tokenizer, tokenizer_class=declared, add_bos_token=True))
    assert text.encode(sentence, True) == tokenizer.encode(sentence).ids


@pytest.mark.parametrize(
    ("make", "declared", "stated", "decoded"),
    [(byte_level, "GPT2Tokenizer", True, b" a b"), (prepends_space, "LlamaTokenizer", False, b"a b")],
)
def test_a_stated_prefix_space_overrules_the_file(tmp_path, make, declared, stated, decoded):
    text = ModelTokenizer(write(tmp_path, make(), tokenizer_class=declared, add_prefix_space=stated))
    assert b"".join(text.token_bytes()[each] for each in text.encode("a b", False)) == decoded


def test_tokens_that_are_left_to_the_class_are_named(tmp_path):
    tokenizer = prepends_space()
    write(tmp_path, tokenizer)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": tokenizer.token_to_id("<s>")}))
    assert load_tokenizer(tmp_path).bos_token == "<s>"


def test_a_tokenizer_that_cannot_be_streamed_is_refused(tmp_path):
    tokenizer = tokenizer_of(models.BPE(numbered(["a", "a</w>"]), []), decoders.BPEDecoder())
    with pytest.raises(StartupError, match="BPEDecoder"):
        ModelTokenizer(write(tmp_path, tokenizer))
