"""The half that is kept for measuring. It shares no program with the pairs that have been seen."""

from tests.corpus.unseen import losses, networks, ports, pretrained, routines, training

PROGRAMS = [
    program
    for module in (pretrained, networks, losses, routines, training, ports)
    for program in module.PROGRAMS
]
