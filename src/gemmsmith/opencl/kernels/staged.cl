// The reshaped family's form for desktop GPUs, which shares its tiles through local memory.

KERNEL staged(PARAMETERS) {
    local uint4 stages[LOCAL_VECTORS];
    const job_t job = JOB;
    const tile_t tile = locate(&job);
    sums_t sums;
    clear(sums.at);
    sum_tile(&sums, &job, &tile, stages);
    const int top = tile.row + RUN * item_down(), left = tile.column + RUN * item_across();
    store_block(&job, &tile, sums.at, top, left, RUN * GROUP_M, RUN * GROUP_N);
}
