// Solves Kepler's equation, M = E - e sin E, and returns sin E and cos E. kepler.py adds the
// derivative.
#include <jax_ops/op.h>

struct Kepler {
  template <class T>
  JO_FN void operator()(jo::In<T> mean_anomaly, jo::In<T> ecc, jo::Out<T> sin,
                        jo::Out<T> cos) const {
    const double e = *ecc, two_pi = 6.283185307179586;
    JO_CHECK(!(e < 0 || e >= 1), "ecc must lie in [0, 1)", ", but is ", e);
    const double m = *mean_anomaly - two_pi * jo::round(*mean_anomaly / two_pi);
    // Newton's method converges from this start for every eccentricity.
    double anomaly = m + 0.85 * e * jo::sign(m), step = 1;
    for (int i = 0; i < 100 && jo::abs(step) > 1e-13; ++i) {
      step = (anomaly - e * jo::sin(anomaly) - m) / (1 - e * jo::cos(anomaly));
      anomaly -= step;
    }
    *sin = jo::sin(anomaly);
    *cos = jo::cos(anomaly);
  }
};

JO_LIBRARY(m) { m.op("kepler(mean_anomaly: T, ecc: T) -> (sin: T, cos: T)").each(Kepler{}); }
