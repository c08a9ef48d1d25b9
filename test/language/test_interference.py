"""`generate` beside other threads, Ctrl-C and forks: the text is right, or there is an error."""

import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tiny import prompts

GREEDY = {"temperature": 0, "min_tokens": 99}


def tokens(program, prompt, count):
    return list(tw.generate(program, prompt, max_tokens=count, **GREEDY).token_ids())


@pytest.mark.parametrize("kind", ["call", "reset"])
def test_a_thread_that_calls_or_resets_the_program_changes_no_answer(llama, kind):
    program, is_done, (long, short, other) = tw.load(llama.file), False, prompts(530, 20, 20)
    expected = [tokens(program, each, 8) for each in (long, short)]

    def disturb():
        while not is_done:
            program.reset() if kind == "reset" else program(np.array([other]), np.arange(20))

    with ThreadPoolExecutor(1) as pool:
        disturbing, changes = pool.submit(disturb), program.changes
        try:
            while program.changes < changes + 500:
                assert [tokens(program, each, 8) for each in (long, short)] == expected
        finally:
            is_done = True
    disturbing.result()


def test_a_call_just_before_a_step_is_not_taken_for_that_step(llama, monkeypatch):
    """The stray call comes from the step's own thread, as a signal handler's would."""
    program, (prompt, other), steps = tw.load(llama.file), prompts(20, 20), itertools.count()

    def late(tensors, call=program["main"].call_flat):
        if next(steps) == 2:
            program(np.array([other]), np.arange(20))
        return call(tensors)

    expected = tokens(llama.program, prompt, 8)
    monkeypatch.setattr(program["main"], "call_flat", late)
    assert tokens(program, prompt, 8) == expected


def test_a_generation_through_another_handle_takes_the_cache_over(llama):
    program = tw.load(llama.file)
    first = tw.generate(program, [5, 6], **GREEDY).token_ids()
    next(first)
    assert tokens(program["main"], [7, 8], 5) == llama.greedy([7, 8], 5)
    with pytest.raises(tw.UsageError, match="a later generation has taken over"):
        next(first)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("as_text", [False, True])
def test_reading_on_after_ctrl_c_anywhere_gives_the_whole_answer_or_an_error(llama, as_text):
    """Python handles a signal as a function starts or as a call into C returns."""
    program, outcomes = tw.load(llama.file), set()

    def start():
        generation = tw.generate(program, [5, 6], max_tokens=3, stop="never", **GREEDY)
        return generation if as_text else generation.token_ids()

    expected = "".join(map(str, start()))
    for moment in itertools.count():
        reader, read, events = start(), [], itertools.count()

        def interrupt(frame, event, _argument, moment=moment, events=events):
            is_ours = "tilewright" in frame.f_globals["__name__"]
            if is_ours and event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            read.extend(reader)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(events) <= moment:
            break
        try:
            read.extend(reader)
            outcomes.add("".join(map(str, read)))
        except tw.RunError as error:
            outcomes.add(str(error))
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: "".join(map(str, start()))).result(60) == expected
    assert outcomes == {expected, "the generation was interrupted; start it again"}


def test_a_child_that_is_forked_during_a_step_generates(llama, monkeypatch):
    program, inside, may_end = tw.load(llama.file), threading.Event(), threading.Event()
    run, parent, expected = program._runner.run, os.getpid(), llama.greedy([5, 6], 4)

    def held(*arguments):
        if os.getpid() == parent:
            inside.set(), may_end.wait()
        return run(*arguments)

    monkeypatch.setattr(program._runner, "run", held)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(tokens, program, [5, 6], 4)
        inside.wait()
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                os._exit(tokens(program, [5, 6], 4) != expected)
            finally:
                os._exit(2)
        may_end.set()
        assert (os.waitpid(child, 0)[1], answer.result()) == (0, expected)
