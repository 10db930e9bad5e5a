"""What the suites of `jo.kernel` share: the functions, their peers, and how they are raced."""
