// The product on tensor cores. Rows of a and columns of b are dense, and aligned to a Chunk.
//
// Four warps each take a quarter of a TILE x TILE tile. While they multiply one stage of shared
// memory, the next step's operands are on their way to registers, and then go into the other stage.
#include "product.cuh"
#include "tensor_core.cuh"

enum { THREADS = 128, QUARTER = TILE / 2, STEP_WORDS = 16, STEP = STEP_WORDS * PER_WORD };
enum { LINE_CHUNKS = STEP_WORDS / CHUNK_WORDS, LINES_AT_ONCE = THREADS / LINE_CHUNKS };
enum { LOADS = TILE / LINES_AT_ONCE, DOWN = QUARTER / MMA_ROWS, ACROSS = QUARTER / MMA_COLUMNS };

struct alignas(Chunk) Stage {
    unsigned a[TILE][STEP_WORDS + SKEW], b[TILE][STEP_WORDS + SKEW];
};

extern "C" __global__ void __launch_bounds__(THREADS) tensor_product(Params p) {
    __shared__ Stage stages[2];
    Tile tile(p, TILE, TILE);
    int line = threadIdx.x / LINE_CHUNKS, chunk = threadIdx.x % LINE_CHUNKS;
    Row rows[LOADS];
    const T *columns[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        rows[i] = Row(p, tile.matrix, tile.row + line + i * LINES_AT_ONCE);
        columns[i] = find_column(p, tile.matrix, tile.column + line + i * LINES_AT_ONCE);
    }
    Chunk next_a[LOADS], next_b[LOADS];
    auto fetch = [&](int first) {
        int k = first + chunk * PER_CHUNK;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            next_a[i] = load_chunk(k < tile.end ? rows[i].find(p, k) : nullptr);
            next_b[i] = load_chunk(k < tile.end && columns[i] ? columns[i] + k : nullptr);
        }
    };

    int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    int top = warp / 2 * QUARTER + g, left = warp % 2 * QUARTER;
    float sums[DOWN][ACROSS][4] = {};
    fetch(tile.begin);
    for (int k = tile.begin, turn = 0; k < tile.end; k += STEP, turn ^= 1) {
        Stage &stage = stages[turn];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            store(&stage.a[line + i * LINES_AT_ONCE][chunk * CHUNK_WORDS], as_operand(next_a[i]));
            store(&stage.b[line + i * LINES_AT_ONCE][chunk * CHUNK_WORDS], as_operand(next_b[i]));
        }
        // One barrier is enough: this stage is next written after the following step's barrier.
        __syncthreads();
        fetch(k + STEP);
#pragma unroll
        for (int first = 0; first < STEP_WORDS; first += MMA_WORDS) {
            int word = first + t;
            unsigned b[ACROSS][2];
#pragma unroll
            for (int j = 0; j < ACROSS; j++) {
                b[j][0] = stage.b[left + j * MMA_COLUMNS + g][word];
                b[j][1] = stage.b[left + j * MMA_COLUMNS + g][word + 4];
            }
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
                int row = top + i * MMA_ROWS;
                unsigned a[4] = {stage.a[row][word], stage.a[row + 8][word], stage.a[row][word + 4],
                                 stage.a[row + 8][word + 4]};
#pragma unroll
                for (int j = 0; j < ACROSS; j++)
                    MMA(sums[i][j], a, b[j]);
            }
        }
    }

    // Through shared memory, a band of rows at a time, so that a warp writes whole rows, and the
    // activation's code appears once.
    static_assert(sizeof(float) * 2 * MMA_ROWS * (TILE + 2 * SKEW) <= sizeof stages);
    auto band = reinterpret_cast<float (*)[TILE + 2 * SKEW]>(stages);
#pragma unroll
    for (int i = 0; i < DOWN; i++) {
        __syncthreads();
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
#pragma unroll
            for (int e = 0; e < 4; e++)
                band[warp / 2 * MMA_ROWS + g + e / 2 * 8][left + j * MMA_COLUMNS + 2 * t + e % 2] =
                    sums[i][j][e];
        __syncthreads();
#pragma unroll 4
        for (int place = threadIdx.x; place < 2 * MMA_ROWS * TILE; place += THREADS) {
            int row = place / TILE, column = place % TILE;
            int first_row = tile.row + row / MMA_ROWS * QUARTER + i * MMA_ROWS;
            deliver(p, tile.matrix, first_row + row % MMA_ROWS, tile.column + column,
                    band[row][column]);
        }
    }
}
