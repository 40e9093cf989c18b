"""The half that is kept for measuring: the seen programs at new seeds, and others of its own."""

from tests.corpus import seen
from tests.corpus.unseen import kernels, language, networks, ports

PROGRAMS = [*language.PROGRAMS, *networks.PROGRAMS, *kernels.PROGRAMS, *ports.PROGRAMS]
PROGRAMS += seen.PROGRAMS
