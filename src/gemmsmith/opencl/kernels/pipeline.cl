// The main loop of the kernels that work from local memory. Copies run STAGES ahead, and reads into registers
// one step ahead. The file before this one gives STEPS, fragments_t, sums_t, read_step and multiply_step.

INLINE void sum_tile(sums_t *sums, const job_t *job, const tile_t *tile, local uint4 *stages) {
    feed_t feed = open_feed(job, tile);
    const int count = DIVIDE_UP(feed.words, STAGE_WORDS);
    UNROLLED for (int i = 0; i < STAGES; i++) start_stage(job, &feed, stages + i * STAGE_VECTORS);
    AWAIT_STAGES(STAGES - 1);

    int slot = 0;
    fragments_t next = read_step(stages, 0);
    _Pragma("nounroll") for (int i = 0; i < count; i++) {
        UNROLLED for (int step = 0; step < STEPS; step++) {
            const fragments_t current = next;
            if (step == STEPS - 1) {
                // Past this barrier every work item has read all of this stage, so it can be filled again.
                AWAIT_STAGES(STAGES - 2);
                local uint4 *spent = stages + slot;
                slot = slot == (STAGES - 1) * STAGE_VECTORS ? 0 : slot + STAGE_VECTORS;
                next = read_step(stages + slot, 0);
                start_stage(job, &feed, spent);
            } else {
                next = read_step(stages + slot, step + 1);
            }
            multiply_step(sums, &current, stages + STAGES * STAGE_VECTORS);
        }
    }
    AWAIT_STAGES(0);
}
