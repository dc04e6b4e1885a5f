// Runs a grid on the CPU, one fiber for each thread of a block.
//
// A warp runs as far as it can before the next one starts, and the order of warps and of blocks
// changes from one to the next. So a kernel that lacks a barrier reads poison or stale data.
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "stand_in.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum { MOST_THREADS = 1024, WARP = 32, STACK_SIZE = 64 << 10 };
enum State { READY, AT_EXCHANGE, AT_BARRIER, DONE };

struct Fiber {
    jmp_buf resume;
    char *stack;
    State state;
    int exchanges;
} fibers[MOST_THREADS];

jmp_buf scheduler;
sigjmp_buf on_fault;
int running;
const StandInKernel *kernel;
const void *params;
// Two sets, so that a lane may offer its next value while others still read the last.
alignas(STAND_IN_SLOT) char slots[2][WARP][STAND_IN_SLOT];

void yield(State state) {
    fibers[running].state = state;
    if (!_setjmp(fibers[running].resume))
        _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        kernel->run(params);
        yield(DONE);
    }
}

void start_fiber(Fiber &fiber) {
    ucontext_t context;
    getcontext(&context);
    fiber.stack = static_cast<char *>(malloc(STACK_SIZE));
    context.uc_stack = {fiber.stack, 0, STACK_SIZE};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned thread) {
    running = thread;
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                 thread / blockDim.x / blockDim.y};
    if (_setjmp(scheduler))
        return;
    if (!fibers[running].stack)
        start_fiber(fibers[running]);
    _longjmp(fibers[running].resume, 1);
}

// Until every lane is done or at a barrier. False if only some of them came to an exchange.
bool run_warp(int first, int lanes, bool backwards) {
    for (;;) {
        int exchanging = 0;
        for (int step = 0; step < lanes; step++) {
            int thread = first + (backwards ? lanes - 1 - step : step);
            if (fibers[thread].state <= AT_EXCHANGE)
                resume(thread);
            exchanging += fibers[thread].state == AT_EXCHANGE;
        }
        if (exchanging != WARP)
            return exchanging == 0;
    }
}

const char *run_block(bool backwards) {
    int threads = blockDim.x * blockDim.y * blockDim.z, warps = (threads + WARP - 1) / WARP;
    memset(kernel->shared_begin, STAND_IN_POISON, kernel->shared_end - kernel->shared_begin);
    for (int thread = 0; thread < threads; thread++)
        fibers[thread].state = READY, fibers[thread].exchanges = 0;
    for (;;) {
        for (int step = 0; step < warps; step++) {
            int first = WARP * (backwards ? warps - 1 - step : step);
            if (!run_warp(first, threads - first < WARP ? threads - first : WARP, backwards))
                return "only part of a warp reached a warp-wide instruction";
        }
        int waiting = 0;
        for (int thread = 0; thread < threads; thread++)
            if (fibers[thread].state == AT_BARRIER)
                fibers[thread].state = READY, waiting++;
        if (waiting != threads)
            return waiting ? "only part of a block reached a barrier" : nullptr;
    }
}

const char *run_blocks() {
    static unsigned launches;
    bool flipped = launches++ % 2;
    unsigned long count = 1ul * gridDim.x * gridDim.y * gridDim.z;
    for (unsigned long step = 0; step < count; step++) {
        unsigned long block = flipped ? count - 1 - step : step;
        blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x % gridDim.y),
                    unsigned(block / gridDim.x / gridDim.y)};
        if (const char *problem = run_block((step + flipped) % 2))
            return problem;
    }
    return nullptr;
}

} // namespace

void stand_in_barrier() {
    yield(AT_BARRIER);
}

const char *stand_in_exchange(const void *mine, unsigned long size) {
    auto &set = slots[fibers[running].exchanges++ % 2];
    memcpy(set[running % WARP], mine, size);
    yield(AT_EXCHANGE);
    return set[0];
}

const char *stand_in_run_grid(const StandInKernel *what, dim3 grid, dim3 block, const void *data) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
    static struct sigaction before[5];
    kernel = what, params = data, gridDim = grid, blockDim = block;
    struct sigaction catching = {};
    catching.sa_handler = [](int number) { siglongjmp(on_fault, number); };
    for (int i = 0; i < 5; i++)
        sigaction(signals[i], &catching, &before[i]);
    const char *problem;
    switch (sigsetjmp(on_fault, 1)) {
    case 0:
        problem = run_blocks();
        break;
    case SIGSEGV:
    case SIGBUS:
        problem = "an access outside every allocation";
        break;
    default:
        problem = "a misaligned access, an index past an array's end or a division by zero";
    }
    for (int i = 0; i < 5; i++)
        sigaction(signals[i], &before[i], nullptr);
    return problem;
}
