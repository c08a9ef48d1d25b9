"""Runs scripts in processes of their own, without paying for the interpreter's start each time.

A server imports what all the scripts need, and forks for each. The child ends as any process does.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

_SERVER = """
import json, os, signal, sys
for request in sys.stdin:
    if not (child := os.fork()):
        break
    print(os.waitpid(child, 0)[1], flush=True)
else:
    sys.exit()
script, environment = json.loads(request)
for descriptor, name in ((1, "stdout"), (2, "stderr")):
    os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), descriptor)
os.environ.update(environment)
signal.alarm(120)
exec(script)
"""


@contextmanager
def forking_server(prelude, folder, **environment):
    """Yields a function that runs a script in `folder` after the prelude, and returns its output.

    The script must succeed and write no error. The function's keywords add to its environment.
    """
    command = [sys.executable, "-c", prelude + _SERVER]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    settings = {"cwd": folder, "env": os.environ | environment, "text": True}
    with subprocess.Popen(command, **pipes, **settings) as server:

        def run(script, **added):
            print(json.dumps([script, added]), file=server.stdin, flush=True)
            status, errors = int(server.stdout.readline()), (folder / "stderr").read_text()
            assert (status, errors) == (0, ""), errors
            return (folder / "stdout").read_text()

        yield run
