data {
  int n;
  array[n] int county;  // Counted from 0.
  vector[n] floor, y;
}
transformed data {
  array[n] int group;
  for (i in 1:n) group[i] = county[i] + 1;
  matrix[n, 1] x = to_matrix(floor);
}
parameters {
  real mu;
  real<lower=0> tau, sigma;
  vector[1] beta;
  vector[85] z;
}
model {
  mu ~ normal(0, 10);
  tau ~ std_normal();
  sigma ~ std_normal();
  beta ~ normal(0, 10);
  z ~ std_normal();
  y ~ normal_id_glm(x, (mu + tau * z)[group], beta, sigma);
}
