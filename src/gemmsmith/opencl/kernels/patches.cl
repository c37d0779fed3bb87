// A convolution's images, read as the matrix of their patches: a row is a pixel of the result, and k counts the
// channels of each tap in turn. Padding reads as the zero point, or else as zero.

// Where the first tap falls for one pixel of the result, and how far from there another tap's channel lies.
typedef struct { long offset; int y, x; } place_t;

INLINE uint quotient(uint x, long reciprocal) { return mul_hi((ulong)x << 2, (ulong)reciprocal); }

INLINE place_t find_pixel(const job_t *job, uint row) {
    const uint line = quotient(row, job->per_output_width), image = quotient(line, job->per_output_height);
    const int y = (int)(line - image * job->output_height) * job->stride_down - job->top;
    const int x = (int)(row - line * job->output_width) * job->stride_across - job->left;
    const place_t pixel = {image * job->image_stride + y * job->line_stride + x * job->pixel_stride, y, x};
    return pixel;
}

INLINE place_t find_tap(const int type, const job_t *job, uint k) {
    const uint tap = quotient(k, job->per_channels), down = quotient(tap, job->per_taps_across);
    const int y = down * job->dilation_down, x = (tap - down * job->taps_across) * job->dilation_across;
    const long channel = k - tap * job->channels;
    const place_t place = {y * job->line_stride + x * job->pixel_stride + channel * PLAIN_SIZE(type), y, x};
    return place;
}

INLINE bool in_image(const job_t *job, place_t pixel, place_t tap) {
    return (uint)pixel.y + tap.y < (uint)job->height && (uint)pixel.x + tap.x < (uint)job->width;
}

// A word of padding.
INLINE uint padding(const job_t *job) {
#ifdef FILL_TYPE
    return (*(global const uint *)(job->fill + job->fill_start) & 0xFF) * 0x01010101u;
#else
    return 0;
#endif
}

INLINE uint read_tap(const int type, const job_t *job, global const uchar *start, place_t pixel, place_t tap) {
    return in_image(job, pixel, tap) ? load_bits(type, start + pixel.offset + tap.offset) : padding(job) & MASK(type);
}
