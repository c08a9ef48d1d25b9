"""`--ray local`, in a network namespace that has nothing but loopback."""

import ipaddress
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from checkpoints import texts

pytestmark = pytest.mark.slow
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "-"]
TRACED = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
# One text kills every worker that takes it, and another kills only the first.
SCRIPT = """
import os, sys
from tilewright_runtime.command import embed
from tilewright_tools.main import main

def work(prompt, program, lines, own=embed._embed, mark=os.path.abspath("died once")):
    texts = [text for _, text in lines]
    if "poison" in texts:
        os._exit(1)
    if "mishap" in texts and not os.path.exists(mark):
        open(mark, "w").close()
        os._exit(1)
    return own(prompt, program, lines)

embed._embed, embed._LINES_AT_ONCE = work, 8
sys.exit(main(sys.argv[1:]))
"""


def test_a_local_run_stays_on_the_machine_and_outlives_its_workers(bert, tmp_path):
    if not all(map(shutil.which, ("unshare", "ip", "strace"))):
        pytest.skip("unshare, ip or strace is missing")
    if (probe := subprocess.run([*ISOLATED, *TRACED, "true"], capture_output=True)).returncode:
        pytest.skip(f"cannot trace in a network namespace: {probe.stderr.decode()}")
    given = texts(200)
    given[30], given[150] = "mishap", "poison"
    (tmp_path / "texts.txt").write_text("\n".join(given))
    words = ["embed", bert.file, "texts.txt", "-o", "v.npy", "--ray", "local"]
    command = [*ISOLATED, *TRACED, "-o", "calls", sys.executable, "-c", SCRIPT, *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)

    assert done.returncode == 1 and (tmp_path / "died once").exists(), done.stderr
    assert re.findall(r"(\S+) has a row of NaNs: its Ray worker died", done.stderr) == [
        "texts.txt:151"
    ]
    expected = tw.embed(bert.program, given)
    expected[150] = np.nan
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), expected, atol=1e-5)

    calls = (tmp_path / "calls").read_text()
    tried = re.findall(r'(?:connect|send\w+)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)
    addresses = {ipaddress.ip_address(each.removeprefix("::ffff:")) for each in tried}
    assert addresses and all(each.is_loopback for each in addresses), addresses
    assert "htons(53)" not in calls  # a name server may listen on loopback, and pass a query on
