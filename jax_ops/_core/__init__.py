"""What an op is, how a call of it is checked, and the primitive that stands for the call."""
