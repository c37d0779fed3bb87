// A step of the reshaped family's local-memory form: the outer product of one word from each of M0 rows and
// N0 columns. A vector holds that word of four lines.

#define STEPS STAGE_WORDS

typedef struct { uint a[M0], b[N0]; } fragments_t;
typedef struct { sum_t at[M0][N0]; } sums_t;

// Each 32 work items cover 4 × 8 of the group in Z order, in which neighbours read the same vectors. Local
// memory then serves them in half the cycles.
INLINE uint item_down(void) {
    const uint item = get_local_id(0);
    return item / (4 * GROUP_N) * 4 + (item >> 1 & 1) + (item >> 3 & 2);
}

INLINE uint item_across(void) {
    const uint item = get_local_id(0);
    return item / 32 % (GROUP_N / 8) * 8 + (item & 1) + (item >> 1 & 6);
}

// Where the `index`th four lines of a tile have their word `step`.
INLINE uint lines_slot(uint index, int step) {
    return index / (PANEL / 4) * PANEL_VECTORS + step * (PANEL / 4) + index % (PANEL / 4);
}

INLINE fragments_t read_step(local const uint4 *stage, int step) {
    local const uint4 *rows = stage + lines_slot(item_down(), step);
    local const uint4 *columns = stage + A_VECTORS + lines_slot(item_across(), step);
    fragments_t read;
    UNROLLED for (int i = 0; i < M0 / 4; i++) spread(read.a + 4 * i, rows[lines_slot(i * GROUP_M, 0)]);
    UNROLLED for (int j = 0; j < N0 / 4; j++) spread(read.b + 4 * j, columns[lines_slot(j * GROUP_N, 0)]);
    return read;
}

INLINE void multiply_step(sums_t *sums, const fragments_t *read, local uint4 *spare) {
    UNROLLED for (int unit = 0; unit < PER_WORD(B_TYPE) / UNIT_DEPTH; unit++) {
        UNROLLED for (int i = 0; i < M0; i++) {
            const unit_t left = a_unit(read->a + i, unit);
            // Turning back at each end keeps one operand the same from every instruction to the next.
            UNROLLED for (int turn = 0; turn < N0; turn++) {
                const int j = i % 2 ? N0 - 1 - turn : turn;
                sums->at[i][j] = multiply_add(left, unit_at(B_TYPE, read->b + j, unit), sums->at[i][j]);
            }
        }
    }
}
