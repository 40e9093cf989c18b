"""Pairs that are kept for measuring, so do not read them or develop against them."""

from tests.corpus.unseen import losses, networks, ports, pretrained, routines, training

SEED = "unseen-3"
PROGRAMS = [
    program
    for module in (pretrained, networks, losses, routines, training, ports)
    for program in module.PROGRAMS
]
