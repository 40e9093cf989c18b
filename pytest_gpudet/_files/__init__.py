"""Start every run of a program from the same files, and leave the disk as one run would.

`kernel.py` reports each change before it happens, `snapshot.py` keeps what was there, and
`guard.py` decides what to restore. `overwrites.py` does less, for the fresh processes of a test.
"""
