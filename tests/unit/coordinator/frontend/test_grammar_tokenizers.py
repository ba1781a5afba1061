"""Grammars see the same token bytes as the text does, however the tokenizer is stored."""

import json

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_common.grammar_tokenizer import grammar_tokenizer
from kvrelay_proto.errors import RelayError
from tests.support.model_folders import write_sentencepiece_style

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def describe(folder, size, **tokenizer_config):
    (folder / "config.json").write_text(json.dumps({"vocab_size": size, "eos_token_id": 0}))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | tokenizer_config))


def byte_level_vocabulary():
    return {token: n for n, token in enumerate(["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa"])}


def vocab_and_merges(folder):
    (folder / "vocab.json").write_text(json.dumps(byte_level_vocabulary()))
    (folder / "merges.txt").write_text("#version: 0.2\nĠ a\n", "utf-8")
    describe(folder, 258, tokenizer_class="GPT2Tokenizer", unk_token="</s>", bos_token="</s>")


def tokens_added_by_the_config(folder):
    tokenizer = Tokenizer(models.BPE(byte_level_vocabulary(), [("Ġ", "a")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    added = {"0": {"content": "</s>", "special": True}, "258": {"content": "cab", "special": False}}
    describe(folder, 259, added_tokens_decoder=added)


def metaspace(folder):
    tokenizer = Tokenizer(models.Unigram([(each, -1.0) for each in ["</s>", "▁", "▁a", *LETTERS]], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    describe(folder, tokenizer.get_vocab_size())


def byte_fallback(folder):
    write_sentencepiece_style(folder, None)


@pytest.mark.parametrize("write", [vocab_and_merges, tokens_added_by_the_config, metaspace, byte_fallback])
def test_a_node_and_the_coordinator_agree_with_the_text(tmp_path, write):
    write(tmp_path)
    text = ModelTokenizer(tmp_path)
    end = text.eos_token_ids[0]
    on_node, on_coordinator = grammar_tokenizer(tmp_path, end), grammar_tokenizer(text.tokenizer_json(), end)
    assert on_node.vocab_size == on_coordinator.vocab_size
    for token in range(on_node.vocab_size):
        assert on_node.is_special_token(token) == on_coordinator.is_special_token(token)
        if not on_node.is_special_token(token) and text.token_bytes()[token] != b"\xff":
            assert on_node.decode_bytes([token]) == text.token_bytes()[token]

    matcher, written = LLMatcher(on_node, LLMatcher.grammar_from_regex("be a cab")), b""
    while not matcher.is_accepting():
        token = matcher.compute_logit_bias().rindex(200)
        assert matcher.consume_token(token)
        written += text.token_bytes()[token]
    assert written == b"be a cab"


@pytest.mark.parametrize("content", [None, "{"])
def test_an_unreadable_tokenizer_shows_no_path(tmp_path, content):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(RelayError, match="tokenizer cannot be read") as caught:
        grammar_tokenizer(tmp_path, 0)
    assert tmp_path.name not in caught.value.message
