// A window that slides over dense channel-last images with AXES spatial axes. The last comes first.
#pragma once
#include "common.cuh"

enum { MAX_AXES = 3 };

struct Slide {
    Divisor steps, taps, stride;
    int size, dilation, before, after;
};

#if AXES
// One place of the window.
struct Origin {
    int image, first[AXES];

    Origin() = default;

    // `place` counts the output's pixels, through all its images.
    __device__ Origin(const Slide *slides, int place, bool transposed = false) {
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) {
            const Slide &slide = slides[axis];
            int step = slide.steps.split(place);
            first[axis] =
                transposed ? step + slide.before : step * slide.stride.value - slide.before;
        }
        image = place;
    }

    // The input's pixel under a tap, counted through all its images, or -1 in the padding.
    __device__ int pixel(const Slide *slides, int tap, bool transposed = false) const {
        int pixel = 0, pitch = 1;
        bool inside = true;
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) {
            const Slide &slide = slides[axis];
            int reach = slide.taps.split(tap) * slide.dilation;
            int position = transposed ? first[axis] - reach : first[axis] + reach;
            if (transposed && position >= 0 && slide.stride.split(position) != 0)
                inside = false;
            inside &= position >= 0 && position < slide.size;
            pixel += inside ? position * pitch : 0;
            pitch *= slide.size;
        }
        return inside ? image * pitch + pixel : -1;
    }
};
#endif
