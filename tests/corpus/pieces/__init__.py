"""One model against itself with its data cut another way, in bfloat16.

The side that has `v.is_cut` uses a cache, pads, packs, accumulates, chunks or recomputes. A comment
such as `owner/name#1` names the public report that a fault was rebuilt from.
"""

from tests.corpus.pieces import decoder, serving, training

PROGRAMS = [*serving.PROGRAMS, *decoder.PROGRAMS, *training.PROGRAMS]
