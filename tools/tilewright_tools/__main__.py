import sys

from tilewright_tools.main import command

sys.exit(command())
