"""From a model or a warp to a Program: frontend, passes, a back end, and an emitter. See docs/compiler.md."""
