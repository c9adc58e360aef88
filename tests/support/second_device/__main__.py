"""`python -m second_device script.py [arguments]` runs the script on the device."""

import runpy
import sys
from pathlib import Path

from . import enter

del sys.argv[0]
# As for any script. The working folder may be the checkout, whose package would hide a wheel's.
sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
enter()
runpy.run_path(sys.argv[0], run_name="__main__")
