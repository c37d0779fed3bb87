// Reading a work item's blocks, M0 × K0 of `a` and N0 × K0 of `b`, into words. Each operand is either reshaped
// or in place; an operand that is ALIGNED is in place, with every run contiguous, aligned and whole.

#define A_RUN WORDS(A_TYPE, K0)
#define B_RUN WORDS(B_TYPE, K0)

#if B_IMAGE
#define B_MEMORY read_only image2d_t
#else
#define B_MEMORY global const uchar *
#endif

#define LONGEST (K0 > N0 ? (K0 > M0 ? K0 : M0) : (N0 > M0 ? N0 : M0))
#define MOST_LINES (M0 > N0 ? M0 : N0)

// `count` words, where `start` is aligned to their length or to 16 bytes.
INLINE void load_aligned(uint *words, const int count, global const uchar *start) {
    if (count == 1) words[0] = *(global const uint *)start;
    if (count == 2) {
        const uint2 pair = *(global const uint2 *)start;
        words[0] = pair.x, words[1] = pair.y;
    }
    UP_TO(i, count / 4, LONGEST / 4) spread(words + 4 * i, ((global const uint4 *)start)[i]);
}

// `count` words, where `start` is aligned only to an element.
INLINE void load_unaligned(const int type, uint *words, const int count, global const uchar *start) {
    global const uint *singles = (global const uint *)start;
    global const ushort *halves = (global const ushort *)start;
    UP_TO(i, count / 4, LONGEST / 4) {
        if (BITS(type) == 32) spread(words + 4 * i, vload4(i, singles));
        if (BITS(type) == 16) spread(words + 4 * i, as_uint4(vload8(i, halves)));
        if (BITS(type) == 8) spread(words + 4 * i, as_uint4(vload16(i, start)));
    }
    UP_TO(i, count % 4, 2) {
        if (BITS(type) == 32) words[i] = singles[i];
        if (BITS(type) == 16) words[i] = as_uint(vload2(i, halves));
        if (BITS(type) == 8) words[i] = as_uint(vload4(i, start));
    }
}

// `count` elements, `step` bytes apart. Those from `valid` on are not touched, and count as zero.
INLINE void load_masked(
    const int type, uint *words, const int count, global const uchar *start, long step, int valid
) {
    UP_TO(i, count, LONGEST) put_bits(type, words, i, i < valid ? load_bits(type, start + i * step) : 0);
}

// Where each line of a block starts, in bytes. A reshaped block needs only the first.
typedef struct {
    long a[M0], b[N0];
    int columns;
#if PATCHES
    place_t pixels[M0];
#endif
} cursor_t;

INLINE cursor_t open_blocks(const job_t *job, int batch, int row, int column) {
    cursor_t cursor;
    cursor.columns = job->n - column;
#if A_RESHAPED
    const int a_block = min(row, job->m - 1) / M0;
    cursor.a[0] = a_offset(job, batch, a_block / A_SIDE) + 4 * slab_index(A_SLAB, a_block % A_SIDE, 0, 0);
#elif PATCHES
    cursor.a[0] = a_offset(job, batch, 0);
    UNROLLED for (int i = 0; i < M0; i++) cursor.pixels[i] = find_pixel(job, min(row + i, job->m - 1));
#else
    UNROLLED for (int i = 0; i < M0; i++) cursor.a[i] = a_offset(job, batch, min(row + i, job->m - 1));
#endif
    const int b_block = min(column, job->n - 1) / N0;
#if B_RESHAPED
    cursor.b[0] = b_offset(job, batch, b_block / B_SIDE) + 4 * slab_index(B_SLAB, b_block % B_SIDE, 0, 0);
#else
    UNROLLED for (int j = 0; j < N0; j++) cursor.b[j] = b_offset(job, batch, min(b_block * N0 + j, job->n - 1));
#endif
    return cursor;
}

// Reads `lines` runs of K0 values that lie along K.
INLINE void read_in_place(
    const int type, const int aligned, const int lines, uint *words,
    global const uchar *memory, const long *starts, long step, int k, int k_end
) {
    const int run = WORDS(type, K0), size = PLAIN_SIZE(type);
    if (aligned) {
        UP_TO(i, lines, MOST_LINES) load_aligned(words + i * run, run, memory + starts[i] + (long)k * size);
    } else if (K0 % PER_WORD(type) == 0 && step == size && k + K0 <= k_end) {
        UP_TO(i, lines, MOST_LINES) {
            load_unaligned(type, words + i * run, run, memory + starts[i] + (long)k * size);
        }
    } else {
        UP_TO(i, lines, MOST_LINES) {
            load_masked(type, words + i * run, K0, memory + starts[i] + k * step, step, k_end - k);
        }
    }
}

// Where a reshaped block stores the word that comes `index`th when they are taken line by line.
INLINE int stored_index(int index, const int lines, const int run, const int along_k) {
    return along_k ? index : index % run * lines + index / run;
}

INLINE void read_a(uint words[M0 * A_RUN], const job_t *job, const cursor_t *cursor, int k, int k_end) {
#if A_RESHAPED
    const int run = A_ALONG_K ? A_RUN : M0, pitch = A_INTERLEAVED ? A_SIDE * run : run;
    global const uchar *start = job->a + cursor->a[0] + (long)((uint)k / K0) * (4 * A_SIDE * M0 * A_RUN);
    uint stored[M0 * A_RUN];
    UNROLLED for (int i = 0; i < M0 * A_RUN / run; i++) load_aligned(stored + i * run, run, start + 4 * i * pitch);
    UNROLLED for (int i = 0; i < M0 * A_RUN; i++) words[i] = stored[stored_index(i, M0, A_RUN, A_ALONG_K)];
#elif PATCHES && A_ALIGNED
    const place_t tap = find_tap(A_TYPE, job, k);
    UNROLLED for (int i = 0; i < M0; i++) {
        UNROLLED for (int j = 0; j < A_RUN; j++) words[i * A_RUN + j] = k < k_end ? padding(job) : 0;
        if (k < k_end && in_image(job, cursor->pixels[i], tap)) {
            load_aligned(words + i * A_RUN, A_RUN, job->a + cursor->a[0] + cursor->pixels[i].offset + tap.offset);
        }
    }
#elif PATCHES
    UNROLLED for (int j = 0; j < K0; j++) {
        const place_t tap = find_tap(A_TYPE, job, k + j);
        UNROLLED for (int i = 0; i < M0; i++) {
            const uint bits = k + j < k_end ? read_tap(A_TYPE, job, job->a + cursor->a[0], cursor->pixels[i], tap) : 0;
            put_bits(A_TYPE, words + i * A_RUN, j, bits);
        }
    }
#else
    read_in_place(A_TYPE, A_ALIGNED, M0, words, job->a, cursor->a, job->a_step, k, k_end);
#endif
}

INLINE void read_b(uint words[N0 * B_RUN], const job_t *job, B_MEMORY b, const cursor_t *cursor, int k, int k_end) {
#if B_RESHAPED
    const int run = B_ALONG_K ? B_RUN : N0, pitch = B_INTERLEAVED ? B_SIDE * run : run;
    const long start = cursor->b[0] + (long)((uint)k / K0) * (4 * B_SIDE * N0 * B_RUN);
    uint stored[N0 * B_RUN];
#if B_IMAGE
    UNROLLED for (int i = 0; i < N0 * B_RUN; i += 4) {
        spread(stored + i, read_imageui(b, texel_at(start + 4 * (i / run * pitch + i % run))));
    }
#else
    UNROLLED for (int i = 0; i < N0 * B_RUN / run; i++) load_aligned(stored + i * run, run, b + start + 4 * i * pitch);
#endif
    UNROLLED for (int i = 0; i < N0 * B_RUN; i++) words[i] = stored[stored_index(i, N0, B_RUN, B_ALONG_K)];
#elif B_ALONG_K
    read_in_place(B_TYPE, B_ALIGNED, N0, words, b, cursor->b, job->b_step, k, k_end);
#else
    // Neighbouring columns touch, so each k is one run, and the runs are then turned to lie along K.
    const bool whole = N0 % PER_WORD(B_TYPE) == 0 && cursor->columns >= N0 && k + K0 <= k_end;
    uint rows[K0][WORDS(B_TYPE, N0)];
    UNROLLED for (int i = 0; i < K0; i++) {
        global const uchar *start = b + cursor->b[0] + (k + i) * job->b_step;
        if (B_ALIGNED) load_aligned(rows[i], WORDS(B_TYPE, N0), start);
        else if (whole) load_unaligned(B_TYPE, rows[i], WORDS(B_TYPE, N0), start);
        else load_masked(B_TYPE, rows[i], N0, start, PLAIN_SIZE(B_TYPE), k + i < k_end ? cursor->columns : 0);
    }
    UNROLLED for (int j = 0; j < N0; j++) {
        UNROLLED for (int i = 0; i < K0; i++) put_bits(B_TYPE, words + j * B_RUN, i, bits_at(B_TYPE, rows[i], j));
    }
#endif
}

INLINE void multiply_blocks(sum_t sums[M0][N0], const uint *a_words, const uint *b_words) {
    UNROLLED for (int unit = 0; unit < K0 / UNIT_DEPTH; unit++) {
        UNROLLED for (int i = 0; i < M0; i++) {
            const unit_t left = a_unit(a_words + i * A_RUN, unit);
            UNROLLED for (int j = 0; j < N0; j++) {
                sums[i][j] = multiply_add(left, unit_at(B_TYPE, b_words + j * B_RUN, unit), sums[i][j]);
            }
        }
    }
}
