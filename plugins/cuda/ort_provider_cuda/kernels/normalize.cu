// Gives dense rows unit variance and, if `centered`, zero mean. Any pointer but x and y may be
// null.
#include "rows.cuh"

struct Params {
    const T *x, *scale, *bias;
    T *y;
    Real *mean, *inverse_deviation;
    Real epsilon;
    int rows, columns, centered;
};

extern "C" __global__ void __launch_bounds__(THREADS) normalize(Params p) {
    unsigned row = team_row();
    if (row >= p.rows)
        return;
    const T *x = p.x + row * p.columns;
    Real mean = 0;
    if (p.centered) {
        FOR_MY_COLUMNS(column, p.columns) mean += Real(x[column]);
        mean = across<Sum, TEAM>(mean) / p.columns;
    }
    // A second pass, since a variance from squares alone cancels when the mean is large. It also
    // measures what rounding took from the mean.
    Real drift = 0, squares = 0;
    FOR_MY_COLUMNS(column, p.columns) {
        Real deviation = Real(x[column]) - mean;
        drift += deviation;
        squares += deviation * deviation;
    }
    drift = p.centered ? across<Sum, TEAM>(drift) / p.columns : 0;
    Real variance = larger(across<Sum, TEAM>(squares) / p.columns - drift * drift, Real(0));
    Real inverse = 1 / sqrt(variance + p.epsilon);

    FOR_MY_COLUMNS(column, p.columns) {
        Real value = (Real(x[column]) - mean - drift) * inverse;
        value *= p.scale ? Real(p.scale[column]) : 1;
        p.y[row * p.columns + column] = T(p.bias ? value + Real(p.bias[column]) : value);
    }
    if (p.mean && threadIdx.x % TEAM == 0) {
        p.mean[row] = mean + drift;
        p.inverse_deviation[row] = inverse;
    }
}
