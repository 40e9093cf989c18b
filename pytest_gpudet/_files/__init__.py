"""Start every run of a program from the same files, and leave the disk as one run would.

`guard.py` is the way in. The modules that `watch.py` imports also run in the program's child
processes, so they use only the standard library.
"""
