/* MurmurHash3 x86_32 with seed 0, giving the same result on any byte order. */

#include <stddef.h>
#include <stdint.h>

static inline uint32_t
rotate_left(uint32_t word, int bits)
{
    return word << bits | word >> (32 - bits);
}

static inline uint32_t
scramble(uint32_t word)
{
    return rotate_left(word * 0xCC9E2D51u, 15) * 0x1B873593u;
}

static inline uint32_t
murmur3(const char *data, size_t length)
{
    const uint8_t *at = (const uint8_t *)data;
    uint32_t hash = 0;

    for (size_t words = length / 4; words > 0; words--, at += 4) {
        uint32_t word = at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
        hash = rotate_left(hash ^ scramble(word), 13) * 5 + 0xE6546B64u;
    }

    uint32_t tail = 0;
    for (size_t left = length % 4; left > 0; left--) {
        tail = tail << 8 | at[left - 1];
    }
    hash ^= scramble(tail) ^ (uint32_t)length;

    hash = (hash ^ hash >> 16) * 0x85EBCA6Bu;
    hash = (hash ^ hash >> 13) * 0xC2B2AE35u;
    return hash ^ hash >> 16;
}
