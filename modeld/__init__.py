"""The robot side: the cameras, the constants of the models, and the frame loop."""

import sys
from pathlib import Path

# SCons finds the plugin in site_scons/ without it being installed, and so should the loop.
sys.path.append(str(Path(__file__).parent.parent / "site_scons"))
