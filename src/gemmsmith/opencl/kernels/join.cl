// Adds the sums of the parts that K was cut into, in a type that may be wider, and applies the output stage.

KERNEL join(PARAMETERS) {
    const job_t job = JOB;
    const tile_t tile = locate(&job);
    const int item = get_local_id(0);
    const int line = tile.row + item / (TILE_N / RUN), column = tile.column + item % (TILE_N / RUN) * RUN;
    if (line >= job.m || column >= job.n) return;

    sum_t sums[RUN] = {0};
    _Pragma("unroll 4") for (int part = 0; part < job.parts; part++) {
        global const uchar *start = partials + partials_offset(&job, part * job.batches + tile.batch, line);
        UNROLLED for (int i = 0; i < RUN; i++) {
            sums[i] = ADD(sums[i], ((global const PARTIAL *)start)[min(column + i, job.n - 1)]);
        }
    }
    const row_terms row = read_row(&job, tile.batch, tile.slot, line);
    const run_terms terms = read_run(&job, tile.batch, column);
    store_run(&job, &row, &terms, column, sums, RUN);
}
