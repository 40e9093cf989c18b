"""Recurrent networks: `network` checks arguments, `stack` joins layers, `scan` runs one."""
