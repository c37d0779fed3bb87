// One multiply step. A unit is what it takes from each side: one float, or a word of four bytes.

#if IS_REAL(A_TYPE)

#define UNIT_DEPTH 1
typedef float unit_t;

INLINE unit_t unit_at(const int type, const uint *words, int index) {
    return as_real(type, bits_at(type, words, index));
}

INLINE unit_t a_unit(const uint *words, int index) { return unit_at(A_TYPE, words, index); }

INLINE sum_t multiply_add(unit_t a, unit_t b, sum_t sum) {
#if FUSED_MULTIPLY_ADD
    return fma(a, b, sum);
#else
    return a * b + sum;  // without the instruction, fma is a long software routine
#endif
}

#else

#define UNIT_DEPTH 4
#define WRAPPING_ADD(x, y) as_int(as_uint(x) + as_uint(y))
typedef uint unit_t;

#if IS_SIGNED(B_TYPE)
#define B_BYTES as_char4
#define B_PTX "s32"
#else
#define B_BYTES as_uchar4
#define B_PTX "u32"
#endif

// Under FLIP_A the hardware takes one sign only, so `a` is shifted by 128 and `finish` takes that off again.
#if (IS_SIGNED(A_TYPE) != 0) != FLIP_A
#define A_BYTES as_char4
#define A_PTX "s32"
#else
#define A_BYTES as_uchar4
#define A_PTX "u32"
#endif

INLINE unit_t unit_at(const int type, const uint *words, int index) {
    if (BITS(type) == 8) return words[index];
    uint bytes = words[index / 2] >> (index % 2 * 16) & 0xFFFF;
    bytes = (bytes | bytes << 8) & 0x00FF00FF;
    bytes = (bytes | bytes << 4) & 0x0F0F0F0F;
    return IS_SIGNED(type) ? bytes | (bytes & 0x08080808) * 0x1E : bytes;
}

INLINE unit_t a_unit(const uint *words, int index) { return words[index] ^ (FLIP_A ? 0x80808080u : 0); }

#if DOT_ARM && defined(cl_arm_integer_dot_product_int8)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif

INLINE sum_t multiply_add(unit_t a, unit_t b, sum_t sum) {
#if DOT_PTX
    asm("dp4a." A_PTX "." B_PTX " %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#elif DOT_ARM
    return WRAPPING_ADD(sum, arm_dot(A_BYTES(a), B_BYTES(b)));
#elif DOT_KHR && defined(__opencl_c_integer_dot_product_input_4x8bit)
    return WRAPPING_ADD(sum, dot(A_BYTES(a), B_BYTES(b)));
#else
    const int4 products = convert_int4(A_BYTES(a)) * convert_int4(B_BYTES(b));
    return WRAPPING_ADD(sum, products.x + products.y + products.z + products.w);
#endif
}

#endif

#ifdef M0
INLINE void clear(sum_t sums[M0][N0]) {
    UNROLLED for (int i = 0; i < M0; i++) {
        UNROLLED for (int j = 0; j < N0; j++) sums[i][j] = 0;
    }
}
#endif
