"""Further data that is cut another way. It is kept for measuring, so do not develop against it."""

from tests.corpus.unseen_pieces import inference, training

PROGRAMS = [*inference.PROGRAMS, *training.PROGRAMS]
