"""`tw.generate`."""

import copy
import gc
import sys
import warnings
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

import tilewright as tw
import tiny
from tilewright.frontend.hugging_face.generation_config import read_settings
from tilewright_runtime.tasks.text.description import Description

QUESTION = [{"role": "user", "content": "why is the sky blue?"}]
SYSTEM = {"role": "system", "content": "be brief"}


def variant(llama, **changes):
    program = tw.load(llama.file)
    description = Description.from_attachments(program.attachments)
    program.attachments = replace(description, **changes).to_attachments()
    return program


def test_a_text_becomes_a_chat_and_gets_eagers_answer(llama):
    generation = tw.generate(llama.program, QUESTION[0]["content"], max_tokens=12, temperature=0)
    text = "".join(generation)
    prompt = llama.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert generation.prompt_tokens == prompt
    assert generation.tokens == llama.greedy(prompt, 12)
    assert text == llama.tokenizer.decode(generation.tokens, skip_special_tokens=True)
    assert (generation.stop_reason, generation.steps) == ("max_tokens", 11)


def test_the_kinds_of_prompt(llama):
    def tokens(prompt, program=llama.program, **options):
        return tw.generate(program, prompt, **options).prompt_tokens

    text = QUESTION[0]["content"]
    assert tokens(QUESTION) == tokens(text)
    assert tokens([SYSTEM, *QUESTION]) == tokens(text, system="be brief") != tokens(text)
    assert tokens(text, raw=True) == llama.tokenizer(text).input_ids
    assert tokens(text, variant(llama, chat_template=None)) == tokens(text, raw=True)
    assert tokens(np.array([5, 6])) == tokens((5, 6)) == [5, 6]


def with_config(llama, config):
    defaults, unfollowed = read_settings(config, has_tokenizer=True)
    assert not unfollowed
    return variant(llama, defaults=defaults)


@pytest.mark.parametrize(
    "stated",
    [
        {"repetition_penalty": 1.5, "max_new_tokens": 30},
        {"repetition_penalty": 0.5, "max_length": 12, "num_beams": 1, "use_cache": True},
        {"suppress_tokens": list(range(3, 300)), "min_new_tokens": 25, "max_new_tokens": 40},
        {"begin_suppress_tokens": list(range(318)), "min_length": 9, "max_length": 20},
        {"bad_words_ids": [[x] for x in range(319)], "max_new_tokens": 30},
        {"guidance_scale": 1.0, "token_healing": False, "penalty_alpha": 0.0, "max_length": 9},
        {"typical_p": 0.2, "eta_cutoff": 0.1, "top_p": 7, "max_length": 9},
    ],
)
@pytest.mark.filterwarnings("ignore::tilewright.TruncationWarning")
def test_the_checkpoints_settings_are_the_defaults(llama, stated):
    config, prompt = hf.GenerationConfig(do_sample=False, eos_token_id=2, **stated), [5, 6, 7]
    expected = llama.eager.generate(torch.tensor([prompt]), config)[0, len(prompt) :].tolist()
    program = with_config(llama, config)
    assert list(tw.generate(program, prompt).token_ids()) == [x for x in expected if x != 2]
    assert len(list(tw.generate(program, prompt, max_tokens=2).token_ids())) == 2


@pytest.mark.parametrize(
    "stated",
    [
        {"num_beams": 2},
        {"num_beams": 5, "length_penalty": 0.2, "eos_token_id": list(range(2, 40))},
        {"num_beams": 3, "early_stopping": "never", "eos_token_id": list(range(2, 60))},
        {"num_beams": 4, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
    ],
)
@pytest.mark.filterwarnings("ignore::tilewright.TruncationWarning")
def test_beams_find_the_tokens_of_transformers(llama, stated):
    stated = {"max_new_tokens": 20, "eos_token_id": [2]} | stated
    defaults, _ = read_settings(hf.GenerationConfig(**stated), has_tokenizer=True)
    program = variant(llama, defaults=defaults, end_tokens=stated["eos_token_id"])
    for prompt in tiny.prompts(1, 30):
        expected = tiny.beams_of(llama.eager, prompt, **stated)
        assert list(tw.generate(program, prompt).token_ids()) == expected


def test_a_stored_file_names_the_settings_that_it_was_compiled_without(llama):
    program = variant(llama, ignored={"top_p": 7, "guidance_scale": 3})
    with pytest.warns(tw.GenerationWarning, match="top_p=7, guidance_scale=3$"):
        generation = tw.generate(program, [5], max_tokens=3, temperature=0)
    assert list(generation.token_ids()) == llama.greedy([5], 3)


def test_an_unfollowed_setting_of_sampling_refuses_the_calls_that_sample(llama):
    program = with_config(llama, hf.GenerationConfig(do_sample=False, typical_p=0.2, top_k=-1))
    with pytest.raises(tw.UsageError, match=r"samples with top_k=-1, typical_p=0\.2, which"):
        tw.generate(program, [5], temperature=1)
    program = with_config(llama, hf.GenerationConfig(do_sample=False, top_k=-1))
    generation = tw.generate(program, [5], max_tokens=3, temperature=1, top_k=1)
    assert list(generation.token_ids()) == llama.greedy([5], 3)


def test_bad_words_never_ban_the_end_token(llama):
    config = hf.GenerationConfig(eos_token_id=2, bad_words_ids=[[x] for x in range(320)])
    generation = tw.generate(with_config(llama, config), [5])
    assert (list(generation.token_ids()), generation.stop_reason) == ([], "end")


def test_an_answer_that_is_cut_by_default_gets_a_notice(llama):
    with pytest.warns(tw.TruncationWarning, match="cut at the default of 256 tokens"):
        "".join(tw.generate(llama.program, [5], min_tokens=300))
    with pytest.warns(tw.TruncationWarning, match="1 of 2 answers were cut"):
        tw.generate_many(llama.program, [[5], {"prompt": [5], "max_tokens": 2}], min_tokens=300)
    with warnings.catch_warnings(action="error"):
        "".join(tw.generate(llama.program, [5], min_tokens=300, max_tokens=256))


def test_a_stop_text_ends_it_unless_it_comes_too_soon(llama):
    def run(**settings):
        generation = tw.generate(llama.program, "a", max_tokens=40, seed=0, **settings)
        return "".join(generation), generation.stop_reason, len(generation.tokens)

    whole, _, count = run()
    stop = next(x for x in whole[5:] if x.isascii() and whole.count(x) == 1)
    text, reason, fewer = run(stop=stop)
    assert (text, reason) == (whole.partition(stop)[0], "stop") and fewer < count
    whole, _, _ = run(min_tokens=40)
    assert run(stop=list(whole), min_tokens=40)[0] == whole


def test_variables_reach_the_template(llama):
    templates = {"chat_template": "{{ enable_thinking }}", "tool_template": "{{ tools | tojson }}"}
    program = variant(llama, **templates)
    for variables, text in [({"enable_thinking": False}, "False"), ({"tools": [{}]}, "[{}]")]:
        tokens = tw.generate(program, "a", template_variables=variables).prompt_tokens
        assert llama.tokenizer.decode(tokens) == text


def test_a_seed_repeats_the_samples(llama):
    def sampled(seed):
        return list(
            tw.generate(llama.program, [5], max_tokens=20, top_p=0.9, seed=seed).token_ids()
        )

    assert sampled(1) == sampled(1) != sampled(2)


def test_an_end_token_stops_it_and_is_not_shown(llama):
    assert Description.from_attachments(llama.program.attachments).end_tokens == [2]
    sampled = list(tw.generate(llama.program, [5], max_tokens=4, seed=0, temperature=2).token_ids())
    generation = tw.generate(variant(llama, end_tokens=sampled[3:]), [5], seed=0, temperature=2)
    assert list(generation.token_ids()) == sampled[:3]
    assert generation.stop_reason == "end"


def test_a_long_prompt_goes_in_chunks_and_the_context_ends_it(llama, monkeypatch):
    counts, call = [], llama.program["main"].call_flat
    monkeypatch.setattr(
        llama.program["main"], "call_flat", lambda x: counts.append(len(x[1])) or call(x)
    )
    prompt = torch.randint(3, 300, [llama.context - 2]).tolist()
    generation = tw.generate(llama.program, prompt, temperature=0)
    assert list(generation.token_ids()) == llama.greedy(prompt, 3)
    assert (counts, generation.stop_reason) == ([512, len(prompt) - 512, 1, 1], "context")


def test_a_later_generation_takes_the_cache_from_an_earlier_one(llama):
    first, second = (tw.generate(llama.program, [5], temperature=0).token_ids() for _ in range(2))
    assert next(first) == next(second)
    with pytest.raises(tw.UsageError, match="a later generation has taken over"):
        next(first)


def test_a_handler_cannot_generate_during_a_step_and_the_next_generation_recovers(
    llama, monkeypatch
):
    program, run = llama.program, llama.program._runner.run

    def tokens():
        return list(tw.generate(program, [5, 9], max_tokens=3, temperature=0).token_ids())

    with monkeypatch.context() as patch, pytest.raises(tw.UsageError, match="signal handler"):
        patch.setattr(program._runner, "run", lambda *arguments: (run(*arguments), tokens()))
        tokens()
    assert program.needs_reset
    assert tokens() == llama.greedy([5, 9], 3)


def test_generating_does_not_keep_the_program_alive(llama):
    program = copy.deepcopy(llama.program)
    assert list(tw.generate(program, [5], max_tokens=1, temperature=0).token_ids())
    watched = weakref.ref(program)
    del program
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize(
    ("prompt", "options", "reason"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        ([5] * 601, {}, "601 tokens, and the program's context holds 600"),
        ([5, 320], {}, "ids are 0 to 319, and the prompt has 320"),
        ([[5, 6]], {}, "expected a list of token ids, or of messages"),
        (b"bytes", {}, "expected a text"),
        ("\udcff", {}, "not valid Unicode"),
        (QUESTION, {"raw": True}, "messages need the chat template"),
        ("a", {"raw": True, "system": "b"}, "a system text needs the chat template"),
        ("a", {"raw": "false"}, "raw must be true or false"),
        ("a", {"system": 3}, "system must be a text"),
        ("a", {"target_language": "de"}, "no tokens for languages"),
        pytest.param("a" * 100_001, {}, "100,001 characters, .* at most 100,000", id="huge"),
        pytest.param([SYSTEM] * 9000, {}, "characters, .* at most 100,000", id="huge chat"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_p": 0}, "top-p must be"),
        ("a", {"top_p": 1.5}, "top-p must be"),
        ("a", {"seed": -1}, "seed must be"),
        ("a", {"max_tokens": 0}, "max_tokens must be"),
        ("a", {"min_tokens": -1}, "min_tokens must be"),
        ("a", {"top_k": 0.5}, "top_k must be"),
        ("a", {"min_p": 2}, "min-p must be"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty must be"),
        ("a", {"stop": ["a", ""]}, "stop must be"),
        ("a", {"template_variables": ["tools"]}, "must be a dict"),
        ("a", {"raw": True, "template_variables": {"a": 1}}, "a variable needs the chat template"),
    ],
)
def test_a_wrong_request_is_refused_at_once(llama, prompt, options, reason):
    with pytest.raises(tw.UsageError, match=reason):
        tw.generate(llama.program, prompt, **options)


def test_a_missing_extra_is_named(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(tw.Error, match=r"needs the package tokenizers.*\[generate\]"):
        tw.generate(tw.load(llama.file), "a")
