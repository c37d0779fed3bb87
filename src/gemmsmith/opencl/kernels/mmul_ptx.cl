// The mmul family on NVIDIA. The sums leave through local memory, 16 rows of each warp at a time, so that a
// lane ends up with runs of the same columns: it reads their terms once, and the stores coalesce.

// Eight spare sums in a row keep a warp's writes in different banks.
#define PITCH (WARP_N + 8)
#define LANES_ACROSS (WARP_N / RUN)

KERNEL mmul_ptx(PARAMETERS) {
    local uint4 stages[LOCAL_VECTORS];
    const job_t job = JOB;
    const tile_t tile = locate(&job);
    sums_t sums;
    UNROLLED for (int i = 0; i < STRIPS * PIECES * 4; i++) sums.at[i / (4 * PIECES)][i / 4 % PIECES][i % 4] = 0;
    sum_tile(&sums, &job, &tile, stages);

    const uint item = get_local_id(0), lane = item % 32;
    local sum_t *strip = (local sum_t *)stages + item / 32 * 16 * PITCH;
    const int left = lane % LANES_ACROSS * RUN, column = tile.column + warp_left() + left;
    const run_terms terms = read_run(&job, tile.batch, column);
    UNROLLED for (int i = 0; i < STRIPS; i++) {
        UNROLLED for (int j = 0; j < 2 * PIECES; j++) {
            const sum_t *pair = sums.at[i][j / 2] + j % 2 * 2;
            local sum_t *target = strip + (lane / 4 + j % 2 * 8) * PITCH + j / 2 * 8 + lane % 4 * 2;
            *(local sum_pair_t *)target = (sum_pair_t)(pair[0], pair[1]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        const int top = tile.row + warp_top() + 16 * i, rows = min(16, job.m - top);
        _Pragma("unroll 2") for (int line = lane / LANES_ACROSS; line < rows; line += 32 / LANES_ACROSS) {
            const sum_run_t run = *(local const sum_run_t *)(strip + line * PITCH + left);
            const sum_t four[RUN] = {run.x, run.y, run.z, run.w};
            const row_terms row = read_row(&job, tile.batch, tile.slot, top + line);
            store_run(&job, &row, &terms, column, four, RUN);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
