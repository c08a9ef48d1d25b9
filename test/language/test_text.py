"""Tokenizers and chat templates, against `transformers`."""

from dataclasses import replace

import numpy as np
import pytest
import transformers as hf

import tilewright as tw
import tiny
from tilewright_runtime.tasks.text import chat
from tilewright_runtime.tasks.text.codec import Codec
from tilewright_runtime.tasks.text.description import Description

MESSAGES = [
    {"role": "system", "content": " Be <brief> & clear. "},
    {"role": "user", "content": "Où est le café?", "name": None},
    {"role": "assistant", "content": "a b"},
]
DIALECT = """\
{% set seen = namespace(count=0) %}
{% for message in messages %}
  {% if loop.first %}{{ message | tojson }}{% continue %}{% endif %}
  {% set seen.count = seen.count + 1 %}
  {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
{% endfor %}
{{ seen.count }} {{ tools is none }} {{ strftime_now('%Y') | length }}{{ pad_token }}
"""
KINDS = [tiny.byte_level_tokenizer, tiny.sentence_piece_tokenizer]


def codec_of(tokenizer, **settings):
    stored = tokenizer.backend_tokenizer.to_str().encode()
    made = Description(64, [], tokenizer.special_tokens_map, tokenizer.chat_template, stored)
    return Codec(Description.from_attachments(replace(made, **settings).to_attachments()))


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("template", [tiny.TEMPLATE, DIALECT], ids=["plain", "dialect"])
def test_a_prompt_has_the_tokens_that_transformers_gives_it(make, template):
    tokenizer = make(template)
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
    assert codec_of(tokenizer).encode_chat(MESSAGES) == expected
    assert codec_of(tokenizer).encode("a café") == tokenizer("a café").input_ids


@pytest.mark.slow
def test_smollm2_is_prompted_as_transformers_would():
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"cannot download SmolLM2's tokenizer: {error}")
    for messages in (MESSAGES, MESSAGES[1:2]):
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert codec_of(tokenizer).encode_chat(messages) == expected


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (tiny.TEMPLATE, "unknown role robot"),
        ("{% if %}", "template fails"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "has no chat template"),
    ],
)
def test_a_template_that_fails_says_why(template, reason):
    with pytest.raises(tw.UsageError, match=reason):
        codec_of(tiny.byte_level_tokenizer(template)).encode_chat([{"role": "robot"}])


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "2 s"),
        ("{% for a in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "more than .* characters"),
        ("{{ 'a'.ljust(10**10) | length }}", "MiB of memory"),
        ("{{ dict.update(messages[0], role='x') }}", "unsafe"),
        ("{{ dict['clear'](messages[0]) }}", "unsafe"),
        ("{% set ns = namespace() %}{% set ns.__html__ = range %}", "unsafe"),
        ("{{ cycler | tojson(default=range) }}", "unsafe"),
    ],
)
def test_a_template_has_limits_and_the_next_one_still_runs(template, reason):
    with pytest.raises(tw.UsageError, match=reason):
        chat.render(template, [{"role": "user"}], {})
    assert chat.render("{{ dict(a=1) }}{{ dict.fromkeys('b') }}", [], {}) == "{'a': 1}{'b': None}"


def test_a_template_gets_plain_data_and_not_the_callers_objects():
    message = {"role": np.str_("user"), "image": np.ones(3), "n": np.int8(2), "reasoning": "hm"}
    template = "{% set m = messages[0] %}{{ m.role }} {{ m.image }} {{ m.n + 1 }} {{ m.thinking }}"
    assert chat.render(template, [message], {}) == "user <ndarray> 3 hm"
    with pytest.raises(tw.UsageError, match="give the JSON schema"):
        chat.render(template, [message], {"tools": [len]})


def pieces_of(codec, tokens, after=(), stop=()):
    stream, pieces = codec.stream(after, stop), []
    for token in tokens:
        if not stream.has_stopped:
            stream.add(token)
            pieces.append(stream.take())
    return [*pieces, stream.take(is_last=True)]


@pytest.mark.parametrize(
    ("stop", "text"),
    [(["b c"], "ab a"), (["日本", "a日"], "ab ab c"), (["本x"], "ab ab ca日本"), (["c", "b"], "a")],
)
def test_a_stop_text_may_span_tokens_and_none_of_it_is_shown(stop, text):
    codec = codec_of(tiny.byte_level_tokenizer())
    assert "".join(pieces_of(codec, codec.encode("ab ab ca日本"), stop=stop)) == text


def test_a_stop_text_counts_in_a_token_that_ends_inside_a_character():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens([split := ".\xe4\xb8"])  # a full stop, and two bytes of three
    codec = codec_of(tokenizer)
    stream = codec.stream(stop=["."])
    for token in (*codec.encode("yes"), tokenizer.convert_tokens_to_ids(split)):
        stream.add(token)
    assert (stream.has_stopped, stream.take(is_last=True)) == (True, "yes")


def test_spaces_are_cleaned_up_across_tokens_as_transformers_does():
    tokenizer, random = tiny.byte_level_tokenizer(), np.random.default_rng(0)
    codec = codec_of(tokenizer, cleans_spaces=True)
    for _ in range(500):
        text = "".join(random.choice([*"   ''.,?!ntmsa", "ve", "re"], 12))
        tokens, expected = codec.encode(text), tokenizer.clean_up_tokenization(text)
        assert "".join(pieces_of(codec, tokens)) == codec.decode(tokens) == expected


@pytest.mark.parametrize("make", KINDS)
def test_text_streams_in_whole_characters_and_keeps_its_spaces(make):
    codec = codec_of(make())
    prompt, tokens = codec.encode("a"), codec.encode("a b  café 🙂日本 a</s> b")
    pieces = pieces_of(codec, tokens[len(prompt) :], after=prompt)
    assert "".join(pieces) == " b  café 🙂日本 a b"
    assert {"é", "🙂", "日", "本"} <= set(pieces)


@pytest.mark.parametrize("make", KINDS)
def test_a_stream_finishes_the_last_character_of_its_prompt(make):
    codec = codec_of(make())
    tokens = codec.encode("a日 b")
    assert "".join(pieces_of(codec, tokens[4:], after=tokens[:4])) == "日 b"


@pytest.mark.parametrize("make", KINDS)
def test_an_unfinished_character_ends_the_stream_with_a_mark(make):
    codec = codec_of(make())
    assert "".join(pieces_of(codec, codec.encode("aé")[:-1])) == "a\N{REPLACEMENT CHARACTER}"
