// Mali's matrix instruction. Sixteen consecutive work items cooperate, and lane 4r + c receives
// sum + Σ a(4r + q) · b(4q + c) over q = 0…3. So a lane reads rows r of `a` at depth c, reads columns c of `b`
// at depth r, and ends with the sums of rows r and columns c.

#if IS_REAL(A_TYPE)
#define AS_OPERAND(unit) (unit)
#define AS_SUM(sum) (sum)
#elif IS_SIGNED(B_TYPE)
#define AS_OPERAND as_char4
#define AS_SUM as_int
#else
#define AS_OPERAND as_uchar4
#define AS_SUM as_uint
#endif

#if EMULATED
// Barriers in unrolled loops take some compilers minutes.
#define EACH _Pragma("nounroll") for

INLINE sum_t matrix_multiply(unit_t a, unit_t b, sum_t sum, local unit_t *exchange) {
    const int item = get_local_id(0), first = item / 16 * 16, r = item % 16 / 4, c = item % 4;
    exchange[item] = a;
    exchange[ITEMS + item] = b;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED for (int q = 0; q < 4; q++) {
        sum = multiply_add(exchange[first + 4 * r + q], exchange[ITEMS + first + 4 * q + c], sum);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return sum;
}
#else
#pragma OPENCL EXTENSION cl_arm_matrix_multiply : enable
#define EACH UNROLLED for
#define matrix_multiply(a, b, sum, exchange) arm_matrix_multiply(AS_OPERAND(a), AS_OPERAND(b), AS_SUM(sum))
#endif

KERNEL mmul_arm(PARAMETERS) {
#if EMULATED
    local unit_t exchange[2 * ITEMS];
#endif
    const job_t job = JOB;
    const tile_t tile = locate(&job);
    const int item = get_local_id(0), team = item / 16, r = item % 16 / 4, c = item % 4;
    const int row = tile.row + (team / (GROUP_N / 4) * 4 + r) * M0;
    const int column = tile.column + (team % (GROUP_N / 4) * 4 + c) * N0;

    // Lanes outside the matrix still feed the others, so they stay, reading its last row or column.
    const cursor_t cursor = open_blocks(&job, tile.batch, row, column);
    sum_t sums[M0][N0];
    clear(sums);
    for (int k = tile.k_begin; k < tile.k_end; k += 4 * K0) {
        uint a_words[M0 * A_RUN], b_words[N0 * B_RUN] = {0};
        read_a(a_words, &job, &cursor, k + c * K0, tile.k_end);
        if (k + r * K0 < tile.k_end) read_b(b_words, &job, b, &cursor, k + r * K0, tile.k_end);
        EACH (int index = 0; index < K0 / UNIT_DEPTH * M0 * N0; index++) {
            const int unit = index / (M0 * N0), i = index / N0 % M0, j = index % N0;
            const unit_t left = a_unit(a_words + i * A_RUN, unit), right = unit_at(B_TYPE, b_words + j * B_RUN, unit);
            sums[i][j] = matrix_multiply(left, right, sums[i][j], exchange);
        }
    }
    store_block(&job, &tile, sums, row, column, RUN, RUN);
}
