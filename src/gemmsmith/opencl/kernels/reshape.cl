// Writes `source` in the layout and type of `target`, with zeros past its m lines and k values. Each work item
// makes 16 bytes. The source is a plain array or itself reshaped; quantised values may become reals on the way.

#if SOURCE_IMAGE
#define SOURCE_MEMORY read_only image2d_t
#else
#define SOURCE_MEMORY global const uchar *
#endif

#define SLAB_WORDS (TARGET_LINES * TARGET_WORDS * TARGET_SIDE)
#define TARGET_PANEL (TARGET_LINES * TARGET_SIDE)

// The values at `k` and after, as many as one word of the target takes, as bits of the source's type.
INLINE void read_source(uint *bits, const job_t *job, SOURCE_MEMORY source, int batch, uint line, uint k) {
#if SOURCE_RESHAPED
    const uint block = line / SOURCE_LINES, word = k / PER_WORD(SOURCE_TYPE);
    const long slab = (long)(word / SOURCE_WORDS) * (SOURCE_LINES * SOURCE_WORDS * SOURCE_SIDE);
    const int index = slab_index(SOURCE_SLAB, block % SOURCE_SIDE, line % SOURCE_LINES, word % SOURCE_WORDS);
    const long offset = source_offset(job, batch, block / SOURCE_SIDE) + 4 * (slab + index);
#if SOURCE_IMAGE
    const uint4 texel = read_imageui(source, texel_at(offset));
    const uint stored = index & 2 ? (index & 1 ? texel.w : texel.z) : (index & 1 ? texel.y : texel.x);
#else
    const uint stored = *(global const uint *)(source + offset);
#endif
    // Reshaped data is only ever widened, so all of these values lie in one word.
    UNROLLED for (int i = 0; i < PER_WORD(TARGET_TYPE); i++) {
        bits[i] = stored >> ((k + i) % PER_WORD(SOURCE_TYPE) * BITS(SOURCE_TYPE)) & MASK(SOURCE_TYPE);
    }
#else
    global const uchar *start = source + source_offset(job, batch, line);
    UNROLLED for (int i = 0; i < PER_WORD(TARGET_TYPE); i++) {
        bits[i] = load_bits(SOURCE_TYPE, start + min(k + i, (uint)job->k - 1) * job->source_step);
    }
#endif
}

INLINE uint convert(uint bits, float scale, int zero) {
    if (SOURCE_TYPE == TARGET_TYPE) return bits;
    if (IS_REAL(SOURCE_TYPE)) return real_bits(TARGET_TYPE, as_real(SOURCE_TYPE, bits));
    if (IS_REAL(TARGET_TYPE)) return real_bits(TARGET_TYPE, scale * (as_level(SOURCE_TYPE, bits) - zero));
    return as_level(SOURCE_TYPE, bits) & MASK(TARGET_TYPE);
}

// The line within its panel and the word of K of a vector's `index`th word. This inverts slab_index.
INLINE uint2 line_and_word(uint vector, int index) {
    const uint runs = TARGET_ALONG_K ? TARGET_LINES : TARGET_WORDS;
    const uint run_length = TARGET_ALONG_K ? TARGET_WORDS : TARGET_LINES;
    const uint slab = vector / (SLAB_WORDS / 4), place = vector % (SLAB_WORDS / 4) * 4 + index;
    const uint within = place % run_length, outer = place / run_length;
    const uint block = TARGET_INTERLEAVED ? outer % TARGET_SIDE : outer / runs;
    const uint run = TARGET_INTERLEAVED ? outer / TARGET_SIDE : outer % runs;
    const uint line = TARGET_ALONG_K ? run : within, word = TARGET_ALONG_K ? within : run;
    return (uint2)(block * TARGET_LINES + line, slab * TARGET_WORDS + word);
}

INLINE uint make_word(const job_t *job, SOURCE_MEMORY source, int batch, uint line, uint word) {
    // Clamping instead of branching lets all of a work item's reads be in flight at once.
    const uint read_line = min(line, (uint)job->m - 1);
    const uint read_k = min(word, (uint)(job->k - 1) / PER_WORD(TARGET_TYPE)) * PER_WORD(TARGET_TYPE);
    uint bits[PER_WORD(TARGET_TYPE)], made = 0;
    read_source(bits, job, source, batch, read_line, read_k);
    const float scale = read_scale(job, batch, read_line, read_k);
    const int zero = read_zero(job, batch, read_line, read_k);
    UNROLLED for (int i = 0; i < PER_WORD(TARGET_TYPE); i++) {
        const bool inside = line < job->m && word * PER_WORD(TARGET_TYPE) + i < job->k;
        put_bits(TARGET_TYPE, &made, i, inside ? convert(bits[i], scale, zero) : 0);
    }
    return made;
}

INLINE uint4 make_vector(const job_t *job, SOURCE_MEMORY source, int batch, uint first_line, uint vector) {
#if !SOURCE_RESHAPED && SOURCE_TYPE == TARGET_TYPE && BITS(TARGET_TYPE) >= 8 && TARGET_ALONG_K && TARGET_WORDS % 4 == 0
    // The 16 bytes may lie ready in the source.
    const uint2 first = line_and_word(vector, 0);
    const uint line = first_line + first.x;
    const bool inside = line < job->m && (first.y + 4) * PER_WORD(TARGET_TYPE) <= job->k;
    if (inside && job->source_step == PLAIN_SIZE(SOURCE_TYPE)) {
        global const uchar *start = source + source_offset(job, batch, line) + 4L * first.y;
        if ((size_t)start % 16 == 0) return *(global const uint4 *)start;
    }
#endif
    uint words[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        const uint2 at = line_and_word(vector, i);
        words[i] = make_word(job, source, batch, first_line + at.x, at.y);
    }
    return (uint4)(words[0], words[1], words[2], words[3]);
}

KERNEL reshape(PARAMETERS) {
    const job_t job = JOB;
    const uint panels = DIVIDE_UP(job.m, TARGET_PANEL);
    const ulong index = (ulong)(job.first_group + get_group_id(0)) * ITEMS + get_local_id(0);
    const ulong panel_number = index / job.panel_vectors;
    if (panel_number >= (ulong)panels * job.batches) return;
    const uint vector = index - panel_number * job.panel_vectors;
    const uint batch = panel_number / panels, panel = panel_number - (ulong)batch * panels;

    const uint4 made = make_vector(&job, source, batch, panel * TARGET_PANEL, vector);
    const long offset = target_offset(&job, batch, panel) + 16L * vector;
#if TARGET_IMAGE
    write_imageui(target, texel_at(offset), made);
#else
    *(global uint4 *)(target + offset) = made;
#endif
}
