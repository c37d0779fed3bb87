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

// Where one of a work item's vectors comes from in the next stage, and its first word within a stage. Past the
// matrix's edge that word is NEVER, so that nothing is read: many reads of one line would queue behind each other.
typedef struct { global const uint4 *vector; int word; } source_t;
#define NEVER INT_MAX

typedef struct {
    source_t a[A_COPIES], b[B_COPIES];
    int words;  // of K that remain
#if PATCHES
    global const uchar *images;
    place_t pixels[A_COPIES];
    int k, k_end;  // all of a work item's vectors of `a` start at the same k
#endif
} feed_t;

// Rows of a plain `a` are shuffled within themselves, so that any eight in a column fall in different banks.
INLINE int row_slot(uint row, uint vector) {
    return row * ROW_VECTORS + (vector ^ (row * ROW_VECTORS / 8 % ROW_VECTORS));
}

// The source of a tile's `vector`, given the place of its panel at the first k.
INLINE source_t in_panel(global const uchar *panel, uint vector, bool inside) {
    const uint within = vector % PANEL_VECTORS;
    const int word = within / (PANEL * B_WORDS / 4) * B_WORDS;
    const source_t source = {(global const uint4 *)panel + within, inside ? word : NEVER};
    return source;
}

INLINE feed_t open_feed(const job_t *job, const tile_t *tile) {
    const uint item = get_local_id(0);
    const long skipped = 4L * (tile->k_begin / PER_WORD(B_TYPE));
    feed_t feed;
    feed.words = WORDS(B_TYPE, tile->k_end - tile->k_begin);
    UNROLLED for (int i = 0; i < A_COPIES; i++) {
        const uint vector = item + i * ITEMS;
#if A_RESHAPED
        const int row = tile->row + vector / PANEL_VECTORS * PANEL;
        const long panel = a_offset(job, tile->batch, min(row, job->m - 1) / PANEL);
        feed.a[i] = in_panel(job->a + panel + PANEL * skipped, vector, row < job->m);
#elif PATCHES
        feed.pixels[i] = find_pixel(job, min(tile->row + (int)(vector / ROW_VECTORS), job->m - 1));
        feed.images = job->a + a_offset(job, tile->batch, 0);
        feed.k = tile->k_begin + item % ROW_VECTORS * 4 * PER_WORD(A_TYPE), feed.k_end = tile->k_end;
#else
        const int row = tile->row + vector / ROW_VECTORS, within = vector % ROW_VECTORS;
        const long start = a_offset(job, tile->batch, min(row, job->m - 1));
        feed.a[i].vector = (global const uint4 *)(job->a + start + skipped) + within;
        feed.a[i].word = row < job->m ? 4 * within : NEVER;
#endif
    }
    UNROLLED for (int i = 0; i < B_COPIES; i++) {
        const uint vector = item + i * ITEMS;
        const int column = tile->column + vector / PANEL_VECTORS * PANEL;
        const long panel = b_offset(job, tile->batch, min(column, job->n - 1) / PANEL);
        feed.b[i] = in_panel(job->b + panel + PANEL * skipped, vector, column < job->n);
    }
    return feed;
}

// Copies a vector, or zeros if it is past the `words` that remain, and moves its source on.
INLINE void copy_vector(local uint4 *target, source_t *source, int words, const int advance) {
    const bool inside = source->word < words;
#if ASYNC_COPIES
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"((uint)(size_t)target), "l"((ulong)source->vector), "r"(inside ? 16 : 0) : "memory");
#else
    *target = inside ? *source->vector : (uint4)0;
#endif
    source->vector += advance;
}

#if PATCHES
// One vector of a patch. If it may straddle taps, its values are gathered one by one.
INLINE void copy_patch(local uint4 *target, const job_t *job, const feed_t *feed, place_t pixel) {
#if A_ALIGNED
    const place_t tap = find_tap(A_TYPE, job, feed->k);
    const bool wanted = feed->k < feed->k_end, seen = wanted && in_image(job, pixel, tap);
    source_t source = {(global const uint4 *)(feed->images + (seen ? pixel.offset + tap.offset : 0)), 0};
    if (wanted && !seen && padding(job)) *target = padding(job);
    else copy_vector(target, &source, seen, 0);
#else
    uint words[4];
    UNROLLED for (int j = 0; j < 4 * PER_WORD(A_TYPE); j++) {
        const place_t tap = find_tap(A_TYPE, job, feed->k + j);
        put_bits(A_TYPE, words, j, feed->k + j < feed->k_end ? read_tap(A_TYPE, job, feed->images, pixel, tap) : 0);
    }
    *target = (uint4)(words[0], words[1], words[2], words[3]);
#endif
}
#endif

INLINE void start_stage(const job_t *job, feed_t *feed, local uint4 *stage) {
    const uint item = get_local_id(0);
    UNROLLED for (int i = 0; i < A_COPIES; i++) {
        const uint vector = item + i * ITEMS;
        if (A_VECTORS % ITEMS && vector >= A_VECTORS) continue;
#if A_RESHAPED
        copy_vector(stage + vector, &feed->a[i], feed->words, PANEL_VECTORS);
#elif PATCHES
        copy_patch(stage + row_slot(vector / ROW_VECTORS, vector % ROW_VECTORS), job, feed, feed->pixels[i]);
#else
        const int slot = row_slot(vector / ROW_VECTORS, vector % ROW_VECTORS);
        copy_vector(stage + slot, &feed->a[i], feed->words, ROW_VECTORS);
#endif
    }
    UNROLLED for (int i = 0; i < B_COPIES; i++) {
        const uint vector = item + i * ITEMS;
        if (B_VECTORS % ITEMS && vector >= B_VECTORS) continue;
        copy_vector(stage + A_VECTORS + vector, &feed->b[i], feed->words, PANEL_VECTORS);
    }
    feed->words -= STAGE_WORDS;
#if PATCHES
    feed->k += STAGE_WORDS * PER_WORD(A_TYPE);
#endif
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
