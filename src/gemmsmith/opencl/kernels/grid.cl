// Which tile a work-group computes. The grid is one-dimensional, so no shape can outgrow one of its axes.

// Work-groups run down a band of this many tiles before moving right, so that neighbours share cached panels.
#define BAND 8

typedef struct {
    int batch, row, column;
    int k_begin, k_end;  // the part of K to sum over
    int slot;            // the batch of `out` to write; each part of K has its own
} tile_t;

INLINE tile_t locate(const job_t *job) {
    const uint down = DIVIDE_UP(job->m, TILE_M), across = DIVIDE_UP(job->n, TILE_N);
    const uint group = job->first_group + get_group_id(0);
#if SLICES > 1
    if (down == 1 && group < across) {
        // A gemv is over so soon that the divisions below would show.
        const tile_t first = {0, 0, group * TILE_N, 0, min(job->part_depth, job->k), 0};
        return first;
    }
#endif
    const uint slot = group / (down * across), index = group % (down * across);
    const uint top = index / (BAND * across) * BAND, height = min((uint)BAND, down - top);
    const uint within = index - top * across;
    tile_t tile;
    tile.slot = slot;
    tile.batch = slot % job->batches;
    tile.row = (top + within % height) * TILE_M;
    tile.column = within / height * TILE_N;
    tile.k_begin = slot / job->batches * job->part_depth;
    tile.k_end = tile.k_begin + min(job->part_depth, job->k - tile.k_begin);
    return tile;
}
