// The scale and zero point of a quantised operand: one of each per line, or per line and BLOCK values of K.

INLINE float read_scale(const job_t *job, int batch, int line, uint k) {
#ifdef SCALES_TYPE
    return *(global const float *)(job->scales + scales_offset(job, batch, line) + k / BLOCK * job->scales_step);
#else
    return 1.0f;
#endif
}

INLINE int read_zero(const job_t *job, int batch, int line, uint k) {
#ifndef ZEROS_TYPE
    return 0;
#else
    global const uchar *start = job->zeros + zeros_offset(job, batch, line);
#ifdef BLOCK
    return as_level(ZEROS_TYPE, start[k / BLOCK * job->zeros_step]);
#else
    return *(global const int *)start;
#endif
#endif
}

// One of `words`' levels, less `zero`. Conversion instructions are slow, so the level's bits go where they
// count as units in a float's significand, and the leading one is subtracted along with the zero point.
INLINE float level_less(const int type, const uint *words, int index, float zero) {
    const int position = index % PER_WORD(type) * BITS(type), shift = position % 16;
    const uint half_word = words[index / PER_WORD(type)] >> (position - shift);
    const uint sign = IS_SIGNED(type) ? 1 << (BITS(type) - 1) : 0;
    const uint origin = (uint)(127 + 23 - shift) << 23 | sign << shift;
    uint bits;
#if PTX
    // The compiler would take two instructions, since one can hold only a single constant.
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(bits) : "r"(half_word), "r"(MASK(type) << shift), "r"(origin));
#else
    bits = (half_word & MASK(type) << shift) ^ origin;
#endif
    return as_float(bits) - (as_float(origin) + zero);
}
