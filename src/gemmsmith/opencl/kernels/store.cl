// From sums to `out`, in runs of neighbouring columns. output.py generates what comes before this file:
// row_terms, column_terms, their readers, and `finish`.
//
// The partial tile is the last one. Its reads are clamped to the last row and column, and its writes masked.

#define RUN 4

typedef struct { column_terms at[RUN]; } run_terms;

INLINE run_terms read_run(const job_t *job, int batch, int column) {
    run_terms terms;
    UNROLLED for (int i = 0; i < RUN; i++) terms.at[i] = read_column(job, batch, min(column + i, job->n - 1));
    return terms;
}

// Stores the first `count` of RUN sums.
INLINE void store_run(
    const job_t *job, const row_terms *row, const run_terms *terms, int column, const sum_t *sums, const int count
) {
    if (column >= job->n) return;
    out_t results[RUN];
    UP_TO(i, count, RUN) results[i] = finish(job, sums[i], row, &terms->at[i]);
    global uchar *start = job->out + row->out + column * job->out_step;
    const bool whole = count == RUN && column + RUN <= job->n && job->out_step == sizeof(out_t);
    if (whole && (size_t)start % sizeof(out_run_t) == 0) {
        *(global out_run_t *)start = (out_run_t)(results[0], results[1], results[2], results[3]);
    } else {
        UP_TO(i, count, RUN) {
            if (column + i < job->n) *(global out_t *)(start + i * job->out_step) = results[i];
        }
    }
}

#ifdef M0
// Stores a work item's sums, whose rows and columns come in runs that start `down` and `across` apart.
INLINE void store_block(
    const job_t *job, const tile_t *tile, sum_t sums[M0][N0], int top, int left, const int down, const int across
) {
    UNROLLED for (int j = 0; j < N0; j += RUN) {
        const int column = left + j / RUN * across;
        const run_terms terms = read_run(job, tile->batch, column);
        UNROLLED for (int i = 0; i < M0; i++) {
            const int line = top + i / RUN * down + i % RUN;
            if (line < job->m) {
                const row_terms row = read_row(job, tile->batch, tile->slot, line);
                store_run(job, &row, &terms, column, &sums[i][j], N0 < RUN ? N0 : RUN);
            }
        }
    }
}
#endif
