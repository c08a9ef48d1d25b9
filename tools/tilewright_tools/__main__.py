import sys

from tilewright_tools.main import main

sys.exit(main())
