// Windows that move over images. A thread makes one element of a result, so that no two add to the
// same place. Each pair is for height and width.

struct WindowSpec {
    i64 size[2], stride[2], padding[2], dilation[2], positions[2];
    i64 shape[4], strides[4];  // Of the images: [batch, channels, height, width].
};

// A pixel of a channel of an image, or a position of the window there.
struct Place {
    i64 image, channel, at[2];
};

// The i-th place, in row-major order, of channels that are `extent` high and wide.
HELPER Place place_of(const WindowSpec& spec, i64 i, const i64* extent) {
    const i64 plane = i / (extent[0] * extent[1]);
    return {plane / spec.shape[1], plane % spec.shape[1], {i / extent[1] % extent[0], i % extent[1]}};
}

HELPER i64 taps_of(const WindowSpec& spec) { return spec.size[0] * spec.size[1]; }
HELPER i64 positions_of(const WindowSpec& spec) { return spec.positions[0] * spec.positions[1]; }

// How far a tap of the window lies from the window's position times its stride.
HELPER i64 reach(const WindowSpec& spec, i64 tap, int axis) {
    return (axis == 0 ? tap / spec.size[1] : tap % spec.size[1]) * spec.dilation[axis] - spec.padding[axis];
}

// Where in the images a tap of the window at `position` reads, or -1 in the padding.
HELPER i64 pixel_under(const WindowSpec& spec, const Place& position, i64 tap) {
    i64 offset = position.image * spec.strides[0] + position.channel * spec.strides[1];
    for (int axis = 0; axis < 2; ++axis) {
        const i64 pixel = position.at[axis] * spec.stride[axis] + reach(spec, tap, axis);
        if (pixel < 0 || pixel >= spec.shape[2 + axis]) return -1;
        offset += pixel * spec.strides[2 + axis];
    }
    return offset;
}

// Finds the position at which a tap of the window reads `pixel`, if there is one.
HELPER bool position_over(const WindowSpec& spec, const Place& pixel, i64 tap, Place& position) {
    position = pixel;
    for (int axis = 0; axis < 2; ++axis) {
        const i64 moved = pixel.at[axis] - reach(spec, tap, axis);
        position.at[axis] = moved / spec.stride[axis];
        if (moved < 0 || moved % spec.stride[axis] != 0 || position.at[axis] >= spec.positions[axis]) return false;
    }
    return true;
}

HELPER i64 number_of(const WindowSpec& spec, const Place& position) {
    return position.at[0] * spec.positions[1] + position.at[1];
}

// Patches have a row for each tap in each channel, and a column for each position in each image.
KERNEL dltop_unfold(float* patches, const float* images, WindowSpec spec) {
    const i64 taps = taps_of(spec), positions = positions_of(spec), columns = spec.shape[0] * positions;
    EACH_ELEMENT(i, spec.shape[1] * taps * columns) {
        const i64 row = i / columns, number = i % positions;
        const Place position = {i % columns / positions, row / taps, {number / spec.positions[1], number % spec.positions[1]}};
        const i64 pixel = pixel_under(spec, position, row % taps);
        patches[i] = pixel < 0 ? 0.0f : images[pixel];
    }
}

// Sums patches back into row-major images.
KERNEL dltop_fold(float* images, const float* patches, WindowSpec spec) {
    const i64 taps = taps_of(spec), positions = positions_of(spec);
    EACH_ELEMENT(i, spec.shape[0] * spec.shape[1] * spec.shape[2] * spec.shape[3]) {
        const Place pixel = place_of(spec, i, spec.shape + 2);
        Place position;
        float total = 0.0f;
        for (i64 tap = 0; tap < taps; ++tap) {
            const i64 row = pixel.channel * taps + tap;
            if (position_over(spec, pixel, tap, position))
                total += patches[(row * spec.shape[0] + pixel.image) * positions + number_of(spec, position)];
        }
        images[i] = total;
    }
}

// The tap that reads the first maximal pixel, or a NaN. It is -1 if all read the padding.
HELPER i64 largest_tap(const WindowSpec& spec, const Place& position, const float* images, float& largest) {
    i64 best = -1;
    largest = NEGATIVE_INFINITY;
    for (i64 tap = 0; tap < taps_of(spec); ++tap) {
        const i64 pixel = pixel_under(spec, position, tap);
        if (pixel >= 0 && (best < 0 || images[pixel] > largest || images[pixel] != images[pixel])) {
            best = tap;
            largest = images[pixel];
        }
    }
    return best;
}

KERNEL dltop_pool(float* output, Walk<1> places, const float* images, WindowSpec spec, i64 takes_max) {
    EACH_ELEMENT(i, places.elements) {
        const Place position = place_of(spec, i, spec.positions);
        float result = 0.0f;
        if (takes_max) {
            largest_tap(spec, position, images, result);
        } else {
            for (i64 tap = 0; tap < taps_of(spec); ++tap) {
                const i64 pixel = pixel_under(spec, position, tap);
                if (pixel >= 0) result += images[pixel];
            }
            result /= (float)taps_of(spec);
        }
        i64 at[1];
        locate(places, i, at);
        output[at[0]] = result;
    }
}

// `grads` and `gradient` are row-major.
KERNEL dltop_pool_backward(float* grads, const float* gradient, const float* images, WindowSpec spec, i64 takes_max) {
    const i64 pixels = spec.shape[2] * spec.shape[3];
    EACH_ELEMENT(i, spec.shape[0] * spec.shape[1] * pixels) {
        const Place pixel = place_of(spec, i, spec.shape + 2);
        Place position;
        float total = 0.0f, largest;
        for (i64 tap = 0; tap < taps_of(spec); ++tap) {
            if (!position_over(spec, pixel, tap, position)) continue;
            const float term = gradient[i / pixels * positions_of(spec) + number_of(spec, position)];
            if (!takes_max) total += term / (float)taps_of(spec);
            else if (largest_tap(spec, position, images, largest) == tap) total += term;
        }
        grads[i] = total;
    }
}
