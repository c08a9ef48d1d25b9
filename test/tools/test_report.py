"""`report`, as headless Chromium shows it."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tilewright_tools.verbs import report

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror='window.broken=1'>&amp;"
MODEL = f"""\
import torch
from torch import nn

class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({{"<b>bold": nn.Linear(64, 96), "next": nn.Linear(96, 8)}})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)  # {MARKUP}
            x = x.relu()
        return x.softmax(-1)
"""
# Runs after the page's own script, and leaves what its body returns in the title.
DRIVER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const click = (node) => node.dispatchEvent(new MouseEvent("click", { bubbles: true }));
const press = (text) => (click(all("button").find((x) => x.textContent === text)), shown());
const shown = () => all("#code > div").map((x) => x.textContent).join("\\n");
drawn.then(() => { BODY }).catch((error) => ({ error: error.stack }))
  .then((found) => { document.title = JSON.stringify(found); });
</script></body>"""


@pytest.fixture(scope="session")
def browse(tmp_path_factory):
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if (chromium := next(found, None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = [chromium, "--headless", "--no-first-run", *(f"--disable-{x}" for x in quiet)]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    command += [f"--user-data-dir={tmp_path_factory.mktemp('chromium')}", "--window-size=1400,1200"]

    def run(page, body):
        driven = Path("driven.html").resolve()
        driven.write_text(Path(page).read_text().replace("</body>", DRIVER.replace("BODY", body)))
        flags = ["--virtual-time-budget=60000", "--dump-dom", driven.as_uri()]
        dom = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=120).stdout
        seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
        assert "error" not in seen, seen["error"]
        return seen

    return run


def test_a_click_on_a_line_shows_its_ir_its_diffs_and_its_assembly(tilewright, browse):
    Path("odd.py").write_text(MODEL)
    tilewright("report odd.py:Odd --input f32[rows,64]=50x64xf32 --seconds 0.05 -o odd.html")
    page = Path("odd.html").read_text()
    assert not re.search(r"(src|href)=|url\(|@import", page) and "default-src 'none'" in page
    seen = browse(
        "odd.html",
        """
        const line = (number) => click(byId("source").children[number - 1]), seen = {};
        seen.marked = all("#source .marked i").map((x) => x.textContent);
        line(11);
        seen.source = all("#source .chosen")[0].textContent;
        seen.modules = all("#module option").map((x) => x.textContent);
        const stages = all("#stages button").map((x) => x.textContent);
        for (const stage of stages) seen[stage] = press(stage);
        press("tiling");
        seen.packing = press("pack-weights");
        seen.narrowing = press("narrow-images");
        line(12);
        seen.fused = press("assembly");
        const marks = ["#timeline rect.dispatch", "#roofline circle", "#memory path"];
        seen.marks = marks.map((x) => all(x).length);
        click(all("#timeline rect.dispatch").at(-1));
        seen.last = all("#source .chosen i")[0].textContent;
        const chart = () => all("#timeline svg")[0], ticks = () => chart().textContent;
        const before = ticks();
        for (const [kind, clientX] of [["pointerdown", 400], ["pointerup", 500]]) {
          chart().dispatchEvent(new PointerEvent(kind, { clientX }));
        }
        seen.zooms = ticks() !== before;
        seen.injected = all("img").length + (window.broken ?? 0);
        return { ...seen, text: document.body.innerText };
        """,
    )
    assert seen["marked"] == ["11", "12", "13"]
    assert MARKUP in seen["source"] and not seen["injected"]
    assert seen["modules"] == ["layers.<b>bold", "layers.next"]
    assert "torch." in seen["import"] and "linalg.generic" in seen["linalg"]
    assert "linalg.mmt4d" in seen["tiling"] and "maximumf" not in seen["tiling"]
    assert "util.func private" in seen["dispatch"] and "vector.fma" in seen["kernels"]
    assert re.search(r"^- .*linalg\.pack", seen["packing"], re.MULTILINE)
    assert re.search(r"^\+ .*\.packed", seen["packing"], re.MULTILINE)
    assert "leaves the line's operations as they are" in seen["narrowing"]
    assert re.search("vfmadd|fmla", seen["assembly"]) and "mmt4d_Dx96x64" in seen["fused"]
    assert seen["marks"] == [3, 3, 2] and seen["last"] == "13" and seen["zooms"]
    assert "rows = 50" in seen["text"] and "Most to gain: Odd_dispatch" in seen["text"]
    assert "NaN" not in seen["text"] and "undefined" not in seen["text"]


def test_a_program_for_another_machine_has_its_code_and_no_times(tilewright, browse):
    line = "report {root}/test/gpu/matrix-units.mlir --target hip:gfx1100 -o page.html"
    assert "no times" in tilewright(line).err
    seen = browse(
        "page.html",
        """click(all("#source .marked").find((x) => x.textContent.includes("%x = linalg.matmul")));
        return { assembly: press("assembly"), text: document.body.innerText };""",
    )
    assert "v_wmma" in seen["assembly"]
    assert "There are no times" in seen["text"] and "Roofline" not in seen["text"]


def test_a_file_that_a_location_merely_names_is_not_embedded(tilewright):
    for name in ("private.txt", "private.py"):
        Path(name).write_text("confidential")
    Path("model.mlir").write_text(f"""
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {{
      %y = arith.addf %x, %x : tensor<4xf32> loc("private.txt":1:1)
      %z = arith.mulf %y, %x : tensor<4xf32> loc("{Path.cwd()}/private.py":1:1)
      %w = arith.subf %z, %x : tensor<4xf32>
      return %w : tensor<4xf32>
    }}""")
    with mock.patch.object(report, "render", wraps=report.render) as render:
        tilewright("report model.mlir --seconds 0.01 -o page.html")
    files = render.call_args.args[0]["files"]
    assert len(files) == 3 and [Path(x).name for x in files if files[x]] == ["model.mlir"]
