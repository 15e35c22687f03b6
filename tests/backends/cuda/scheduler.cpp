// Runs the threads of a grid one at a time. Each runs as far ahead as the barriers allow, which is what exposes a
// missing barrier. Threads and blocks run in ascending order, or in descending order.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include "emulation.h"

Coordinates threadIdx, blockIdx, gridDim;
int fault;

namespace {

const unsigned MOST_THREADS = 1024, STACK_BYTES = 64 << 10;

// A fiber is started once with ucontext. Later switches use _longjmp, which makes no system call.
struct Fiber {
    jmp_buf resume;
    bool started, finished;
    char stack[STACK_BYTES];
} fibers[MOST_THREADS];

jmp_buf scheduler;
void (*current_thread)(const void*);
const void* current_argument;
unsigned block_threads;
bool backward, has_barriers;

unsigned in_order(unsigned count, unsigned total) { return backward ? total - 1 - count : count; }

void serve() {
    for (;;) {
        current_thread(current_argument);
        fibers[threadIdx.x].finished = true;
        __syncthreads();
    }
}

void advance(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.resume, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    fiber.started = true;
    setcontext(&context);
}

void run_fibers() {
    for (unsigned thread = 0; thread < block_threads; ++thread) fibers[thread].finished = false;
    for (unsigned finished = 0; finished < block_threads;) {
        for (unsigned count = 0; count < block_threads; ++count) {
            Fiber& fiber = fibers[threadIdx.x = in_order(count, block_threads)];
            if (fiber.finished) continue;
            advance(fiber);
            finished += fiber.finished;
        }
        if (finished && finished < block_threads) fault = DIVERGENT_BARRIER;
    }
}

}  // namespace

extern "C" void __syncthreads() {
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

extern "C" void run_grid(void (*thread)(const void*), const void* argument, char* shared_start, char* shared_end) {
    current_thread = thread, current_argument = argument;
    const unsigned blocks = gridDim.x * gridDim.y;
    for (unsigned block = 0; block < blocks; ++block) {
        blockIdx = {in_order(block, blocks) % gridDim.x, in_order(block, blocks) / gridDim.x};
        if (has_barriers) {
            memset(shared_start, 0xff, shared_end - shared_start);
            run_fibers();
        } else {
            for (unsigned count = 0; count < block_threads; ++count) {
                threadIdx.x = in_order(count, block_threads);
                thread(argument);
            }
        }
    }
}

extern "C" int launch(void (*kernel)(const void*, unsigned long), const void* argument, unsigned size,
                      unsigned columns, unsigned rows, unsigned threads, int is_backward, int uses_barriers) {
    gridDim = {columns, rows}, block_threads = threads, backward = is_backward, has_barriers = uses_barriers;
    fault = NO_FAULT;
    kernel(argument, size);
    return fault;
}
