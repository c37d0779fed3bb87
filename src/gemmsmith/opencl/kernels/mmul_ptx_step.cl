// A step on NVIDIA's tensor cores. One mma.sync takes 16 rows by 8 columns by 8 words of K, whatever the type.
// With g = lane / 4 and t = lane % 4, a lane holds
//   of `a`:   words t and t + 4 of rows g and g + 8, as (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4);
//   of `b`:   words t and t + 4 of column g;
//   of sums:  columns 2t and 2t + 1 of row g, then of row g + 8.
// So a warp is 8 × 4 work items, each with M0 × N0 sums. EMULATED does the same in plain OpenCL C.

#define STEPS (STAGE_WORDS / 8)
#define WARP_M (8 * M0)
#define WARP_N (4 * N0)
#define STRIPS (WARP_M / 16)
#define PIECES (WARP_N / 8)

typedef struct { uint a[STRIPS][4], b[PIECES * 2]; } fragments_t;
typedef struct { sum_t at[STRIPS][PIECES][4]; } sums_t;

INLINE uint warp_top(void) { return (uint)get_local_id(0) / 32 / (TILE_N / WARP_N) * WARP_M; }
INLINE uint warp_left(void) { return (uint)get_local_id(0) / 32 % (TILE_N / WARP_N) * WARP_N; }

// ldmatrix reads four matrices of eight vectors, and each lane names one of those vectors.
INLINE uint a_slot(uint lane, int strip, int step) {
    return row_slot(warp_top() + lane % 16, 2 * step + lane / 16) + 16 * strip * ROW_VECTORS;
}

INLINE uint b_slot(uint lane, int pair, int step) {
    const uint left = warp_left() % (WARP_N % PANEL ? PANEL : 1) + 16 * pair;
    const uint panel = warp_left() / PANEL + left / PANEL, vector = 2 * step + lane / 8 % 2;
    return A_VECTORS + panel * PANEL_VECTORS + vector * PANEL + left % PANEL + lane / 16 * 8 + lane % 8;
}

#if EMULATED
#define READ_MATRICES(words, stage, slot, index, step) \
    UNROLLED for (int matrix = 0; matrix < 4; matrix++) { \
        (words)[matrix] = ((local const uint *)(stage + slot(8 * matrix + lane / 4, index, step)))[lane % 4]; \
    }
#else
#define READ_MATRICES(words, stage, slot, index, step) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"((words)[0]), "=r"((words)[1]), "=r"((words)[2]), "=r"((words)[3]) \
                 : "r"((uint)(size_t)stage + 16 * slot(lane, index, step)) : "memory")
#endif

INLINE fragments_t read_step(local const uint4 *stage, int step) {
    const uint lane = get_local_id(0) % 32;
    fragments_t read;
    UNROLLED for (int i = 0; i < STRIPS; i++) { READ_MATRICES(read.a[i], stage, a_slot, i, step); }
    UNROLLED for (int j = 0; j < PIECES / 2; j++) { READ_MATRICES(read.b + 4 * j, stage, b_slot, j, step); }
    return read;
}

#if EMULATED

INLINE void multiply_step(sums_t *sums, const fragments_t *read, local uint4 *spare) {
    const int item = get_local_id(0), lane = item % 32;
    local fragments_t *warp = (local fragments_t *)spare + (item - lane);
    warp[lane] = *read;
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("nounroll") for (int index = 0; index < STRIPS * PIECES * 4 * 8; index++) {
        const int i = index / (32 * PIECES), j = index / 32 % PIECES, sum = index / 8 % 4, word = index % 8;
        const uint left = warp[lane / 4 * 4 + word % 4].a[i][sum / 2 + word / 4 * 2];
        const uint right = warp[(lane % 4 * 2 + sum % 2) * 4 + word % 4].b[2 * j + word / 4];
        for (int unit = 0; unit < PER_WORD(B_TYPE) / UNIT_DEPTH; unit++) {
            sums->at[i][j][sum] = multiply_add(a_unit(&left, unit), unit_at(B_TYPE, &right, unit), sums->at[i][j][sum]);
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

#else

#if IS_REAL(A_TYPE)
#define SUM "+f"
#else
#define SUM "+r"
#endif

INLINE void multiply_step(sums_t *sums, const fragments_t *read, local uint4 *spare) {
    UNROLLED for (int j = 0; j < PIECES; j++) {
        UNROLLED for (int turn = 0; turn < STRIPS; turn++) {
            const int i = j % 2 ? STRIPS - 1 - turn : turn;
            sum_t *four = sums->at[i][j];
            asm volatile(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : SUM(four[0]), SUM(four[1]), SUM(four[2]), SUM(four[3])
                         : "r"(read->a[i][0]), "r"(read->a[i][1]), "r"(read->a[i][2]), "r"(read->a[i][3]),
                           "r"(read->b[2 * j]), "r"(read->b[2 * j + 1]));
        }
    }
}

#endif
