// Reductions along K, over the rows of `a` or the columns of `b`. A work-group takes LINES lines, and neighbouring
// work items lie the way that the data does.

#define SLICES (ITEMS / LINES)

typedef struct { int batch, line, slice; bool inside; } share_t;

// Lines past the last one repeat it, since their work items must reach the barrier.
INLINE share_t take_share(const job_t *job, long lines) {
    const int item = get_local_id(0);
    const long number = (long)(job->first_group + get_group_id(0)) * LINES + (ALONG_K ? item / SLICES : item % LINES);
    const long clamped = min(number, job->batches * lines - 1);
    const share_t share = {clamped / lines, clamped % lines, ALONG_K ? item % SLICES : item / LINES, number == clamped};
    return share;
}

INLINE int item_of_slice(int slice) {
    const int item = get_local_id(0);
    return ALONG_K ? item / SLICES * SLICES + slice : slice * LINES + item % LINES;
}

INLINE uint read_value(const job_t *job, global const uchar *start, int row, int k) {
#if PATCHES
    return read_tap(SOURCE_TYPE, job, start, find_pixel(job, row), find_tap(SOURCE_TYPE, job, k));
#else
    return load_bits(SOURCE_TYPE, start + k * job->source_step);
#endif
}

#ifndef TARGET_TYPE

KERNEL sum_lines(PARAMETERS) {
    local long partial[ITEMS];
    const job_t job = JOB;
    const share_t share = take_share(&job, job.m);
    const int row = share.line;
    global const uchar *start = source + source_offset(&job, share.batch, row);
    long sum = 0;
    _Pragma("unroll 8") for (int k = share.slice; k < job.k; k += SLICES) {
        sum += as_level(SOURCE_TYPE, read_value(&job, start, row, k));
    }
    partial[get_local_id(0)] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (share.slice || !share.inside) return;
    for (int slice = 1; slice < SLICES; slice++) sum += partial[item_of_slice(slice)];
    *(global long *)(sums + sums_offset(&job, share.batch, share.line)) = sum;
}

#else

// Rounds each SPAN values of a row to int8, against their largest magnitude. An int8 target has its scales
// beside it; a float target gets the values that the levels stand for.
KERNEL quantize_rows(PARAMETERS) {
    local uint partial[ITEMS];
    const job_t job = JOB;
    share_t share = take_share(&job, (long)job.m * job.spans);
    const int row = share.line / job.spans, first = share.line % job.spans * job.span;
    const int end = first + min(job.span, job.k - first);
    global const uchar *start = source + source_offset(&job, share.batch, row);

    // Magnitudes order as their bits do, with NaN above all, so a NaN reaches the scale and then the whole row.
    uint peak = 0;
    _Pragma("unroll 4") for (int k = first + share.slice; k < end; k += SLICES) {
        const float value = as_real(SOURCE_TYPE, read_value(&job, start, row, k));
        peak = max(peak, as_uint(value) & 0x7FFFFFFF);
    }
    partial[get_local_id(0)] = peak;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!share.inside) return;
    for (int slice = 0; slice < SLICES; slice++) peak = max(peak, partial[item_of_slice(slice)]);
    const float scale = isfinite(as_float(peak)) ? as_float(peak) / 127 : NAN;

    global uchar *written = target + target_offset(&job, share.batch, row);
    _Pragma("unroll 4") for (int k = first + share.slice; k < end; k += SLICES) {
        const float value = as_real(SOURCE_TYPE, read_value(&job, start, row, k));
        const float level = scale > 0 ? clamp(rint(value / scale), -127.0f, 127.0f) : 0;
        if (TARGET_TYPE == F32) ((global float *)written)[k] = level * scale;
        else ((global char *)written)[k] = level;
    }
#ifdef SCALES_TYPE
    if (share.slice == 0) *(global float *)(scales + scales_offset(&job, share.batch, row)) = scale;
#endif
}

#endif
