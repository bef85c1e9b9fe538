// From codes in shared memory to wgmma's left operand in registers.

constexpr int STAGE_GROUPS = GROUPS > 1 && GROUP < BLOCK_K ? BLOCK_K / GROUP : 1;

// The scales, or the zero points, of one row in one stage. They stay as they were loaded until their first use, or the
// load would be waited for at once.
struct GroupTable {
    static constexpr int PER_WORD = sizeof(Scale) == 2 && STAGE_GROUPS % 2 == 0 && GROUPS % 2 == 0 ? 2 : 1;
    u32 words[STAGE_GROUPS / PER_WORD];

    void load(const Scale *row, int block) {
#pragma unroll
        for (int i = 0; i < STAGE_GROUPS; i += PER_WORD) {
            int group = block * BLOCK_K / GROUP + i;
            const Scale *source = row + (GROUPS % STAGE_GROUPS ? min(group, GROUPS - PER_WORD) : group);
            words[i / PER_WORD] = sizeof(Scale) * PER_WORD == 2 ? *(const u16 *)source : *(const u32 *)source;
        }
    }
    // Twice the entry for input k of the stage.
    u32 pair(int k) const {
        int group = STAGE_GROUPS > 1 ? k / GROUP : 0;
        u32 word = words[group / PER_WORD];
        if (sizeof(Scale) == 4) return pack(__uint_as_float(word), __uint_as_float(word));
        return __byte_perm(word, 0, group % PER_WORD ? 0x3232 : 0x1010);
    }
};

struct RowTables {
    GroupTable scales, zeros;
};

constexpr u32 MAGIC = BF16 ? 0x43004300 : 0x64006400;  // 128 or 1,024, whose mantissas count in ones

// Two 4-bit codes, in the lowest bits of each half. `zero` is the zero point plus MAGIC.
u32 from_nibbles(u32 codes, u32 zero) {
    if (CODE == INT4) return subtract_pairs(and_or(codes, 0x000F000F, MAGIC), zero);
    // As the sign, the exponent's end and the mantissa's start, e2m1's bits give its value over 2^126 or 2^14.
    if (BF16) return (codes & 0x000F000F) * 0x1040 & 0x81C081C0;
    return multiply_pairs(and_or(codes << 9, 0x0E000E00, codes << 12 & 0x80008000), 0x74007400);
}

// bfloat16 has the range to make up for FP4's 2^126 at no cost: with 2^100 in each scale, and the rest in the sums.
constexpr bool SPLIT_BIAS = CODE == FP4 && BF16;
constexpr u32 SCALE_GAIN = 0x71807180;
constexpr float SUM_GAIN = SPLIT_BIAS ? 0x1p26f : 1;

// Two 8-bit codes, each in both bytes of its half.
u32 from_bytes(u32 codes) {
    if (CODE == INT8) return subtract_pairs(and_or(codes, 0x007F007F, MAGIC), and_or(codes, 0x00800080, MAGIC));
    // Likewise, e4m3's bits give its value over 2^120 or 2^8.
    u32 bits = and_or(codes >> (BF16 ? 4 : 1), BF16 ? 0x07F007F0 : 0x3F803F80, codes & 0x80008000);
    return multiply_pairs(bits, BF16 ? 0x7B807B80 : 0x5C005C00);
}

// 64 inputs from `k` on, as four operands. Of each 8 inputs of its two rows, a thread has pair lane % 4. So four lanes
// read the same bytes and each picks its own, which lets the weights keep their plain layout.
void dequantize(u32 (&a)[16], const Stage &stage, int k, const RowTables (&tables)[2]) {
    u32 place = threadIdx.x % 4;
    int row = swizzle<W_BOX>((threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) * W_BOX);
#pragma unroll
    for (int r = 0; r < 2; r++) {
#pragma unroll
        for (int piece = 0; piece < W_BITS / 2; piece++) {
            int byte = k * W_BITS / 8 + 16 * piece;
            uint4 words = *(const uint4 *)(stage.w[byte / W_BOX] + (row ^ byte % W_BOX) + 8 * r * W_BOX);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                u32 low = half ? words.z : words.x, high = half ? words.w : words.y;
                int i = 2 * piece + half;
                if (W_BITS == 8) {
                    a[2 * i + r] = from_bytes(__byte_perm(low, high, 0x1100 + 0x2222 * place));
                } else {
                    u32 zero = ZEROS ? add_pairs(MAGIC, tables[r].zeros.pair(k + 16 * i)) : MAGIC + 0x00080008;
                    u32 bytes = __byte_perm(low, high, 0x0400 + 0x0101 * place);
                    // A byte times 0x1001 has its upper code at bit 16.
                    a[4 * i + r] = from_nibbles(__dp2a_lo(0x1001u, bytes, 0u), zero);
                    a[4 * i + 2 + r] = from_nibbles(__dp2a_hi(0x1001u, bytes, 0u), zero);
                }
            }
        }
    }
    if (!ROW_SCALES) {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            u32 scale = tables[i % 2].scales.pair(k + i / 4 * 16);
            a[i] = multiply_pairs(a[i], SPLIT_BIAS ? multiply_pairs(scale, SCALE_GAIN) : scale);
        }
    }
}
