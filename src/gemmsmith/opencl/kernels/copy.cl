// A dense, native-order copy of m lines of n elements, each of SIZE bytes and aligned to none of them.

KERNEL copy_elements(PARAMETERS) {
    const job_t job = JOB;
    const long index = (long)(job.first_group + get_group_id(0)) * ITEMS + get_local_id(0);
    if (index >= (long)job.m * job.n) return;
    global const uchar *element = source + source_offset(&job, index / job.n, index % job.n);
    global uchar *copy = target + target_offset(&job, 0, 0) + index * SIZE;
    UNROLLED for (int i = 0; i < SIZE; i++) copy[i] = element[SWAPPED ? SIZE - 1 - i : i];
}
