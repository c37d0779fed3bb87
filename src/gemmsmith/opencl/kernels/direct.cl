// The native, reshaped_rhs and reshaped families: each work item sums an M0 × N0 block straight from global
// memory. They differ only in which operands blocks.cl finds reshaped.

KERNEL direct(PARAMETERS) {
    const job_t job = JOB;
    const tile_t tile = locate(&job);
    const int item = get_local_id(0);
    const int row = tile.row + item / GROUP_N * M0, column = tile.column + item % GROUP_N * N0;
    if (row >= job.m || column >= job.n) return;

    const cursor_t cursor = open_blocks(&job, tile.batch, row, column);
    sum_t sums[M0][N0];
    clear(sums);
    for (int k = tile.k_begin; k < tile.k_end; k += K0) {
        uint a_words[M0 * A_RUN], b_words[N0 * B_RUN];
        read_a(a_words, &job, &cursor, k, tile.k_end);
        read_b(b_words, &job, b, &cursor, k, tile.k_end);
        multiply_blocks(sums, a_words, b_words);
    }
    store_block(&job, &tile, sums, row, column, RUN, RUN);
}
