data {
  int n;
  matrix[n, 25] x;
  array[n] int y;
}
parameters {
  vector[25] beta;
}
model {
  beta ~ std_normal();
  y ~ bernoulli_logit_glm(x, 0, beta);
}
