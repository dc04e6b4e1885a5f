// A libcuda.so.1 that runs on the CPU, and is stricter than the real one wherever it can be.
//
// Work waits in its stream until something must have it done. Device addresses carry a tag that the
// host cannot dereference; their memory starts as poison and ends at a guard page.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "stand_in.h"

using Work = std::function<void()>;

struct CUctx_st {
    int device;
};
struct CUgraphNode_st {
    size_t position;
    bool is_kernel;
};
struct CUgraph_st {
    std::vector<Work> work;
    std::deque<CUgraphNode_st> nodes;
    CUgraphNode last = nullptr;
};
struct CUgraphExec_st {
    std::vector<Work> work;
    CUgraph original;
};
struct CUstream_st {
    CUcontext context;
    std::deque<Work> queue;
    size_t done = 0;
    CUgraph capture = nullptr;
    bool capture_failed = false;
};
struct CUevent_st {
    CUstream stream = nullptr;
    size_t position = 0;
};
struct CUfunc_st {
    const StandInKernel *kernel;
    CUcontext context;
};
struct CUmod_st : CUfunc_st {};

namespace {

constexpr uint64_t TAG = 0x0D5Aull << 48, ADDRESS_MASK = (1ull << 48) - 1;
constexpr size_t ALIGNMENT =
    16; // the real driver gives 256, but then overruns would miss the guard

struct Allocation {
    size_t size, mapped;
    char *mapping;
    CUcontext context;
};

std::recursive_mutex mutex;
pid_t started_in;
CUresult fatal;
CUctx_st contexts[8];
thread_local std::vector<CUcontext> context_stack;
thread_local int captures_open;
void (*on_capture)();
// Never destroyed, since Python may free tensors after static destructors have run.
auto &allocations = *new std::map<uint64_t, Allocation>;
auto &pinned = *new std::map<uint64_t, size_t>;
auto &streams = *new std::set<CUstream>;
auto &graphs = *new std::set<CUgraph>;
auto &counters = *new std::map<std::string, long>;

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? atol(text) : otherwise;
}

// For timing the host: a launch is checked, and then nothing is queued.
const bool kernels_are_stubs = setting("STAND_IN_STUBS", 0);

CUresult refuse(CUresult status, const std::string &why) {
    fprintf(stderr, "stand-in driver: %s\n", why.c_str());
    return status;
}

#define REQUIRE(condition, status)                                                                 \
    if (!(condition))                                                                              \
    return refuse(status, std::string(__func__) + " needs " #condition)
#define STARTED                                                                                    \
    std::lock_guard lock(mutex);                                                                   \
    counters[__func__]++;                                                                          \
    REQUIRE(started_in == getpid(), CUDA_ERROR_NOT_INITIALIZED)
#define IN_CONTEXT                                                                                 \
    STARTED;                                                                                       \
    REQUIRE(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);                                   \
    if (fatal)                                                                                     \
    return fatal
#define ON_STREAM(stream)                                                                          \
    IN_CONTEXT;                                                                                    \
    stream = resolve(stream);                                                                      \
    REQUIRE(streams.count(stream) && stream->context == context_stack.back(),                      \
            CUDA_ERROR_INVALID_HANDLE)
#define NOT_CAPTURING REQUIRE(!captures_open, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

CUstream new_stream() {
    return *streams.insert(new CUstream_st{context_stack.back(), {}}).first;
}

CUstream resolve(CUstream stream) {
    static std::map<CUcontext, CUstream> defaults;
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
        return stream;
    CUstream &found = defaults[context_stack.back()];
    return found ? found : found = new_stream();
}

CUresult enqueue(CUstream stream, Work work, bool is_kernel = false) {
    REQUIRE(!stream->capture_failed, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    if (CUgraph graph = stream->capture) {
        graph->last = &graph->nodes.emplace_back(CUgraphNode_st{graph->work.size(), is_kernel});
        graph->work.push_back(std::move(work));
    } else if (work) {
        stream->queue.push_back(std::move(work));
    }
    return CUDA_SUCCESS;
}

CUresult drain(CUstream stream, size_t position = SIZE_MAX) {
    while (!stream->queue.empty() && stream->done < position && !fatal) {
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        work();
        stream->done++;
    }
    return fatal;
}

char *untagged(uint64_t address) {
    return reinterpret_cast<char *>(address & ADDRESS_MASK);
}

const std::pair<const uint64_t, Allocation> *holding(uint64_t address, size_t size) {
    auto found = allocations.upper_bound(address);
    if (found == allocations.begin())
        return nullptr;
    --found;
    return address + size <= found->first + found->second.size ? &*found : nullptr;
}

bool is_pinned(const void *memory, size_t size) {
    auto found = pinned.upper_bound(uint64_t(memory));
    return found != pinned.begin() &&
           (--found, uint64_t(memory) + size <= found->first + found->second);
}

void fail(const std::string &why) {
    fatal = refuse(CUDA_ERROR_ILLEGAL_ADDRESS, why);
}

// Memory may be freed between the queuing of a copy, or its capture, and its turn.
Work copying(uint64_t target, uint64_t source, size_t size) {
    return [=] {
        for (uint64_t side : {target, source})
            if (side > ADDRESS_MASK ? !holding(side, size) : !is_pinned(untagged(side), size))
                return fail("a copy uses memory that has been freed");
        memcpy(untagged(target), untagged(source), size);
    };
}

void run_kernel(CUfunc_st function, dim3 grid, dim3 block, std::vector<uint64_t> params) {
    std::string name = std::string("kernel ") + function.kernel->name + ": ";
    std::vector<const std::pair<const uint64_t, Allocation> *> used;
    for (uint64_t &word : params) {
        if ((word & ~ADDRESS_MASK) != TAG)
            continue;
        used.push_back(holding(word, 0));
        if (!used.back() || used.back()->second.context != function.context)
            return fail(name + "a pointer to freed memory, or to another GPU's");
        word &= ADDRESS_MASK;
    }
    counters["kernels run"]++;
    if (const char *problem = stand_in_run_grid(function.kernel, grid, block, params.data()))
        return fail(name + problem);
    for (auto *entry : used)
        for (char *edge : {untagged(entry->first) - 1, untagged(entry->first) + entry->second.size})
            if (edge < entry->second.mapping + entry->second.mapped - getpagesize() &&
                *edge != char(STAND_IN_POISON))
                return fail(name + "a write just outside an allocation");
}

} // namespace

extern "C" {

// Takes the place of a library's function, when kernels are stubs.
int stand_in_succeed() {
    return 0;
}

long stand_in_counter(const char *name) {
    std::lock_guard lock(mutex);
    return counters[name];
}

// Those of the calling thread.
int stand_in_open_captures() {
    return captures_open;
}

// The function is called once, when a capture has just begun and other threads may use the driver.
void stand_in_on_capture(void (*function)()) {
    on_capture = function;
}

// Where the host may read device memory, for the doubles of libraries. Null if it is not all there.
void *stand_in_memory(uint64_t address, size_t size) {
    std::lock_guard lock(mutex);
    return holding(address, size) ? untagged(address) : nullptr;
}

// Names a cubin by a hash of its bytes, which end with one of ELF's two tables.
uint64_t stand_in_image_key(const void *image) {
    auto *header = static_cast<const Elf64_Ehdr *>(image);
    size_t size = std::max(header->e_phoff + header->e_phnum * header->e_phentsize,
                           header->e_shoff + header->e_shnum * header->e_shentsize);
    return std::hash<std::string_view>()({static_cast<const char *>(image), size});
}

CUresult cuDriverGetVersion(int *version) {
    *version = setting("STAND_IN_DRIVER", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    std::lock_guard lock(mutex);
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    if (!setting("STAND_IN_GPUS", 1))
        return CUDA_ERROR_NO_DEVICE;
    if (!started_in)
        started_in = getpid();
    return started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGetCount(int *count) {
    STARTED;
    *count = setting("STAND_IN_GPUS", 1);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    STARTED;
    REQUIRE(ordinal >= 0 && ordinal < setting("STAND_IN_GPUS", 1), CUDA_ERROR_INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice) {
    STARTED;
    snprintf(name, length, "Stand-in GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    STARTED;
    long sm = setting("STAND_IN_SM", 90);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *value = sm / 10;
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        *value = sm % 10;
        break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = setting("STAND_IN_MULTIPROCESSORS", 4);
        break;
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    STARTED;
    contexts[device].device = device;
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    STARTED;
    REQUIRE(context >= contexts && context < std::end(contexts), CUDA_ERROR_INVALID_CONTEXT);
    context_stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    STARTED;
    REQUIRE(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    *context = context_stack.back();
    context_stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    STARTED;
    *context = context_stack.empty() ? nullptr : context_stack.back();
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT;
    NOT_CAPTURING;
    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
    if (size > size_t(setting("STAND_IN_MEMORY", 4l << 30) - counters["bytes"]))
        return CUDA_ERROR_OUT_OF_MEMORY;
    size_t page = getpagesize(), padded = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    size_t usable = (padded / page + 1) * page;
    void *mapping = mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *first = static_cast<char *>(mapping) + page;
    if (mapping == MAP_FAILED || mprotect(first, usable, PROT_READ | PROT_WRITE))
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (!kernels_are_stubs)
        memset(first, STAND_IN_POISON, usable);
    *address = TAG | uint64_t(first + usable - padded);
    allocations[*address] = {size, usable + 2 * page, first - page, context_stack.back()};
    counters["bytes"] += size;
    return CUDA_SUCCESS;
}

// The real one may wait for queued work, but does not promise to.
CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    NOT_CAPTURING;
    REQUIRE(allocations.count(address), CUDA_ERROR_INVALID_VALUE);
    munmap(allocations[address].mapping, allocations[address].mapped);
    counters["bytes"] -= allocations[address].size;
    allocations.erase(address);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned) {
    IN_CONTEXT;
    NOT_CAPTURING;
    *memory = memset(malloc(size), STAND_IN_POISON, size);
    pinned[uint64_t(*memory)] = size;
    counters["pinned bytes"] += size;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *memory) {
    IN_CONTEXT;
    NOT_CAPTURING;
    REQUIRE(pinned.count(uint64_t(memory)), CUDA_ERROR_INVALID_VALUE);
    counters["pinned bytes"] -= pinned.extract(uint64_t(memory)).mapped();
    free(memory);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    ON_STREAM(stream);
    REQUIRE(holding(target, size) && uint64_t(source) <= ADDRESS_MASK, CUDA_ERROR_INVALID_VALUE);
    counters["bytes uploaded"] += size;
    if (is_pinned(source, size))
        return enqueue(stream, copying(target, uint64_t(source), size));
    NOT_CAPTURING;
    std::string staged(static_cast<const char *>(source), size);
    return enqueue(stream, [=] {
        holding(target, size) ? void(memcpy(untagged(target), staged.data(), size))
                              : fail("a copy into memory that has been freed");
    });
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    ON_STREAM(stream);
    REQUIRE(holding(source, size) && uint64_t(target) <= ADDRESS_MASK, CUDA_ERROR_INVALID_VALUE);
    counters["bytes downloaded"] += size;
    if (is_pinned(target, size))
        return enqueue(stream, copying(uint64_t(target), source, size));
    NOT_CAPTURING;
    if (!drain(stream))
        memcpy(target, untagged(source), size);
    return fatal;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    ON_STREAM(stream);
    REQUIRE(holding(target, size) && holding(source, size), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(target + size <= source || source + size <= target, CUDA_ERROR_INVALID_VALUE);
    return enqueue(stream, copying(target, source, size));
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char byte, size_t size, CUstream stream) {
    ON_STREAM(stream);
    REQUIRE(holding(target, size), CUDA_ERROR_INVALID_VALUE);
    return enqueue(stream, [=] {
        holding(target, size) ? void(memset(untagged(target), byte, size))
                              : fail("a fill of memory that has been freed");
    });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_SUPPORTED);
    *stream = new_stream();
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    ON_STREAM(stream);
    streams.erase(stream); // kept in memory, for the events that point at it
    return drain(stream);
}

CUresult cuStreamSynchronize(CUstream stream) {
    ON_STREAM(stream);
    stream->capture_failed = stream->capture;
    REQUIRE(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NOT_CAPTURING;
    return drain(stream);
}

// To wait for a context is to wait for its capturing streams, whatever their thread and mode.
CUresult cuCtxSynchronize() {
    IN_CONTEXT;
    bool any_captures = false;
    for (CUstream stream : streams)
        if (stream->context == context_stack.back() && stream->capture)
            any_captures = stream->capture_failed = true;
    REQUIRE(!any_captures, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    for (CUstream stream : streams)
        if (stream->context == context_stack.back())
            drain(stream);
    return fatal;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
    ON_STREAM(stream);
    return enqueue(stream, [=] { function(data); });
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    IN_CONTEXT;
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ON_STREAM(stream);
    REQUIRE(!stream->capture, CUDA_ERROR_NOT_SUPPORTED);
    *event = {stream, stream->done + stream->queue.size()};
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    ON_STREAM(stream);
    REQUIRE(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    return enqueue(stream, [seen = *event] { seen.stream &&drain(seen.stream, seen.position); });
}

static CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode) {
    REQUIRE(stream && stream != CU_STREAM_LEGACY, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    ON_STREAM(stream);
    REQUIRE(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    // The global mode would make other threads' allocations fail.
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CUDA_ERROR_NOT_SUPPORTED);
    graphs.insert(stream->capture = new CUgraph_st);
    captures_open++;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    CUresult status = begin_capture(stream, mode);
    if (auto function = status ? nullptr : std::exchange(on_capture, nullptr))
        function();
    return status;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ON_STREAM(stream);
    REQUIRE(stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    REQUIRE(captures_open, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    captures_open--;
    *graph = std::exchange(stream->capture, nullptr);
    REQUIRE(!std::exchange(stream->capture_failed, false), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **last,
                                const CUgraphEdgeData **edges, size_t *count) {
    ON_STREAM(stream);
    REQUIRE(stream->capture, CUDA_ERROR_NOT_SUPPORTED);
    static const CUgraphEdgeData plain = {};
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE, *id = uint64_t(stream->capture);
    *graph = stream->capture, *last = &stream->capture->last, *edges = &plain;
    *count = stream->capture->last != nullptr;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long) {
    IN_CONTEXT;
    *ready = new CUgraphExec_st{graph->work, graph};
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT;
    REQUIRE(graphs.erase(graph), CUDA_ERROR_INVALID_VALUE);
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec ready) {
    IN_CONTEXT;
    delete ready;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
    ON_STREAM(stream);
    for (const Work &work : ready->work)
        enqueue(stream, work);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    NOT_CAPTURING;
    REQUIRE(memcmp(image, ELFMAG, SELFMAG) == 0, CUDA_ERROR_INVALID_IMAGE);
    auto path = getenv("STAND_IN_MODULES") + ("/" + std::to_string(stand_in_image_key(image)));
    void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return refuse(CUDA_ERROR_INVALID_IMAGE, dlerror());
    auto *kernel = static_cast<const StandInKernel *>(dlsym(library, "stand_in_kernel"));
    REQUIRE(kernel->sm == setting("STAND_IN_SM", 90), CUDA_ERROR_NO_BINARY_FOR_GPU);
    *module = new CUmod_st{{kernel, context_stack.back()}};
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    REQUIRE(strcmp(module->kernel->name, name) == 0, CUDA_ERROR_NOT_FOUND);
    *function = module;
    return CUDA_SUCCESS;
}

static CUresult kernel_work(const CUDA_KERNEL_NODE_PARAMS &launch, Work *work) {
    CUfunction function = launch.func;
    const StandInKernel *kernel = function->kernel;
    dim3 grid = {launch.gridDimX, launch.gridDimY, launch.gridDimZ};
    dim3 block = {launch.blockDimX, launch.blockDimY, launch.blockDimZ};
    uint64_t threads = 1ull * block.x * block.y * block.z;
    REQUIRE(function->context == context_stack.back(), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(grid.x && grid.y && grid.z && threads, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(threads <= uint64_t(kernel->most_threads) && block.z <= 64, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(launch.kernelParams && !launch.extra, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!launch.sharedMemBytes && kernel->params_size <= 4096, CUDA_ERROR_INVALID_VALUE);
    if (kernels_are_stubs)
        return CUDA_SUCCESS;
    std::vector<uint64_t> words((kernel->params_size + 7) / 8);
    memcpy(words.data(), launch.kernelParams[0], kernel->params_size);
    *work = [=] { run_kernel(*function, grid, block, words); };
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **params, void **extra) {
    ON_STREAM(stream);
    Work work;
    CUresult status = kernel_work({function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                                   shared, params, extra, nullptr, nullptr},
                                  &work);
    return status ? status : enqueue(stream, std::move(work), true);
}

// The node belongs to the graph that was instantiated, which must still exist.
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec ready, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *launch) {
    IN_CONTEXT;
    REQUIRE(graphs.count(ready->original) && node->is_kernel, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(node == &ready->original->nodes.at(node->position), CUDA_ERROR_INVALID_VALUE);
    return kernel_work(*launch, &ready->work[node->position]);
}

// NVRTC asks any driver that it finds for private services, and does without them.
CUresult cuGetExportTable(const void **table, const CUuuid *) {
    *table = nullptr;
    return CUDA_ERROR_NOT_SUPPORTED;
}

// cuda.h renames each function to its current version, so that version is tried first.
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult *result) {
    static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = nullptr;
    for (const char *version : {"_v3", "_v2", ""})
        *function = *function ? *function : dlsym(self, (name + std::string(version)).c_str());
    if (result)
        *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
}
