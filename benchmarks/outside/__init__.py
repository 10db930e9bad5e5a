"""Peers from outside JAX, for `suites/outside_peers.py`: plain C++, MuJoCo's C and CmdStan."""
