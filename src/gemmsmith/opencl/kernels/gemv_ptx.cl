// Up to 8 rows of 16-bit floats against narrow weights, on NVIDIA's tensor cores. The weights are widened in
// registers and become mma.sync's left operand, so that a weight costs two instructions or fewer.
//
// With g = lane / 4 and t = lane % 4, a lane reads whole vectors of columns g, g + 8, … of `b`. The order within K
// does not matter as long as both sides agree, so each t of each warp is a slice. The right operand has room for
// eight rows: with fewer, COPIES lanes share the reading of a row, and each gives zeros when it is another's turn.
// So all of a trip's reads are in flight at once. EMULATED does the same in plain OpenCL C.

#define DEPTH (128 / BITS(B_TYPE))
#define COPIES (8 / M0)
#define A_VECTORS (STAGES * DEPTH / 8)
#define WARPS (ITEMS / 32)
#define TWICE(bits) ((bits) * 0x10001u)

#if EMULATED
#define EACH _Pragma("nounroll") for

INLINE uint pair_of(float low, float high) { return real_bits(A_TYPE, low) | real_bits(A_TYPE, high) << 16; }
INLINE float half_of(uint pair, int index) { return as_real(A_TYPE, pair >> 16 * index & 0xFFFF); }

INLINE uint pair_fma(uint x, uint y, uint z) {
    return pair_of(half_of(x, 0) * half_of(y, 0) + half_of(z, 0), half_of(x, 1) * half_of(y, 1) + half_of(z, 1));
}

INLINE uint mask_and_flip(uint bits, uint mask, uint flips) { return (bits & mask) ^ flips; }

INLINE void multiply_pairs(float sums[4], const uint left[4], const uint right[2], local uint (*lanes)[6]) {
    const int item = get_local_id(0), warp = item / 32 * 32;
    for (int i = 0; i < 6; i++) lanes[item][i] = i < 4 ? left[i] : right[i - 4];
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH (int index = 0; index < 4 * 16; index++) {
        const int sum = index / 16, t = index / 4 % 4, pair = index / 2 % 2;
        const uint weights = lanes[item / 4 * 4 + t][sum / 2 + 2 * pair];
        const uint values = lanes[warp + (item % 4 * 2 + sum % 2) * 4 + t][4 + pair];
        sums[sum] += half_of(weights, index % 2) * half_of(values, index % 2);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
#else
#define EACH UNROLLED for

INLINE uint pair_of(float low, float high) {
    uint pair;
    asm("cvt.rn." A_NAME "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE uint pair_fma(uint x, uint y, uint z) {
    asm("fma.rn." A_NAME "x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
}

INLINE uint mask_and_flip(uint bits, uint mask, uint flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flips));
    return bits;
}

#define multiply_pairs(sums, left, right, lanes) \
    asm volatile(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
#endif

// A pair is the values at the same place in the two halves of a word.
#define PAIRS (PER_WORD(B_TYPE) / 2)

// The `index`th pair of a word, less `zero`, which is exact. As in level_less, the bits count as units of a
// significand; float16's has room for a nibble in two places, which saves every other shift.
INLINE uint widen_pair(uint word, int index, float zero) {
#if A_TYPE == BF16 && BITS(B_TYPE) == 8
    return pair_of(level_less(B_TYPE, &word, index, zero), level_less(B_TYPE, &word, index + PAIRS, zero));
#else
    const int place = A_TYPE == F16 ? index * BITS(B_TYPE) % 8 : 0, lift = IS_SIGNED(B_TYPE) ? 1 << (BITS(B_TYPE) - 1) : 0;
    const uint origin = A_TYPE == BF16 ? 0x4300 : place ? 0x5400 : 0x6400, one = A_TYPE == BF16 ? 0x3F80 : 0x3C00;
    const float offset = -(zero + (lift + (A_TYPE == BF16 ? 128 : 1024 >> place)));
    const uint shifted = word >> (index * BITS(B_TYPE) - place);
    const uint lifted = mask_and_flip(shifted, TWICE(MASK(B_TYPE) << place), TWICE(origin | lift << place));
    return pair_fma(lifted, TWICE(one), pair_of(offset, offset));
#endif
}

// The two values of `a` that meet that pair, from the words that hold as many values as one word of `b`.
INLINE uint matching_pair(const uint *words, int index) {
    const uint low = words[index / 2], high = words[(index + PAIRS) / 2];
#if EMULATED
    return index % 2 ? low >> 16 | (high & 0xFFFF0000) : (low & 0xFFFF) | high << 16;
#else
    uint pair;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(low), "r"(high), "r"(index % 2 ? 0x7632 : 0x5410));
    return pair;
#endif
}

KERNEL gemv_ptx(PARAMETERS) {
    local float partial[WARPS][8][TILE_N];
#if EMULATED
    local uint lanes[ITEMS][6];
#endif
    const job_t job = JOB;
    const tile_t tile = locate(&job);
    const int item = get_local_id(0), g = item % 32 / 4, t = item % 4, slice = item / 32 * 4 + t;
    const int copy = g / M0;
    global const uchar *row = a + a_offset(&job, tile.batch, min(tile.row + g % M0, job.m - 1));
    // A panel is padded to whole tiles.
    global const uint4 *panel = (global const uint4 *)(b + b_offset(&job, tile.batch, tile.column / B_SIDE));
    panel += tile.column % B_SIDE + g;
    const int column = tile.column + item % TILE_N;
    const run_terms terms = read_run(&job, tile.batch, column);

    float sums[N0 / 2][4] = {0};
    for (int first = tile.k_begin; first < tile.k_end; first += STAGES * SLICES * DEPTH) {
        uint words[STAGES][N0][4];
        float scales[STAGES][N0], zeros[STAGES][N0];
        UNROLLED for (int stage = 0; stage < STAGES; stage++) {
            const uint k = min(first + (stage * SLICES + slice) * DEPTH, tile.k_end - 1);
            UNROLLED for (int j = 0; j < N0; j++) {
                spread(words[stage][j], panel[k / DEPTH * (ulong)B_SIDE + 8 * j]);
                scales[stage][j] = read_scale(&job, tile.batch, min(tile.column + g + 8 * j, job.n - 1), k);
                zeros[stage][j] = read_zero(&job, tile.batch, min(tile.column + g + 8 * j, job.n - 1), k);
            }
        }
        uint values[DIVIDE_UP(A_VECTORS, COPIES)][4];
        UNROLLED for (int i = 0; i < A_VECTORS; i += COPIES) {
            const int vector = i + copy, k = first + (vector / (DEPTH / 8) * SLICES + slice) * DEPTH + vector % (DEPTH / 8) * 8;
            spread(values[i / COPIES], k < tile.k_end ? *(global const uint4 *)(row + 2L * k) : (uint4)0);
        }
#if !EMULATED
        // To save registers, the assembler would otherwise put off each read until the one before is used.
        asm volatile("bar.warp.sync 0xFFFFFFFF;" ::: "memory");
#endif
        EACH (int stage = 0; stage < STAGES; stage++) {
            EACH (int step = 0; step < DEPTH / 4 * (N0 / 2); step++) {
                const int strip = step % (N0 / 2), pairs = step / (N0 / 2) * 2, word = pairs / PAIRS;
                uint left[4], right[2];
                UNROLLED for (int i = 0; i < 4; i++) {
                    const int j = 2 * strip + i % 2;
                    left[i] = widen_pair(words[stage][j][word], pairs % PAIRS + i / 2, zeros[stage][j]);
#ifdef SCALES_TYPE
                    left[i] = pair_fma(left[i], pair_of(scales[stage][j], scales[stage][j]), TWICE(0x8000));
#endif
                }
                const int index = stage * DEPTH / 2 + word * PAIRS, vector = index / 4;
                UNROLLED for (int i = 0; i < 2; i++) {
                    right[i] = matching_pair(values[vector / COPIES] + index % 4, pairs % PAIRS + i);
                    right[i] = copy == vector % COPIES ? right[i] : 0;
                }
                multiply_pairs(sums[strip], left, right, lanes);
            }
        }
    }

    UNROLLED for (int i = 0; i < 2 * N0; i++) partial[item / 32][2 * t + i % 2][g + 8 * (i / 2)] = sums[i / 4][i % 4];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int line = item / TILE_N; line < min(M0, job.m - tile.row); line += ITEMS / TILE_N) {
        sum_t sum = 0;
        UNROLLED for (int i = 0; i < WARPS * COPIES; i++) sum += partial[i / COPIES][i % COPIES * M0 + line][item % TILE_N];
        const row_terms terms_of_row = read_row(&job, tile.batch, tile.slot, tile.row + line);
        store_run(&job, &terms_of_row, &terms, column, &sum, 1);
    }
}
