"""The returns of the presets for Brax, which needs a set-up of its own: `make bench-brax`."""

from functools import partial

from harness import main
from scaling import presets

if __name__ == "__main__":
    case = partial(presets, envs=["brax/hopper", "brax/halfcheetah"], count=2)
    main("brax", __doc__, {"presets": case})
