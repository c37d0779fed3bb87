// Few rows, so the time goes on reading `b` once. A work-group takes GROUP_N blocks of columns and deals K out
// among SLICES work items for each, which keep STAGES reads in flight and add up their sums at the end.

#define WEIGHTS (IS_REAL(A_TYPE) && !IS_REAL(B_TYPE))
// Reads of `a` join those of `b` if they take few registers.
#define EARLY_A (STAGES * M0 * A_RUN <= 16)
// This many slices are few enough to add in sequence.
#define LAST_SLICES (SLICES < 8 ? SLICES : 8)

// Adds `count` blocks, which lie SLICES blocks apart.
INLINE void add_blocks(
    sum_t sums[M0][N0], const int count, const job_t *job, B_MEMORY b, const tile_t *tile, const cursor_t *cursor,
    int column, int first_k
) {
    uint a_words[STAGES][M0 * A_RUN], b_words[STAGES][N0 * B_RUN];
    float scales[STAGES][N0], zeros[STAGES][N0];
    UP_TO(stage, count, STAGES) {
        const int k = first_k + stage * SLICES * K0;
        read_b(b_words[stage], job, b, cursor, k, tile->k_end);
        if (EARLY_A) read_a(a_words[stage], job, cursor, k, tile->k_end);
        UNROLLED for (int j = 0; j < N0; j++) {
            scales[stage][j] = read_scale(job, tile->batch, min(column + j, job->n - 1), k);
            zeros[stage][j] = read_zero(job, tile->batch, min(column + j, job->n - 1), k);
        }
    }
#if PTX
    // To save registers, the assembler would otherwise put off each read until the one before is used.
    asm volatile("{ .reg .b32 active; activemask.b32 active; bar.warp.sync active; }" ::: "memory");
#endif
    UP_TO(stage, count, STAGES) {
        if (!EARLY_A) read_a(a_words[stage], job, cursor, first_k + stage * SLICES * K0, tile->k_end);
#if WEIGHTS
        UNROLLED for (int j = 0; j < N0; j++) {
            UNROLLED for (int i = 0; i < M0; i++) {
                float unscaled = 0;
                UNROLLED for (int k = 0; k < K0; k++) {
                    const float weight = level_less(B_TYPE, b_words[stage] + j * B_RUN, k, zeros[stage][j]);
                    unscaled = multiply_add(a_unit(a_words[stage] + i * A_RUN, k), weight, unscaled);
                }
                sums[i][j] = multiply_add(unscaled, scales[stage][j], sums[i][j]);
            }
        }
#else
        multiply_blocks(sums, a_words[stage], b_words[stage]);
#endif
    }
}

KERNEL gemv(PARAMETERS) {
    local sum_t partial[SLICES][M0 * TILE_N];
    const job_t job = JOB;
    const tile_t tile = locate(&job);
    const int item = get_local_id(0), slice = item / GROUP_N, left = item % GROUP_N * N0;
    const cursor_t cursor = open_blocks(&job, tile.batch, tile.row, tile.column + left);
    // Read now, so that nothing waits for memory at the end.
    const int column = tile.column + item % TILE_N;
    const run_terms terms = read_run(&job, tile.batch, column);

    sum_t sums[M0][N0];
    clear(sums);
    if (tile.column + left < job.n) {
        int k = tile.k_begin + slice * K0;
        for (; k + (STAGES - 1) * SLICES * K0 < tile.k_end; k += STAGES * SLICES * K0) {
            add_blocks(sums, STAGES, &job, b, &tile, &cursor, tile.column + left, k);
        }
        for (; STAGES > 1 && k < tile.k_end; k += SLICES * K0) {
            add_blocks(sums, 1, &job, b, &tile, &cursor, tile.column + left, k);
        }
    }

    UNROLLED for (int i = 0; i < M0; i++) {
        UNROLLED for (int j = 0; j < N0; j++) partial[slice][i * TILE_N + left + j] = sums[i][j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int index = item; index < LAST_SLICES * M0 * TILE_N; index += ITEMS) {
        const int target = index / (M0 * TILE_N), element = index % (M0 * TILE_N);
        sum_t sum = 0;
        UNROLLED for (int i = 0; i < SLICES; i += LAST_SLICES) sum += partial[target + i][element];
        partial[target][element] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int element = item; element < M0 * TILE_N; element += ITEMS) {
        const int line = tile.row + element / TILE_N;
        if (line >= job.m) break;
        sum_t sum = 0;
        UNROLLED for (int i = 0; i < LAST_SLICES; i++) sum += partial[i][element];
        const row_terms row = read_row(&job, tile.batch, tile.slot, line);
        store_run(&job, &row, &terms, column, &sum, 1);
    }
}
