"""More pairs to develop against. They share no program with `seen` or `retired`."""

from tests.corpus.studied import losses, networks, ports, pretrained, routines, training

SEED = "unseen"  # so that these stay the pairs on which earlier figures were measured
PROGRAMS = [
    program
    for module in (pretrained, networks, losses, routines, training, ports)
    for program in module.PROGRAMS
]
