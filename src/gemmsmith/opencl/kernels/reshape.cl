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

KERNEL reshape(PARAMETERS) {
    const job_t job = JOB;
    const uint panels = DIVIDE_UP(job.m, TARGET_PANEL);
    const ulong index = (ulong)(job.first_group + get_group_id(0)) * ITEMS + get_local_id(0);
    const ulong panel_number = index / job.panel_vectors;
    if (panel_number >= (ulong)panels * job.batches) return;
    const uint vector = index - panel_number * job.panel_vectors;
    const uint batch = panel_number / panels, panel = panel_number - (ulong)batch * panels;

    // This inverts slab_index.
    const uint runs = TARGET_ALONG_K ? TARGET_LINES : TARGET_WORDS;
    const uint run_length = TARGET_ALONG_K ? TARGET_WORDS : TARGET_LINES;
    uint words[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        const uint place = vector % (SLAB_WORDS / 4) * 4 + i, within = place % run_length, outer = place / run_length;
        const uint block = TARGET_INTERLEAVED ? outer % TARGET_SIDE : outer / runs;
        const uint run = TARGET_INTERLEAVED ? outer / TARGET_SIDE : outer % runs;
        const uint line = panel * TARGET_PANEL + block * TARGET_LINES + (TARGET_ALONG_K ? run : within);
        const uint word = vector / (SLAB_WORDS / 4) * TARGET_WORDS + (TARGET_ALONG_K ? within : run);
        const uint k = word * PER_WORD(TARGET_TYPE);

        // Clamping instead of branching lets all the reads be in flight at once.
        const uint read_line = min(line, (uint)job.m - 1);
        const uint read_k = min(word, (uint)(job.k - 1) / PER_WORD(TARGET_TYPE)) * PER_WORD(TARGET_TYPE);
        uint bits[PER_WORD(TARGET_TYPE)];
        read_source(bits, &job, source, batch, read_line, read_k);
        const float scale = read_scale(&job, batch, read_line, read_k);
        const int zero = read_zero(&job, batch, read_line, read_k);
        UNROLLED for (int j = 0; j < PER_WORD(TARGET_TYPE); j++) {
            put_bits(TARGET_TYPE, words + i, j, line < job.m && k + j < job.k ? convert(bits[j], scale, zero) : 0);
        }
    }
    const uint4 result = (uint4)(words[0], words[1], words[2], words[3]);
    const long offset = target_offset(&job, batch, panel) + 16L * vector;
#if TARGET_IMAGE
    write_imageui(target, texel_at(offset), result);
#else
    *(global uint4 *)(target + offset) = result;
#endif
}
