// Element types and their conversions. Every program starts with its #defines and then this file.
//
// Operands travel as 32-bit words, each holding as many neighbours along K as fit: one float32, two 16-bit
// floats, four bytes or eight nibbles. Arguments named `type` or `count` are constants, so that each function
// folds to a few instructions.

#pragma OPENCL FP_CONTRACT OFF
// Unrolling is only advice, and some runtimes print a count of such remarks whatever the options.
#pragma clang diagnostic ignored "-Wpass-failed"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll")
#define KERNEL kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void
#define DIVIDE_UP(x, y) (((x) + (y) - 1) / (y))

// Loops run to a bound that the preprocessor knows, and skip what is not wanted. A compiler may unroll before it
// inlines, and a bound that is only a constant argument would then leave the arrays in memory.
#define UP_TO(i, count, most) UNROLLED for (int i = 0; i < (most); i++) if (i < (count))

#define F32 0x120
#define F16 0x110
#define BF16 0x510
#define S8 0x208
#define U8 0x008
#define S4 0x204
#define U4 0x004

#define BITS(type) ((type) & 0xFF)
#define IS_REAL(type) ((type) & 0x100)
#define IS_SIGNED(type) ((type) & 0x200)
#define MASK(type) (0xFFFFFFFFu >> (32 - BITS(type)))
#define PER_WORD(type) (32 / BITS(type))
#define WORDS(type, count) DIVIDE_UP(count, PER_WORD(type))
// In a plain array a nibble has a byte to itself.
#define PLAIN_SIZE(type) DIVIDE_UP(BITS(type), 8)

INLINE float from_f16(ushort bits) {
#if PTX
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return vload_half(0, (const half *)&bits);
#endif
}

INLINE ushort to_f16(float value) {
    ushort bits;
#if PTX
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    vstore_half_rte(value, 0, (half *)&bits);
#endif
    return bits;
}

INLINE float from_bf16(ushort bits) { return as_float((uint)bits << 16); }

INLINE ushort to_bf16(float value) {
    const uint bits = as_uint(value);
    return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE uint load_bits(const int type, global const uchar *element) {
    if (BITS(type) == 32) return *(global const uint *)element;
    if (BITS(type) == 16) return *(global const ushort *)element;
    return *element & MASK(type);
}

INLINE uint bits_at(const int type, const uint *words, int index) {
    return words[index / PER_WORD(type)] >> (index % PER_WORD(type) * BITS(type)) & MASK(type);
}

// Elements must be put in order: the first of each word clears it.
INLINE void put_bits(const int type, uint *words, int index, uint bits) {
    const int word = index / PER_WORD(type), shift = index % PER_WORD(type) * BITS(type);
    words[word] = shift ? words[word] | bits << shift : bits;
}

INLINE int as_level(const int type, uint bits) {
    return IS_SIGNED(type) ? as_int(bits << (32 - BITS(type))) >> (32 - BITS(type)) : (int)bits;
}

INLINE float as_real(const int type, uint bits) {
    return type == F32 ? as_float(bits) : type == F16 ? from_f16(bits) : from_bf16(bits);
}

INLINE uint real_bits(const int type, float value) {
    return type == F32 ? as_uint(value) : type == F16 ? to_f16(value) : to_bf16(value);
}

INLINE void spread(uint *words, uint4 vector) {
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
}

// The place of a word in a reshaped panel's slab, which is `side` blocks of `lines` × `words`; see layout.py.
INLINE int slab_index(
    const int lines, const int words, const int side, const int interleaved, const int along_k,
    int block, int line, int word
) {
    const int runs = along_k ? lines : words, run_length = along_k ? words : lines;
    const int run = along_k ? line : word, within = along_k ? word : line;
    return (interleaved ? run * side + block : block * runs + run) * run_length + within;
}

// An image holds the same bytes as a buffer would, 16 to a texel, folded into rows.
INLINE int2 texel_at(long offset) {
    const uint texel = offset >> 4;
    return (int2)(texel % IMAGE_WIDTH, texel / IMAGE_WIDTH);
}
