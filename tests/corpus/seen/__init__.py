"""The half of the corpus that the comparison is developed against."""

from tests.corpus.seen import kernels, language, networks, ports

PROGRAMS = [*language.PROGRAMS, *networks.PROGRAMS, *kernels.PROGRAMS, *ports.PROGRAMS]
