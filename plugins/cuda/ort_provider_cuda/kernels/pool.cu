// MaxPool or AveragePool, one thread to each output element.
#include "window.cuh"

enum { THREADS = 256 };

struct Params {
    const T *x;
    T *y;
    Number initial;
    int count, taps, average, counts_padding;
    Divisor channels;
    Slide slides[MAX_AXES];
};

// How many of the window's taps an average counts. What ceil_mode adds is never among them.
__device__ int counted_taps(const Params &p, const Origin &origin) {
    int count = 1;
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
        const Slide &slide = p.slides[axis];
        int low = p.counts_padding ? -slide.before : 0;
        int high = slide.size + (p.counts_padding ? slide.after : 0), inside = 0;
        for (int tap = 0; tap < slide.taps.value; tap++) {
            int position = origin.first[axis] + tap * slide.dilation;
            inside += position >= low && position < high;
        }
        count *= larger(inside, 1);
    }
    return count;
}

extern "C" __global__ void __launch_bounds__(THREADS) pool(Params p) {
    int element = element_index(p.count), place = element;
    if (element < 0)
        return;
    int channel = p.channels.split(place);
    Origin origin(p.slides, place);
    Number result = p.initial;
    for (int tap = 0; tap < p.taps; tap++) {
        int pixel = origin.pixel(p.slides, tap);
        if (pixel < 0)
            continue;
        Number value = p.x[pixel * p.channels.value + channel];
        result = p.average ? result + value : larger(result, value);
    }
    p.y[element] = T(p.average ? result / counted_taps(p, origin) : result);
}
