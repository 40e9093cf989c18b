"""Recurrent networks.

`network` has the public classes, `call` checks one call, `stack` joins the layers and directions,
and `scan` runs one of them.
"""
