// Batches too thin to fill a block, as a depthwise convolution's groups are. Neighbouring work items take
// neighbouring columns, across all the batches, and each sums M0 rows. `b` has a plain row for each column.

#if IS_REAL(A_TYPE)
#define WIDEN as_real
#define ADD_PRODUCT multiply_add
#else
#define WIDEN as_level
#define ADD_PRODUCT(a, b, sum) WRAPPING_ADD(sum, (a) * (b))
#endif

KERNEL depthwise(PARAMETERS) {
    const job_t job = JOB;
    const uint width = job.batches * job.n;
    const ulong index = (ulong)(job.first_group + get_group_id(0)) * ITEMS + get_local_id(0);
    const ulong row = index / width * M0;
    if (row >= job.m) return;
    const int batch = (uint)(index % width) / job.n, column = (uint)(index % width) % job.n;

    global const uchar *filter = b + b_offset(&job, batch, column);
#if PATCHES
    global const uchar *images = a + a_offset(&job, batch, 0);
    place_t pixels[M0];
    UNROLLED for (int i = 0; i < M0; i++) pixels[i] = find_pixel(&job, min((int)row + i, job.m - 1));
#define READ(i, k) read_tap(A_TYPE, &job, images, pixels[i], find_tap(A_TYPE, &job, k))
#else
#define READ(i, k) load_bits(A_TYPE, a + a_offset(&job, batch, min((int)row + i, job.m - 1)) + k * job.a_step)
#endif
    sum_t sums[M0][N0];
    clear(sums);
    for (int k = 0; k < job.k; k++) {
        const sum_t weight = WIDEN(B_TYPE, load_bits(B_TYPE, filter + k * PLAIN_SIZE(B_TYPE)));
        UNROLLED for (int i = 0; i < M0; i++) sums[i][0] = ADD_PRODUCT(WIDEN(A_TYPE, READ(i, k)), weight, sums[i][0]);
    }
    const tile_t tile = {batch, row, column, 0, job.k, batch};
    store_block(&job, &tile, sums, row, column, RUN, RUN);
}
