// Three posteriors of programs/posteriors.py, with their gradients derived by hand. Each density
// takes NumPyro's unconstrained parameters in the order of their names, writes the gradient of the
// potential energy, and returns that energy less a constant. REAL is float or double.
#include <cmath>
#include <vector>

using T = REAL;

namespace {

template <class Density>
void leapfrog(int size, int steps, T* q, T* p, T* energies, Density density) {
  std::vector<T> g(size);
  for (int step = 0; step < steps; ++step) {
    energies[step] = density(q, g.data());
    for (int k = 0; k < size; ++k) {
      p[k] -= T(1e-4) * g[k];
      q[k] += T(1e-4) * p[k];
    }
  }
}

}  // namespace

// x has the shape [blocks][size][kBlock], so both products read a block while it is in the first
// cache. The rows that fill the last block are zero, and add a constant.
extern "C" void logistic(int size, int steps, T* q, T* p, T* energies, int blocks, const T* x,
                         const T* y) {
  constexpr int kBlock = 128;
  leapfrog(size, steps, q, p, energies, [=](const T* __restrict beta, T* __restrict g) {
    T energy = 0;
    for (int j = 0; j < size; ++j) {
      energy += beta[j] * beta[j] / 2;
      g[j] = beta[j];
    }
    for (int b = 0; b < blocks; ++b) {
      const T *columns = x + b * size * kBlock, *seen = y + b * kBlock;
      alignas(64) T logit[kBlock] = {}, error[kBlock];
      for (int j = 0; j < size; ++j) {
        for (int i = 0; i < kBlock; ++i) logit[i] += columns[j * kBlock + i] * beta[j];
      }
#pragma omp simd reduction(+ : energy)
      for (int i = 0; i < kBlock; ++i) {
        const T z = logit[i], e = std::exp(-std::abs(z));
        energy += std::fmax(z, T(0)) + std::log(1 + e) - seen[i] * z;
        error[i] = (z > 0 ? 1 : e) / (1 + e) - seen[i];
      }
      for (int j = 0; j < size; ++j) {
        T sum = 0;
        for (int i = 0; i < kBlock; ++i) sum += columns[j * kBlock + i] * error[i];
        g[j] += sum;
      }
    }
    return energy;
  });
}

// The houses are sorted by county, and those of county c begin at starts[c].
extern "C" void radon(int size, int steps, T* q, T* p, T* energies, const int* starts,
                      const T* floor, const T* y) {
  const int counties = size - 4, n = starts[counties];
  leapfrog(size, steps, q, p, energies, [=](const T* __restrict q, T* __restrict g) {
    const T beta = q[0], mu = q[1], sigma = std::exp(q[2]), tau = std::exp(q[3]), *z = q + 4;
    const T precision = 1 / (sigma * sigma);
    T squares = 0, by_floor = 0, total = 0, by_z = 0, prior = 0;
    for (int c = 0; c < counties; ++c) {
      const T alpha = mu + tau * z[c];
      T sum = 0;
      for (int i = starts[c]; i < starts[c + 1]; ++i) {
        const T error = alpha + beta * floor[i] - y[i];
        sum += error;
        squares += error * error;
        by_floor += error * floor[i];
      }
      g[4 + c] = z[c] + precision * tau * sum;
      total += sum;
      by_z += sum * z[c];
      prior += z[c] * z[c];
    }
    g[0] = beta / 100 + precision * by_floor;
    g[1] = mu / 100 + precision * total;
    g[2] = sigma * sigma - precision * squares + (n - 1);
    g[3] = tau * tau + precision * tau * by_z - 1;
    prior += (beta * beta + mu * mu) / 100 + sigma * sigma + tau * tau;
    return (prior + precision * squares) / 2 + (n - 1) * q[2] - q[3];
  });
}

extern "C" void mixture(int size, int steps, T* q, T* p, T* energies, int n, const T* y) {
  leapfrog(size, steps, q, p, energies, [=](const T* __restrict q, T* __restrict g) {
    const T gap = std::exp(q[1]), mu0 = q[0], mu1 = mu0 + gap, w = 1 / (1 + std::exp(-q[4]));
    const T sigma0 = std::exp(q[2]), sigma1 = std::exp(q[3]);
    const T log_w0 = std::log(w), log_w1 = std::log(1 - w);
    const T inverse0 = 1 / sigma0, inverse1 = 1 / sigma1;
    const T level0 = log_w0 - q[2], level1 = log_w1 - q[3];
    // The likelihood's logarithm, and the moments of each component's share of the points.
    T likelihood = 0, count0 = 0, first0 = 0, first1 = 0, second0 = 0, second1 = 0;
    for (int i = 0; i < n; ++i) {
      const T z0 = (y[i] - mu0) * inverse0, z1 = (y[i] - mu1) * inverse1;
      const T a = level0 - z0 * z0 / 2, b = level1 - z1 * z1 / 2, e = std::exp(-std::abs(a - b));
      const T share0 = (a > b ? 1 : e) / (1 + e), share1 = 1 - share0;
      likelihood += std::fmax(a, b) + std::log(1 + e);
      count0 += share0;
      first0 += share0 * z0;
      first1 += share1 * z1;
      second0 += share0 * z0 * z0;
      second1 += share1 * z1 * z1;
    }
    g[0] = q[0] / 4 - first0 * inverse0 - first1 * inverse1;
    g[1] = q[1] / 4 - first1 * inverse1 * gap;
    g[2] = sigma0 * sigma0 / 4 - 1 + count0 - second0;
    g[3] = sigma1 * sigma1 / 4 - 1 + (n - count0) - second1;
    g[4] = (n + 10) * w - 5 - count0;
    const T prior = (q[0] * q[0] + q[1] * q[1] + sigma0 * sigma0 + sigma1 * sigma1) / 8;
    return prior - q[2] - q[3] - 5 * (log_w0 + log_w1) - likelihood;
  });
}
