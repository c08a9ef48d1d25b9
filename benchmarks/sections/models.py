"""Hugging Face models in f32, beside eager PyTorch, Inductor, ONNX Runtime and OpenVINO."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

import model_peers
import tilewright as tw
import zoo
from built_files import Files
from contests import Contest, exact_contest
from harness import Engine
from model_peers import Job
from peers import Call
from results import OURS

_DYNAMIC = "dynamic minilm"
_DYNAMIC_SIZES = [(1, 16), (8, 200)]

CASES = ("minilm", "distilbert", "vit", "whisper", "resnet50", "convnext", _DYNAMIC)


def contests(case: str, files: Files) -> Iterator[Contest]:
    if case == _DYNAMIC:
        yield from _dynamic_contests(files)
        return
    model = zoo.load(case)
    program, job = files.program(case, partial(_compile, model)), Job(model, files)
    setups = {**model_peers.pytorch_setups(job), **model_peers.runtime_setups(job)}
    yield _contest(model.title, model, program, model_peers.working(job, setups))


def _dynamic_contests(files: Files) -> Iterator[Contest]:
    """Races one build for every batch size and length against the peers' builds of that kind."""
    # Export would take a size of 1 for a static one.
    traced = replace(zoo.load("minilm"), inputs=zoo.tokens(2, 128))
    job = Job(traced, files, dynamic_axes=(0, 1))
    shapes = [dict.fromkeys(job.dynamic_axes, torch.export.Dim.DYNAMIC)] * 2
    program = files.program(_DYNAMIC, partial(_compile, traced, shapes))
    calls = model_peers.working(job, model_peers.runtime_setups(job))
    for batch, length in _DYNAMIC_SIZES:
        model = replace(traced, inputs=zoo.tokens(batch, length))
        yield _contest(f"{model.title}, dynamic, {batch}x{length}", model, program, calls)


def _compile(model: zoo.Model, dynamic_shapes: object = None) -> tw.Program:
    return tw.compile(model.module, model.inputs.args, model.inputs.kwargs, dynamic_shapes)


def _contest(
    title: str, model: zoo.Model, program: tw.Program, calls: Mapping[str, Call]
) -> Contest:
    args, kwargs = model.inputs.args, model.inputs.kwargs
    engines: dict[str, Engine] = {OURS: lambda: program(*args, **kwargs)[0]}
    engines |= {name: partial(call, *model.inputs.tensors) for name, call in calls.items()}
    return exact_contest(title, engines, lambda: model.module(*args, **kwargs)[0])
