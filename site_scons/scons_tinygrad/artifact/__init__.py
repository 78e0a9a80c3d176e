"""Our file formats. Standard library only, so that the SCons side and the robot share them."""
