"""Peers from outside JAX: plain C++, MuJoCo's C and CmdStan."""
