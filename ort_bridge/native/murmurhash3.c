/* Austin Appleby's MurmurHash3, in its three variants. */
#include <string.h>

#include "internal.h"

static uint32_t rotate32(uint32_t x, int bits) {
    return x << bits | x >> (32 - bits);
}

static uint64_t rotate64(uint64_t x, int bits) {
    return x << bits | x >> (64 - bits);
}

static uint32_t avalanche32(uint32_t h) {
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    return h ^ h >> 16;
}

static uint64_t avalanche64(uint64_t h) {
    h = (h ^ h >> 33) * 0xff51afd7ed558ccdu;
    h = (h ^ h >> 33) * 0xc4ceb9fe1a85ec53u;
    return h ^ h >> 33;
}

/* Copies the last, partial block and pads it with zeros. A zero word scrambles to zero, so the
 * padding leaves the state alone and the tail needs no case for each length. */
static void read_tail(void *block, size_t block_size, const void *data, uint64_t size) {
    size_t rest = size % block_size;
    memset(block, 0, block_size);
    if (rest)
        memcpy(block, (const char *)data + (size - rest), rest);
}

static uint32_t scramble_32(uint32_t word) {
    return rotate32(word * 0xcc9e2d51u, 15) * 0x1b873593u;
}

uint32_t ortb_murmurhash3_x86_32(const void *data, uint64_t size, uint32_t seed) {
    uint32_t h = seed, word;
    for (uint64_t at = 0; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, (const char *)data + at, sizeof word);
        h = rotate32(h ^ scramble_32(word), 13) * 5 + 0xe6546b64u;
    }
    read_tail(&word, sizeof word, data, size);
    return avalanche32(h ^ scramble_32(word) ^ (uint32_t)size);
}

static uint32_t scramble_x86(uint32_t word, int lane) {
    static const uint32_t factors[4] = {0x239b961bu, 0xab0e9789u, 0x38b34ae5u, 0xa1e38b93u};
    return rotate32(word * factors[lane], 15 + lane) * factors[(lane + 1) % 4];
}

static void blend_x86(uint32_t h[4]) {
    h[0] += h[1] + h[2] + h[3];
    for (int lane = 1; lane < 4; lane++)
        h[lane] += h[0];
}

void ortb_murmurhash3_x86_128(const void *data, uint64_t size, uint32_t seed, uint8_t *out_hash) {
    static const uint32_t addends[4] = {0x561ccd1bu, 0x0bcaa747u, 0x96cd1c35u, 0x32ac3b17u};
    uint32_t h[4] = {seed, seed, seed, seed}, block[4];
    for (uint64_t at = 0; at + sizeof block <= size; at += sizeof block) {
        memcpy(block, (const char *)data + at, sizeof block);
        for (int lane = 0; lane < 4; lane++) {
            uint32_t mixed = rotate32(h[lane] ^ scramble_x86(block[lane], lane), 19 - 2 * lane);
            h[lane] = (mixed + h[(lane + 1) % 4]) * 5 + addends[lane];
        }
    }
    read_tail(block, sizeof block, data, size);
    for (int lane = 0; lane < 4; lane++)
        h[lane] ^= scramble_x86(block[lane], lane) ^ (uint32_t)size;
    blend_x86(h);
    for (int lane = 0; lane < 4; lane++)
        h[lane] = avalanche32(h[lane]);
    blend_x86(h);
    memcpy(out_hash, h, sizeof h);
}

static uint64_t scramble_x64(uint64_t word, int lane) {
    static const uint64_t factors[2] = {0x87c37b91114253d5u, 0x4cf5ad432745937fu};
    return rotate64(word * factors[lane], 31 + 2 * lane) * factors[1 - lane];
}

void ortb_murmurhash3_x64_128(const void *data, uint64_t size, uint32_t seed, uint8_t *out_hash) {
    uint64_t low = seed, high = seed, block[2];
    for (uint64_t at = 0; at + sizeof block <= size; at += sizeof block) {
        memcpy(block, (const char *)data + at, sizeof block);
        low = (rotate64(low ^ scramble_x64(block[0], 0), 27) + high) * 5 + 0x52dce729u;
        high = (rotate64(high ^ scramble_x64(block[1], 1), 31) + low) * 5 + 0x38495ab5u;
    }
    read_tail(block, sizeof block, data, size);
    low ^= scramble_x64(block[0], 0) ^ size;
    high ^= scramble_x64(block[1], 1) ^ size;
    low += high;
    high = avalanche64(high + low);
    low = avalanche64(low) + high;
    memcpy(out_hash, (uint64_t[]){low, high + low}, sizeof block);
}
