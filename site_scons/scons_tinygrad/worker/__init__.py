"""One process per job. `python -m scons_tinygrad.worker` is started by the SCons side, never by users."""
