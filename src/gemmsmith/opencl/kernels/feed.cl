// Copying tiles into local memory, 16 bytes at a time. A stage holds STAGE_WORDS words of K for each row of the
// tile, and then for each column. Reshaped operands have panels of PANEL lines, which keep their order there.

#define PANEL 32
#define PANEL_VECTORS (PANEL * STAGE_WORDS / 4)
#define ROW_VECTORS (STAGE_WORDS / 4)
#define A_VECTORS (TILE_M * STAGE_WORDS / 4)
#define B_VECTORS (TILE_N * STAGE_WORDS / 4)
#define STAGE_VECTORS (A_VECTORS + B_VECTORS)
#define A_COPIES DIVIDE_UP(A_VECTORS, ITEMS)
#define B_COPIES DIVIDE_UP(B_VECTORS, ITEMS)

#define TEXT(x) #x
#define AWAIT_PTX(pending) asm volatile("cp.async.wait_group " TEXT(pending) ";" ::: "memory")

// This work item's sources for the next stage, and the words of K that remain from there.
typedef struct {
    global const uint4 *a[A_COPIES], *b[B_COPIES];
    int words;
} feed_t;

// Rows of a plain `a` are shuffled within themselves, so that any eight in a column fall in different banks.
INLINE int row_slot(uint row, uint vector) {
    return row * ROW_VECTORS + (vector ^ (row * ROW_VECTORS / 8 % ROW_VECTORS));
}

INLINE feed_t open_feed(const job_t *job, const tile_t *tile) {
    const uint item = get_local_id(0);
    const long first_word = tile->k_begin / PER_WORD(B_TYPE);
    feed_t feed;
    feed.words = WORDS(B_TYPE, tile->k_end - tile->k_begin);
    UNROLLED for (int i = 0; i < A_COPIES; i++) {
        const uint vector = item + i * ITEMS;
#if A_RESHAPED
        const int panel = min(tile->row + (int)(vector / PANEL_VECTORS) * PANEL, job->m - 1) / PANEL;
        const long start = a_offset(job, tile->batch, panel) + 4 * PANEL * first_word;
        feed.a[i] = (global const uint4 *)(job->a + start) + vector % PANEL_VECTORS;
#else
        const int row = min(tile->row + (int)(vector / ROW_VECTORS), job->m - 1);
        const long start = a_offset(job, tile->batch, row) + 4 * first_word;
        feed.a[i] = (global const uint4 *)(job->a + start) + vector % ROW_VECTORS;
#endif
    }
    UNROLLED for (int i = 0; i < B_COPIES; i++) {
        const uint vector = item + i * ITEMS;
        const int panel = min(tile->column + (int)(vector / PANEL_VECTORS) * PANEL, job->n - 1) / PANEL;
        const long start = b_offset(job, tile->batch, panel) + 4 * PANEL * first_word;
        feed.b[i] = (global const uint4 *)(job->b + start) + vector % PANEL_VECTORS;
    }
    return feed;
}

// A source that is not `valid` is not touched, and gives zeros.
INLINE void copy_vector(local uint4 *target, global const uint4 *source, bool valid) {
#if ASYNC_COPIES
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"((uint)(size_t)target), "l"((ulong)source), "r"(valid ? 16 : 0) : "memory");
#else
    *target = valid ? *source : (uint4)0;
#endif
}

// The first word of K in one of a panel's vectors.
INLINE int panel_word(uint vector) { return vector % PANEL_VECTORS / (PANEL * B_WORDS / 4) * B_WORDS; }

INLINE void start_stage(feed_t *feed, local uint4 *stage) {
    const uint item = get_local_id(0);
    UNROLLED for (int i = 0; i < A_COPIES; i++) {
        const uint vector = item + i * ITEMS;
        if (A_VECTORS % ITEMS && vector >= A_VECTORS) break;
#if A_RESHAPED
        copy_vector(stage + vector, feed->a[i], panel_word(vector) < feed->words);
        feed->a[i] += PANEL_VECTORS;
#else
        const int within = vector % ROW_VECTORS;
        copy_vector(stage + row_slot(vector / ROW_VECTORS, within), feed->a[i], 4 * within < feed->words);
        feed->a[i] += ROW_VECTORS;
#endif
    }
    UNROLLED for (int i = 0; i < B_COPIES; i++) {
        const uint vector = item + i * ITEMS;
        if (B_VECTORS % ITEMS && vector >= B_VECTORS) break;
        copy_vector(stage + A_VECTORS + vector, feed->b[i], panel_word(vector) < feed->words);
        feed->b[i] += PANEL_VECTORS;
    }
    feed->words -= STAGE_WORDS;
#if ASYNC_COPIES
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Makes every stage but the last `pending` that were started visible to the whole work-group.
#if ASYNC_COPIES
#define AWAIT_STAGES(pending) AWAIT_PTX(pending); barrier(CLK_LOCAL_MEM_FENCE)
#else
#define AWAIT_STAGES(pending) barrier(CLK_LOCAL_MEM_FENCE)
#endif
