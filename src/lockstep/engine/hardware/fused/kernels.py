"""The loops, in Numba. A kernel does the work of one image or part, and `team.py` deals those to the threads.

A tensor is a flat array in channels-last order. Arithmetic is fp32, on a *block* of sixteen channels. If the channels
are no multiple of that, the last block overlaps the one before, and only its lanes from `fresh` on are new. Each sum
is taken by one thread in a fixed order, so a kernel always gives the same bits.

`affine` holds a norm's means, scales and biases, one after the other. The mean is subtracted first, or a large one
would cancel the digits of every sum.
"""

from typing import Any

import numpy as np

from lockstep.engine.hardware.fused.lanes import LANES, exp, fill, fma, lane_numbers, load, prefetch, store, where_less
from lockstep.engine.hardware.fused.team import Activations, Floats, Rows, Shape, inlined, kernel

IDENTITY, RELU, RELU6, HARDSWISH, SILU, GELU = range(6)
_TILE = 16  # pixels whose sums stay in registers
_COLUMNS = 4  # of a convolution's row that share each load of a weight

Vector = Any  # one value for each lane


@inlined
def add_to(array: Floats, index: int, value: Vector, fresh: int) -> None:
    old = load(array, index)
    store(array, index, where_less(lane_numbers(), fresh, old, old + value))


@inlined
def find_block(start: int, channels: int) -> tuple[int, int]:
    """Its first channel, and its first lane that no earlier block had."""
    block = min(start, channels - LANES)
    return block, start - block


@inlined
def load_affine(affine: Floats, channels: int, block: int) -> tuple[Vector, Vector, Vector]:
    return load(affine, block), load(affine, channels + block), load(affine, 2 * channels + block)


@inlined
def allocate(vectors: int) -> Floats:
    """Zeros that start on a cache line."""
    raw = np.zeros((vectors + 1) * LANES, np.float32)
    return raw[(-np.intp(raw.ctypes.data) % 64) // 4 :]


@inlined
def activate(z: Vector, kind: int) -> tuple[Vector, Vector]:
    """The value and the slope. A NaN gives a NaN."""
    if kind == SILU:
        share = 1.0 / (1.0 + exp(0.0 - z))
        value = z * share
        return value, (value - value * share) + share
    if kind == IDENTITY:
        return z, fill(1.0)
    if kind == RELU:
        return where_less(z, 0.0, 0.0, z), where_less(0.0, z, 1.0, 0.0)
    if kind == RELU6:
        slope = where_less(0.0, z, where_less(z, 6.0, 1.0, 0.0), 0.0)
        return where_less(z, 0.0, 0.0, where_less(6.0, z, 6.0, z)), slope
    if kind == HARDSWISH:
        share = where_less(-3.0, z, where_less(z, 3.0, fma(z, 1 / 6, 0.5), 1.0), 0.0)
        return z * share, where_less(-3.0, z, where_less(z, 3.0, fma(z, 1 / 3, 0.5), 1.0), 0.0)
    # GELU, by the normal distribution's tail in Abramowitz and Stegun, 26.2.17, which is good to 8e-8.
    density = 0.3989422804 * exp(-0.5 * z * z)
    t = 1.0 / fma(where_less(z, 0.0, 0.0 - z, z), 0.2316419, 1.0)
    series = fma(fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.319381530)
    tail = density * t * series
    share = where_less(z, 0.0, tail, 1.0 - tail)
    return z * share, fma(z, density, share)


# BatchNorm. An image's *moments* are a value of each channel, and the sums of the differences from it and of their
# squares. `sums` of a backward pass are those of the gradient, and of its products with the centred input.


@kernel
def take_moments(image: int, x: Activations, pixels: int, channels: int, moments: Rows) -> None:
    own, origin = moments[image], image * pixels * channels
    for first in range(0, pixels, _TILE):
        for start in range(0, channels, LANES):
            block, fresh = find_block(start, channels)
            pivot, total, squares = load(x, origin + block), fill(0), fill(0)
            for pixel in range(first, min(first + _TILE, pixels)):
                prefetch(x, origin + (pixel + _TILE) * channels + block)
                difference = load(x, origin + pixel * channels + block) - pivot
                total, squares = total + difference, fma(difference, difference, squares)
            store(own, block, pivot)
            add_to(own, channels + block, total, fresh)
            add_to(own, 2 * channels + block, squares, fresh)


@kernel
def pool_moments(_: int, moments: Rows, pixels: int, mean: Floats, variance: Floats) -> None:
    """Of the batch, in float64."""
    images, channels = len(moments), len(mean)
    totals, squares = np.zeros(channels), np.zeros(channels)
    for own in moments:
        for c in range(channels):
            shift = np.float64(own[c]) - moments[0, c]
            totals[c] += own[channels + c] + pixels * shift
            squares[c] += own[2 * channels + c] + shift * (2 * own[channels + c] + pixels * shift)
    for c in range(channels):
        shift = totals[c] / (images * pixels)
        mean[c] = moments[0, c] + shift
        variance[c] = abs(squares[c] / (images * pixels) - shift * shift)  # rounding may leave it a hair below 0


@kernel
def correct_gradient(
    image: int, x: Activations, pixels: int, channels: int, affine: Floats, line: Floats, dx: Activations
) -> None:
    """Adds what reaches the input through the batch's statistics: a `line` in it, as slopes and then offsets."""
    origin = image * pixels * channels
    for first in range(0, pixels, _TILE):
        for start in range(0, channels, LANES):
            block, fresh = find_block(start, channels)
            mean, slope, offset = load(affine, block), load(line, block), load(line, channels + block)
            for pixel in range(first, min(first + _TILE, pixels)):
                at = origin + pixel * channels + block
                prefetch(x, at + _TILE * channels)
                prefetch(dx, at + _TILE * channels)
                add_to(dx, at, fma(load(x, at) - mean, slope, offset), fresh)


# A norm and an activation, times a gate for each image and channel.


@kernel
def squeeze(image: int, x: Activations, pixels: int, channels: int, affine: Floats, kind: int, sums: Rows) -> None:
    own, origin = sums[image], image * pixels * channels
    for first in range(0, pixels, _TILE):
        for start in range(0, channels, LANES):
            block, fresh = find_block(start, channels)
            mean, scale, bias = load_affine(affine, channels, block)
            total = fill(0)
            for pixel in range(first, min(first + _TILE, pixels)):
                at = origin + pixel * channels + block
                prefetch(x, at + _TILE * channels)
                total = total + activate(fma(load(x, at) - mean, scale, bias), kind)[0]
            add_to(own, block, total, fresh)


@kernel
def excite(
    image: int, x: Activations, pixels: int, channels: int, affine: Floats, kind: int, gates: Rows, y: Activations
) -> None:
    own, origin = gates[image], image * pixels * channels
    for first in range(0, pixels, _TILE):
        for start in range(0, channels, LANES):
            block, _ = find_block(start, channels)
            mean, scale, bias = load_affine(affine, channels, block)
            gate = load(own, block)
            for pixel in range(first, min(first + _TILE, pixels)):
                at = origin + pixel * channels + block
                prefetch(x, at + _TILE * channels)
                prefetch(y, at + _TILE * channels)
                store(y, at, gate * activate(fma(load(x, at) - mean, scale, bias), kind)[0])


@kernel
def sum_excitation(
    image: int, x: Activations, dy: Activations, pixels: int, channels: int, affine: Floats, kind: int, sums: Rows
) -> None:
    """Five sums an image, from which the gradients of the gate and of the norm both follow.

    With the activation a, its slope s and the centred input v, they are those of dy a, dy s, dy s v, s and s v.
    """
    own, origin = sums[image], image * pixels * channels
    for first in range(0, pixels, _TILE):
        for start in range(0, channels, LANES):
            block, fresh = find_block(start, channels)
            mean, scale, bias = load_affine(affine, channels, block)
            ga, gs, gsv, s, sv = fill(0), fill(0), fill(0), fill(0), fill(0)
            for pixel in range(first, min(first + _TILE, pixels)):
                at = origin + pixel * channels + block
                prefetch(x, at + _TILE * channels)
                prefetch(dy, at + _TILE * channels)
                v, g = load(x, at) - mean, load(dy, at)
                a, slope = activate(fma(v, scale, bias), kind)
                moment = slope * v
                ga, gs, gsv, s, sv = fma(g, a, ga), fma(g, slope, gs), fma(g, moment, gsv), s + slope, sv + moment
            for place, total in enumerate((ga, gs, gsv, s, sv)):
                add_to(own, place * channels + block, total, fresh)


@kernel
def excite_backward(
    image: int,
    x: Activations,
    dy: Activations,
    pixels: int,
    channels: int,
    affine: Floats,
    kind: int,
    gates: Rows,
    spreads: Rows,
    line: Floats,
    dx: Activations,
) -> None:
    """`spreads` is what each activation gets through its image's mean."""
    own_gates, own_spreads, origin = gates[image], spreads[image], image * pixels * channels
    for first in range(0, pixels, _TILE):
        for start in range(0, channels, LANES):
            block, _ = find_block(start, channels)
            mean, scale, bias = load_affine(affine, channels, block)
            gate, spread = scale * load(own_gates, block), scale * load(own_spreads, block)
            slope, offset = load(line, block), load(line, channels + block)
            for pixel in range(first, min(first + _TILE, pixels)):
                at = origin + pixel * channels + block
                prefetch(x, at + _TILE * channels)
                prefetch(dy, at + _TILE * channels)
                prefetch(dx, at + _TILE * channels)
                v = load(x, at) - mean
                own_slope = activate(fma(v, scale, bias), kind)[1]
                store(dx, at, fma(fma(load(dy, at), gate, spread), own_slope, fma(v, slope, offset)))


# A norm, an activation and a depthwise convolution. `weights` has a row of all channels for each tap. A *ring* holds
# the last rows of one block between margins of zeros, and fits the first cache. The images are dealt to `parts`.


@inlined
def gather_taps(weights: Floats, taps: int, channels: int, block: int, own: Floats) -> None:
    for tap in range(taps):
        store(own, tap * LANES, load(weights, tap * channels + block))


@inlined
def convolve_row(ring: Floats, pitch: int, upper: int, shape: Shape, taps: Floats, bias: Vector, row: Floats) -> None:
    """`upper` is the input row under the first taps, and may lie above the image."""
    height, _, _, _, out_width, size, stride, _, _ = shape
    step, first_tap = stride * LANES, max(-upper, 0)
    first_slot = (upper + first_tap) % size
    for w in range(0, out_width, _COLUMNS):
        a = b = c = d = bias
        slot = first_slot
        for i in range(first_tap, min(size, height - upper)):
            at = slot * pitch * LANES + w * step
            for j in range(size):
                weight = load(taps, (i * size + j) * LANES)
                a, b = fma(weight, load(ring, at), a), fma(weight, load(ring, at + step), b)
                c, d = fma(weight, load(ring, at + 2 * step), c), fma(weight, load(ring, at + 3 * step), d)
                at += LANES
            slot = slot + 1 if slot + 1 < size else 0
        for column, value in enumerate((a, b, c, d)):
            store(row, (w + column) * LANES, value)


@kernel
def convolve(
    part: int,
    x: Activations,
    shape: Shape,
    affine: Floats,
    kind: int,
    weights: Floats,
    biases: Floats,
    parts: int,
    y: Activations,
    moments: Rows,
) -> None:
    height, width, channels, out_height, out_width, size, stride, top, left = shape
    pitch = max(left + width, (out_width + _COLUMNS) * stride + size)
    ring, taps, row = allocate(size * pitch), allocate(size * size), allocate(out_width + _COLUMNS)
    for image in range(part, len(moments), parts):
        own_moments = moments[image]
        for start in range(0, channels, LANES):
            block, _ = find_block(start, channels)
            mean, scale, bias = load_affine(affine, channels, block)
            gather_taps(weights, size * size, channels, block, taps)
            staged, pivot, total, squares = 0, fill(0), fill(0), fill(0)
            for h in range(out_height):
                upper = h * stride - top
                while staged < min(upper + size, height):
                    origin = (image * height + staged) * width * channels + block
                    target = (staged % size * pitch + left) * LANES
                    for w in range(width):
                        prefetch(x, origin + (w + width) * channels)
                        z = fma(load(x, origin + w * channels) - mean, scale, bias)
                        store(ring, target + w * LANES, activate(z, kind)[0])
                    staged += 1

                convolve_row(ring, pitch, upper, shape, taps, load(biases, block), row)

                origin = (image * out_height + h) * out_width * channels + block
                row_total, row_squares = fill(0), fill(0)
                for w in range(out_width):
                    prefetch(y, origin + (w + out_width) * channels)
                    store(y, origin + w * channels, load(row, w * LANES))
                    rounded = load(y, origin + w * channels)  # as the next norm will see it
                    if h + w == 0:
                        pivot = rounded
                    difference = rounded - pivot
                    row_total, row_squares = row_total + difference, fma(difference, difference, row_squares)
                total, squares = total + row_total, squares + row_squares
            for place, value in enumerate((pivot, total, squares)):
                store(own_moments, place * channels + block, value)


@inlined
def convolve_row_backward(
    ring: Floats, pitch: int, h: int, shape: Shape, taps: Floats, values: Floats, row: Floats, tap_sums: Floats
) -> None:
    """The gradient of the input row `h`, and its share of the taps'. Both take the same outputs, from the ring.

    Columns of one *phase* of the stride meet the same taps, and neighbouring outputs.
    """
    _, width, _, out_height, _, size, stride, top, left = shape
    step = stride * LANES
    lowest = min((h + top) // stride, out_height - 1)
    lowest_slot = lowest % size
    for phase in range(min(stride, width)):
        w, column, first_tap = phase, size + (phase + left) // stride, (phase + left) % stride
        while w < width:
            here = w * LANES
            a = b = c = d = fill(0)
            i, out_row, slot = h + top - lowest * stride, lowest, lowest_slot
            while i < size and out_row >= 0:
                j, at = first_tap, (slot * pitch + column) * LANES
                while j < size:
                    tap = (i * size + j) * LANES
                    weight, first, second = load(taps, tap), load(ring, at), load(ring, at + LANES)
                    a, b = fma(weight, first, a), fma(weight, second, b)
                    share = fma(first, load(values, here), second * load(values, here + step))
                    third, fourth = load(ring, at + 2 * LANES), load(ring, at + 3 * LANES)
                    c, d = fma(weight, third, c), fma(weight, fourth, d)
                    share = fma(third, load(values, here + 2 * step), share)
                    share = fma(fourth, load(values, here + 3 * step), share)
                    store(tap_sums, tap, load(tap_sums, tap) + share)
                    j, at = j + stride, at - LANES
                i, out_row, slot = i + stride, out_row - 1, slot - 1 if slot else size - 1
            for place, value in enumerate((a, b, c, d)):
                store(row, here + place * step, value)
            w, column = w + _COLUMNS * stride, column + _COLUMNS


@kernel
def convolve_backward(
    part: int,
    x: Activations,
    dy: Activations,
    shape: Shape,
    affine: Floats,
    kind: int,
    weights: Floats,
    dx: Activations,
    weight_sums: Rows,
    sums: Rows,
) -> None:
    height, width, channels, out_height, out_width, size, stride, top, _ = shape
    pitch = size + max(out_width, width // stride + _COLUMNS) + size
    columns = width + _COLUMNS * stride
    ring, taps, tap_sums = allocate(size * pitch), allocate(size * size), allocate(size * size)
    values, slopes, row = allocate(columns), allocate(columns), allocate(columns)
    for image in range(part, len(sums), len(weight_sums)):
        image_sums, part_sums = sums[image], weight_sums[part]
        for start in range(0, channels, LANES):
            block, fresh = find_block(start, channels)
            mean, scale, bias = load_affine(affine, channels, block)
            gather_taps(weights, size * size, channels, block, taps)
            staged, total, products = 0, fill(0), fill(0)
            for h in range(height):
                while staged < min((h + top) // stride + 1, out_height):
                    origin = (image * out_height + staged) * out_width * channels + block
                    target = (staged % size * pitch + size) * LANES
                    for w in range(out_width):
                        prefetch(dy, origin + (w + out_width) * channels)
                        store(ring, target + w * LANES, load(dy, origin + w * channels))
                    staged += 1

                origin = (image * height + h) * width * channels + block
                for w in range(width):
                    prefetch(x, origin + (w + width) * channels)
                    prefetch(dx, origin + w * channels)
                    value, slope = activate(fma(load(x, origin + w * channels) - mean, scale, bias), kind)
                    store(values, w * LANES, value)
                    store(slopes, w * LANES, slope)

                convolve_row_backward(ring, pitch, h, shape, taps, values, row, tap_sums)

                row_total, row_products = fill(0), fill(0)
                for w in range(width):
                    at, dz = origin + w * channels, load(row, w * LANES) * load(slopes, w * LANES)
                    store(dx, at, dz * scale)
                    row_total, row_products = row_total + dz, fma(dz, load(x, at) - mean, row_products)
                total, products = total + row_total, products + row_products
            store(image_sums, block, total)
            store(image_sums, channels + block, products)
            for tap in range(size * size):
                add_to(part_sums, tap * channels + block, load(tap_sums, tap * LANES), fresh)
                store(tap_sums, tap * LANES, fill(0))
