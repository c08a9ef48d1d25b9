"""What `tw.compile` takes, and what it refuses."""

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from support import DYNAMIC, assert_like_eager, compile_and_check, dispatches, generators
from tilewright_runtime.format.artifact import Artifact
from together import compiled, example

slow = pytest.mark.slow


def mlp():
    return nn.Sequential(nn.Linear(37, 64), nn.GELU(), nn.Linear(64, 19, bias=False)).eval()


def assert_same(program, model, *args):
    torch.testing.assert_close(program(*args), model(*args).detach(), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_module_with_a_named_dynamic_dimension():
    model, rows = mlp(), torch.export.Dim("rows", max=100)
    program = tw.compile(model, (torch.empty(4, 37),), dynamic_shapes=({0: rows},))
    assert str(program.signature) == "(input: f32[rows,37]) -> (f32[rows,19])"
    assert generators(program) == ["tilewright"] * 2
    for count in (1, 5, 100):
        assert_same(program, model, torch.randn(count, 37))
    with pytest.raises(tw.ArgumentError, match="is 101, but must be between 0 and 100"):
        program(torch.randn(101, 37))


@slow
def test_exported_program_and_its_file(tmp_path):
    model = nn.Sequential(nn.Linear(37, 4), nn.GELU()).eval()
    exported = torch.export.export(model, (torch.empty(4, 37),), dynamic_shapes=({0: DYNAMIC},))
    torch.export.save(exported, tmp_path / "layer.pt2")
    for source in (exported, tmp_path / "layer.pt2", exported.run_decompositions()):
        program = tw.compile(source)
        assert_same(program, model, torch.randn(9, 37))
        assert generators(program) == ["tilewright"]
    assert_same(exported.module(), model, torch.randn(9, 37))


@slow
def test_weights_stay_out_of_the_ir_and_are_stored_packed(tmp_path):
    layer = nn.Linear(512, 1024, bias=False).half()
    program = tw.compile(layer, (torch.empty(8, 512).half(),), dump_dir=tmp_path)
    for stage in ("import", "tiling"):
        assert next(tmp_path.glob(f"*-{stage}.mlir")).stat().st_size < 10_000
    program.save(tmp_path / "layer.vmfb")
    (weight,) = Artifact(tmp_path / "layer.vmfb").manifest.weights
    assert (weight.type, weight.bytes) == ("tensor<64x512x16x1xf16>", layer.weight.nbytes)
    assert (tmp_path / "layer.vmfb").stat().st_size < 1.1 * layer.weight.nbytes


@slow
def test_a_weight_that_is_used_twice_is_stored_once(tmp_path):
    layer = nn.Linear(64, 64, bias=False)
    model = nn.Sequential(layer, nn.ReLU(), layer)
    program = tw.compile(model, (torch.empty(8, 64),))
    assert_same(program, model, torch.randn(8, 64))
    program.save(tmp_path / "tied.vmfb")
    assert len(Artifact(tmp_path / "tied.vmfb").manifest.weights) == 1


@compiled(lambda: example(lambda a, b: torch.relu(a @ b) @ b, (8, 16), (16, 16)))
def test_kernels_that_differ_only_in_their_code_stay_apart(case):
    case.check()


@slow
def test_equal_models_give_equal_files_that_keep_the_weights_of_compile_time(tmp_path):
    model, x = mlp(), torch.randn(4, 37)
    for name in "ab":
        (program := tw.compile(model, (x,))).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    expected = model(x).detach()
    nn.init.zeros_(model[0].weight)
    torch.testing.assert_close(program(x), expected)


def test_nested_arguments_keywords_and_constants():
    def model(pair, scale, *, extra):
        y = pair[0] @ pair[1] * scale
        return {"y": y, "rest": [y + extra["bias"], None, 3]}

    args = [torch.randn(5, 7), torch.randn(7, 9)], 2.0
    kwargs = {"extra": {"bias": torch.randn(9)}}
    program = tw.compile(model, args, kwargs)
    result, expected = program(*args, **kwargs), model(*args, **kwargs)
    torch.testing.assert_close(result, expected)
    with pytest.raises(tw.ArgumentError, match=r"args\[1\] was fixed to 2.0"):
        program(args[0], 3.0, **kwargs)


@slow
def test_other_operators_go_through_iree_with_a_reason():
    def model(a, b):
        return (a @ b).double().fmod(0.5)

    a, b = (torch.randint(-9, 10, shape) / 8 for shape in [(5, 7), (7, 9)])  # summed exactly
    ours, theirs = dispatches(compile_and_check(model, a, b))
    assert (ours.generator, ours.reason) == ("tilewright", None)
    assert theirs.generator == "iree"
    assert "loops" in theirs.reason
    assert ours.source == theirs.source == f"test_sources.py:{model.__code__.co_firstlineno + 1}"


@slow
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), (2, 9, 32)),
        (
            lambda: nn.Sequential(
                nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
            ),
            (2, 3, 8, 8),
        ),
        (lambda: nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 1), nn.Sigmoid()), (7, 32)),
    ],
)
@pytest.mark.parametrize("dynamic", [None, ({0: DYNAMIC},)])
@compiled(lambda build, shape, dynamic: example(build().eval(), shape, dynamic=dynamic))
def test_layers_that_need_no_kernel_of_irees(build, shape, dynamic, case):
    assert_same(case.program, case.entry.model, *case.entry.args)
    assert set(generators(case.program)) == {"tilewright"}


@slow
def test_a_program_without_kernels():
    compile_and_check(lambda x: x, torch.randn(3))


MATMUL = """
func.func @accumulate(%a: tensor<?x?xf32>, %b: tensor<?x24xf16>, %c: tensor<?x24xf32>)
    -> tensor<?x24xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x24xf16>) outs(%c : tensor<?x24xf32>)
      -> tensor<?x24xf32>
  return %y : tensor<?x24xf32>
}
"""


@pytest.mark.slow
def test_linalg_source(tmp_path):
    (tmp_path / "matmul.mlir").write_text(MATMUL)
    program = tw.compile(tmp_path / "matmul.mlir")
    a, b, c = torch.randn(5, 7), torch.randn(7, 24).half(), torch.randn(5, 24)
    assert_like_eager(program, lambda a, b, c: c + a @ b.to(a.dtype), a, b, c)
    assert [each.name for each in dispatches(program)] == [
        "accumulate_dispatch_1_mmt4d_Dx24xD_f32f16"
    ]
    with pytest.raises(
        tw.ArgumentError, match=r"dimension 0 of argument 1 .* is 6, but must equal"
    ):
        program(a, b[:6], c)


WEIGHTS = np.arange(-30, 30, dtype=np.float32).reshape(3, 20)
DENSE = f"dense<{WEIGHTS.tolist()}>"


def constant_matmul(path, element, load, declaration=""):
    blob = f"0x04000000{WEIGHTS.tobytes().hex()}"
    path.write_text(f"""
    {declaration}
    func.func @main(%a: tensor<2x3xf32>) -> tensor<2x20xf32> {{
      %w = {load} : tensor<3x20x{element}>
      %zeros = arith.constant dense<0.0> : tensor<2x20xf32>
      %y = linalg.matmul ins(%a, %w : tensor<2x3xf32>, tensor<3x20x{element}>)
          outs(%zeros : tensor<2x20xf32>) -> tensor<2x20xf32>
      return %y : tensor<2x20xf32>
    }}
    {{-# dialect_resources: {{ builtin: {{ blob: "{blob}" }} }} #-}}""")
    return path


@pytest.mark.parametrize(
    "form",
    [
        ("f32", f"arith.constant {DENSE}"),
        ("bf16", f"arith.constant {DENSE}"),
        ("f32", "arith.constant dense_resource<blob>"),
        ("f16", "util.global.load @w$0", f"util.global private @w$0 = {DENSE} : tensor<3x20xf16>"),
    ],
)
def test_constants_in_linalg_source_are_packed(tmp_path, form):
    program = tw.compile(constant_matmul(tmp_path / "constant.mlir", *form))
    np.testing.assert_array_equal(program(np.eye(2, 3, dtype=np.float32)), WEIGHTS[:2])
    assert "packed at compile time" in dispatches(program)[0].layouts[1]


def test_elided_constants_are_refused(tmp_path):
    path = constant_matmul(tmp_path / "a.mlir", "f32", "arith.constant dense_resource<__elided__>")
    with pytest.raises(tw.CompileError, match="holds no values for dense_resource<__elided__>"):
        tw.compile(path)


def branches_on_data(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "args", "options", "error", "message"),
    [
        (torch.relu, torch.ones(2), {}, tw.UsageError, r"write \(x,\)"),
        (42, (), {}, tw.UsageError, "expected a function"),
        (branches_on_data, (), {}, tw.UsageError, "missing a required argument: 'x'"),
        ("absent.pt2", (), {}, tw.UsageError, "no such file: absent.pt2"),
        (torch.relu, (torch.ones(2),), {"target": "znver"}, tw.UsageError, "did you mean 'znver"),
        (torch.relu, (torch.ones(2),), {"precision": "int3"}, tw.UsageError, "precision='int3'"),
        (torch.relu, (torch.ones(2),), {"threads": 0}, tw.UsageError, "threads must be a positive"),
        (torch.relu, (torch.ones(2),), {"print_ir_after": "x"}, tw.UsageError, "unknown pass 'x'"),
        (
            branches_on_data,
            (torch.ones(2),),
            {},
            tw.CompileError,
            r"test_sources.py:\d+: torch.export",
        ),
        (torch.mm, (torch.ones(2, 3), torch.ones(4, 5)), {}, tw.CompileError, "reduction dim"),
        (torch.clone, (torch.ones(2).to(torch.float8_e4m3fnuz),), {}, tw.CompileError, "e4m3fnuz"),
        (
            lambda x: torch.linalg.svdvals(x),
            (torch.eye(3),),
            {},
            tw.CompileError,
            r"test_sources.py:\d+: the operator aten.linalg_svdvals",
        ),
    ],
)
def test_refusal_names_the_cause(model, args, options, error, message):
    with pytest.raises(error, match=message) as raised:
        tw.compile(model, args, **options)
    assert len(str(raised.value)) < 700
