"""Several streams in a paged cache: `generate_many`, shared starts, drafts and narrow caches."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import tilewright as tw
import tiny
from support import exhaustive
from tilewright.frontend.hugging_face import decoder, decoder_checks
from tilewright.frontend.hugging_face.cache import StepCache
from tilewright_runtime.format.upgrade import upgrade
from tilewright_runtime.tasks.text.description import Description
from tilewright_runtime.tasks.text.drafts import Drafter
from tilewright_tools.main import main
from tiny import prompts

pytestmark = pytest.mark.slow

STREAMS = 3
GREEDY = {"temperature": 0, "min_tokens": 50}


@pytest.fixture(scope="module")
def file(llama, made_once):
    def fill(folder):
        flags = ["--context", str(llama.context), "--streams", str(STREAMS)]
        assert main(["compile", f"hf:{llama.folder}", *flags, "-o", f"{folder}/streams.vmfb"]) == 0

    return made_once("streams", fill) / "streams.vmfb"


@pytest.fixture
def program(file):
    return tw.load(file)


@pytest.fixture
def steps(program, monkeypatch):
    """Records each call's number of decode tokens, its prefill chunk's length, and its pages."""
    seen, call = [], program["main"].call_flat

    def watched(x):
        seen.append((len(x[0]), len(x[3]), {*x[2].flat, *x[5].flat}))
        return call(x)

    monkeypatch.setattr(program["main"], "call_flat", watched)
    return seen


def alone(llama, prompt, **options):
    return list(tw.generate(llama.program, prompt, **options).token_ids())


def test_each_stream_gets_what_it_would_alone(llama, program, steps, monkeypatch):
    monkeypatch.setattr(Drafter, "propose", lambda *_: [])  # which would add rows
    texts, limits = prompts(5, 1, 540, 40, 17, 260), [9, 3, 6, 12, 1, 7]
    requests = [{"prompt": x, "max_tokens": n} for x, n in zip(texts, limits, strict=True)]
    requests[3] |= {"temperature": 1, "top_k": 9, "seed": 4, "repetition_penalty": 1.3}
    answers = tw.generate_many(program, requests, **GREEDY)
    assert [x.tokens for x in answers] == [alone(llama, **GREEDY | each) for each in requests]
    assert "".join(answers[0]) == llama.tokenizer.decode(answers[0].tokens, True)
    assert max(decoding + bool(chunk) for decoding, chunk, _ in steps) == STREAMS
    assert any(decoding and chunk for decoding, chunk, _ in steps)
    assert sum(x + y for x, y, _ in steps) == sum(map(len, texts)) + sum(limits) - len(texts)


def test_a_wrong_prompt_fails_alone(llama, program):
    requests = [
        [5] * 601,
        [5, 6],
        {"prompt": [5], "top_p": 2},
        {"promt": [5]},
        {"prompt": [5], 1: 2},
    ]
    answers = tw.generate_many(program, requests, max_tokens=3, **GREEDY)
    assert [each.stop_reason for each in answers] == ["error", "max_tokens", *["error"] * 3]
    assert answers[1].tokens == llama.greedy([5, 6], 3)
    with pytest.raises(tw.UsageError, match="601 tokens"):
        "".join(answers[0])
    for wrong, options in [("a text", {}), ([[5]], {"top_p": 2}), ([[5]], {"topk": 2})]:
        with pytest.raises(tw.UsageError):
            tw.generate_many(program, wrong, **options)


def test_a_program_without_streams_takes_the_prompts_in_turn(llama):
    answers = tw.generate_many(llama.program, texts := prompts(4, 9), max_tokens=3, **GREEDY)
    assert [each.tokens for each in answers] == [llama.greedy(each, 3) for each in texts]


def test_the_pages_in_use_follow_the_tokens(program, steps):
    tw.generate_many(program, prompts(*[20] * 12), max_tokens=10, **GREEDY)
    assert set().union(*(pages for _, _, pages in steps)) == set(range(2 * STREAMS))


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_second_turn_feeds_only_what_is_new(llama, program, is_paged):
    program = program if is_paged else tw.load(llama.file)
    first, more = prompts(70, 9)
    (answer,) = tw.generate_many(program, [first], max_tokens=5, **GREEDY)
    prompt = first + answer.tokens + more
    (second,) = tw.generate_many(program, [prompt], max_tokens=5, **GREEDY)
    assert (second.reused_tokens, second.tokens) == (74, llama.greedy(prompt, 5))


def test_streams_share_a_common_start(llama, program):
    start, *ends = prompts(50, 3, 20, 8, 1)
    answers = tw.generate_many(program, [start + x for x in ends], max_tokens=4, **GREEDY)
    assert [each.tokens for each in answers] == [llama.greedy(start + x, 4) for x in ends]
    assert [each.reused_tokens for each in answers] == [0, 48, 48, 49]  # the last continues a table


def test_a_call_or_a_reset_in_between_is_noticed(llama):
    program, (prompt, other) = tw.load(llama.file), prompts(30, 30)
    for disturb in (int, program.reset, lambda: program(np.array([other]), np.arange(30))):
        disturb()
        (answer,) = tw.generate_many(program, [prompt], max_tokens=3, **GREEDY)
        assert (answer.reused_tokens, answer.tokens) == (0, llama.greedy(prompt, 3))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.2, "seed": 1}])
def test_drafts_change_no_token(llama, program, options):
    settings = {"max_tokens": 120, "min_tokens": 120, "repetition_penalty": 0.5} | options
    (answer,) = tw.generate_many(program, [[5, 6, 7] * 4], **settings)
    assert answer.tokens == alone(llama, [5, 6, 7] * 4, **settings)
    assert answer.guessed_tokens > 20 and answer.steps == 119 - answer.guessed_tokens


def test_drafts_stop_at_the_end_of_the_context(llama, program):
    prompt = [5, 6, 7] * 195
    (answer,) = tw.generate_many(program, [prompt], repetition_penalty=0.5, **GREEDY)
    assert (answer.stop_reason, len(answer.tokens)) == ("context", llama.context + 1 - len(prompt))


def test_generations_may_be_read_in_turn_or_from_threads(llama, program, steps):
    def start(prompt):
        return tw.generate(program, prompt, max_tokens=8, **GREEDY).token_ids()

    texts = prompts(4, 30, 7, 19, 2)
    expected = [alone(llama, each, max_tokens=8, **GREEDY) for each in texts]
    for count in (STREAMS, len(texts)):
        rows = zip(*map(start, texts[:count]), strict=True)
        assert list(map(list, zip(*rows, strict=True))) == expected[:count]
        assert count > STREAMS or len(steps) < 8 * count / 2 + count
    with ThreadPoolExecutor(len(texts)) as pool:
        assert list(pool.map(lambda x: list(start(x)), texts)) == expected


def test_beams_share_steps_and_pages_with_other_requests(llama, program, steps):
    texts, widths = prompts(40, 7, 70), [2, 1, STREAMS + 1]
    requests = [{"prompt": x, "beams": n} for x, n in zip(texts, widths, strict=True)]
    answers = tw.generate_many(program, requests, max_tokens=20, temperature=0)
    assert [each.tokens for each in answers] == [
        tiny.beams_of(llama.eager, x, num_beams=n, max_new_tokens=20)
        for x, n in zip(texts, widths, strict=True)
    ]
    assert answers[0].steps < 30 and max(decoding for decoding, _, _ in steps) >= STREAMS


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_file_that_names_no_calling_convention_is_upgraded(llama, program, is_paged):
    program = program if is_paged else tw.load(llama.file)
    files, manifest = dict(program.attachments), json.loads(program.manifest.to_json())
    language = json.loads(files["language.json"]) | ({} if is_paged else {"paging": None})
    del language["convention_name"]
    files["language.json"] = json.dumps(language).encode()
    upgrade(manifest | {"format_version": 9}, files, [])
    assert Description.from_attachments(files) == Description.from_attachments(program.attachments)


def test_a_copy_goes_on_without_its_original(llama, program):
    (prompt,) = prompts(40)
    tw.generate_many(program, [prompt], max_tokens=2)
    (answer,) = tw.generate_many(copy.deepcopy(program), [prompt], max_tokens=3, **GREEDY)
    assert answer.tokens == llama.greedy(prompt, 3)


def test_the_keys_of_a_single_token_are_read_in_place_and_in_parts(program):
    names = [each.name.split("_", 3)[-1] for each in program.manifest.dispatches]
    assert [x for x in names if "attention" in x or "DxDx16" in x] == [
        "attention_Dx1x256x16_f32",
        "attention_4xDxDx16_f32",
    ]
    assert not program.manifest.copied_state


def test_the_verb_answers_a_file_in_order(llama, file, tmp_path, capsys):
    lines = ['"the sky"', "", '{"id": "é", "prompt": [5, 6], "max_tokens": 2}', "no JSON"]
    lines += [json.dumps([5] * 601), '{"messages": [{"role": "user", "content": "the sky"}]}']
    (source := tmp_path / "prompts.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    output, flags = tmp_path / "answers.jsonl", ["--temperature=0", "--max-tokens=4"]
    assert main(["generate", str(file), "--prompts", str(source), "-o", str(output), *flags]) == 1
    results = list(map(json.loads, output.read_text("utf-8").splitlines()))
    assert [(x["line"], "error" in x) for x in results] == [
        *((1, False), (3, False), (4, True), (5, True), (6, False))
    ]
    text = "".join(tw.generate(llama.program, "the sky", temperature=0, max_tokens=4))
    assert results[0]["text"] == results[4]["text"] == text
    assert (results[1]["id"], results[1]["tokens"]) == ("é", 2)
    assert "prompts.jsonl:5: the prompt has 601 tokens" in capsys.readouterr().err
    assert main(["generate", str(file), f"--prompts={source}", f"-o={output}", "--top-p=2"]) == 2
    assert len(output.read_text("utf-8").splitlines()) == len(results)


def test_a_chat_keeps_its_cache_from_turn_to_turn(llama, tmp_path, monkeypatch, capsys):
    (typed := tmp_path / "typed").write_text("the sky\r\n\r\nwhy\r\n/CLEAR\r\nthe sky", "utf-8-sig")
    monkeypatch.setattr("sys.stdin", typed.open())
    assert main(["generate", str(llama.file), "--chat", "--temperature=0", "--max-tokens=3"]) == 0

    def answer(*texts):
        roles = ["user", "assistant", "user"]
        messages = [{"role": x, "content": y} for x, y in zip(roles, texts, strict=False)]
        return "".join(tw.generate(llama.program, messages, temperature=0, max_tokens=3))

    printed, first = capsys.readouterr(), answer("the sky")
    assert printed.out == f"{first}\n{answer('the sky', first, 'why')}\n{first}\n"
    assert ["cached" in each for each in printed.err.splitlines()] == [False, True, True]


@pytest.mark.parametrize(
    ("cache", "streams", "options", "tolerance"),
    [
        ("int8", 2, {}, 0.02),
        *exhaustive(
            ("f16", 1, {"target": "x86-64-v3"}, 0.002),
            ("int8", None, {}, 0.02),
            ("f16", 2, {"precision": "bf16"}, 0.05),
            ("f16", 2, {"precision": "int8", "calibration": ["the sky is blue " * 9]}, 0.2),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::tilewright.PrecisionWarning")
def test_a_narrow_cache_is_never_widened_whole(llama, cache, streams, options, tolerance):
    program = tw.compile(f"hf:{llama.folder}", context=304, streams=streams, cache=cache, **options)
    tiny.assert_cache_stays_narrow(program, llama.eager, cache, tolerance)


SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_hidden_layers": 2, "num_local_experts": 2, "max_position_embeddings": 256}
# Its second layer has no rotary positions, and scales the queries by a position of its own making.
LLAMA_4 = EXPERTS | {"no_rope_layers": [1, 0], "intermediate_size_mlp": 64, "attn_scale": 1.0}
LLAMA_4 |= {"floor_scale": 64, "attention_chunk_size": 64}
GPT_OSS = EXPERTS | {"num_hidden_layers": 1, "sliding_window": 20, "num_experts_per_tok": 1}
OTHERS = [
    ("llama4_text", LLAMA_4),
    ("gemma3_text", SLIDING | {"sliding_window": 20}),
    ("gemma2", SLIDING | {"sliding_window": 20, "attn_logit_softcapping": 1.0}),
    ("mistral", {"sliding_window": 20}),
    ("gpt2", {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 2048}),
    ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
]


@pytest.mark.parametrize(("family", "settings"), OTHERS)
def test_the_sequences_of_an_architecture_leave_each_other_alone(family, settings):
    """The check compares a paged cache with the model's own in eager PyTorch, or else raises."""
    observed = decoder_checks.observe_causal(family, model := tiny.model(family, **settings))
    window = settings.get("sliding_window") or settings.get("attention_chunk_size", 0)
    assert max(decoder_checks.check_paging(family, model, observed, 256)) == window


def assert_greedy(answer, eager):
    assert len(answer.tokens) == 20, answer.error
    logits = eager(torch.tensor([answer.prompt_tokens + answer.tokens[:-1]])).logits[0, -20:]
    logits[:, 2] = -torch.inf
    assert answer.tokens == logits.argmax(1).tolist()


def test_a_model_that_takes_one_position_for_all_rows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(StepCache, "get_seq_length", lambda self, *_: self._offset[0])
    tiny.model("llama4_text", **LLAMA_4).save_pretrained(tmp_path)
    with pytest.raises(tw.CompileError, match="they would change each other's logits"):
        tw.compile(f"hf:{tmp_path}", streams=2)


def test_a_model_that_looks_behind_its_window_is_refused(tmp_path, monkeypatch):
    for module in (decoder, decoder_checks):
        monkeypatch.setattr(module, "window_of", lambda _: 20)
    tiny.model("mistral", sliding_window=40).save_pretrained(tmp_path)
    with pytest.raises(tw.CompileError, match="they would change each other's logits"):
        tw.compile(f"hf:{tmp_path}", streams=2)


def test_a_trace_that_excludes_some_steps_is_refused(program):
    paging = Description.from_attachments(program.attachments).paging
    with pytest.raises(tw.CompileError, match="the program needs singles > 0"):
        decoder_checks.check_guards(
            "it", replace(program.signature, guards=["singles > 0"]), paging
        )


def test_a_step_that_fails_ends_only_the_prompt_that_causes_it(llama, program, monkeypatch):
    def refusing(tensors, call=program["main"].call_flat):
        if 319 in tensors[3]:
            raise tw.RunError("a guard has failed")
        return call(tensors)

    monkeypatch.setattr(program["main"], "call_flat", refusing)
    first, bad, last = tw.generate_many(
        program, [[5, 6], [319] * 3, [7, 8]], max_tokens=6, **GREEDY
    )
    assert str(bad.error) == "a guard has failed"
    assert (first.tokens, last.tokens) == (llama.greedy([5, 6], 6), llama.greedy([7, 8], 6))
    with pytest.raises(tw.RunError, match="a guard has failed"):
        list(kept := tw.generate(program, [319] * 3))
    (later,) = tw.generate_many(program, [[5, 6]], max_tokens=6, **GREEDY)
    assert (later.tokens, kept.stop_reason) == (first.tokens, "error")


def test_generations_through_two_handles_share_the_cache(llama, program):
    def tokens(handle, prompt):
        return list(tw.generate(handle, prompt, max_tokens=30, **GREEDY).token_ids())

    texts, handles = prompts(40, 30, 20, 25), [program, program["main"]] * 2
    with ThreadPoolExecutor(len(texts)) as pool:
        assert list(pool.map(tokens, handles, texts)) == [tokens(llama.program, x) for x in texts]


@pytest.mark.parametrize(("family", "settings"), [("gpt_oss", GPT_OSS), *exhaustive(*OTHERS)])
def test_an_architecture_matches_eager_and_keeps_only_its_window(tmp_path, family, settings):
    tiny.model(family, **settings).save_pretrained(tmp_path)
    program, eager = tw.compile(f"hf:{tmp_path}", context=2048, streams=2), tiny.eager(tmp_path)
    slots = [each.shape[2] for each in program.signature.state]
    windowed = 640 if "sliding_window" in settings else 736 if family == "llama4_text" else 4096
    assert min(slots) == windowed
    assert not program.manifest.copied_state
    long, short, more = prompts(1300, 30, 5)
    answers = tw.generate_many(program, [long, short, long[:700]], max_tokens=20, **GREEDY)
    turn = long[:700] + answers[2].tokens + more
    answers += tw.generate_many(program, [turn], max_tokens=20, **GREEDY)
    assert answers[3].reused_tokens == 719
    answers += tw.generate_many(program, prompts(5, 150, 70, 1, 33), max_tokens=20, **GREEDY)
    for each in answers:
        assert_greedy(each, eager)
    found = tw.generate(program, long[:50], beams=2, max_tokens=40).token_ids()
    assert list(found) == tiny.beams_of(eager, long[:50], num_beams=2, max_new_tokens=40)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"streams": 0}, "streams must be from 1 to 256"),
        ({"streams": 2.0}, "streams must be from 1 to 256"),
        ({"cache": "f8"}, "cache must be one of f32, f16, int8"),
        ({"streams": 2}, "streams sizes the cache of an hf: source"),
    ],
)
def test_a_wrong_option_is_refused(options, reason):
    with pytest.raises(tw.UsageError, match=reason):
        tw.compile(torch.neg, (torch.ones(1),), **options)
