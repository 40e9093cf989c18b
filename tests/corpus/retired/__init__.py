"""More pairs to develop against. They were kept for measuring until they had been read."""

from tests.corpus import seen
from tests.corpus.retired import kernels, language, networks, ports

SEED = "unseen"  # so that these stay the pairs on which earlier figures were measured
PROGRAMS = [*language.PROGRAMS, *networks.PROGRAMS, *kernels.PROGRAMS, *ports.PROGRAMS]
PROGRAMS += seen.PROGRAMS
