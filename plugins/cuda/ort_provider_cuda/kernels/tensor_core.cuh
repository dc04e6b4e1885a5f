// Treats float16, bfloat16 and tf32 alike, as 32-bit words. MMA is one of the functions of ptx.cuh.
#pragma once
#include "common.cuh"

// A chunk is the most that one thread can load at once.
enum { PER_WORD = 4 / sizeof(T), CHUNK_WORDS = 4, PER_CHUNK = CHUNK_WORDS * PER_WORD };
// An instruction's rows, columns and depth.
enum { MMA_ROWS = 16, MMA_COLUMNS = 8, MMA_WORDS = 8 };
// Added to a row of shared memory, so that the 8 rows and 4 words of a fragment fill all 32 banks.
enum { SKEW = 4 };

typedef Pack<unsigned, CHUNK_WORDS> Chunk;

// The instruction would cut a float32 short. Rounding halves the error, and removes its bias.
__device__ inline unsigned operand_word(unsigned word) {
    return PER_WORD == 1 ? float_to_tf32(__uint_as_float(word)) : word;
}

// Zeros if `from` is null.
__device__ inline Chunk load_chunk(const T *from) {
    return from ? load<CHUNK_WORDS>(reinterpret_cast<const unsigned *>(from)) : Chunk{};
}

__device__ inline Chunk as_operand(Chunk chunk) {
#pragma unroll
    for (int i = 0; i < CHUNK_WORDS; i++)
        chunk.at[i] = operand_word(chunk.at[i]);
    return chunk;
}
