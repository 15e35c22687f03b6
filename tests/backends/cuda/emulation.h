// Lets g++ compile CUDA kernels unchanged. It includes nothing, which keeps each compilation quick.
#define __global__
#define __device__
#define __launch_bounds__(threads)
// All shared memory lies in one section, which is filled with NaN before each block.
#define __shared__ static __attribute__((section("shared_memory")))

struct Coordinates { unsigned x, y; };
enum Fault { NO_FAULT, WRONG_ARGUMENT_SIZE, MISALIGNED_VECTOR, DIVERGENT_BARRIER };

// Defined in scheduler.cpp.
extern "C" {
extern Coordinates threadIdx, blockIdx, gridDim;
extern int fault;
void __syncthreads();
void run_grid(void (*thread)(const void*), const void* argument, char* shared_start, char* shared_end);
extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

float floorf(float), sqrtf(float), expf(float), logf(float), tanhf(float);
double floor(double), sqrt(double), exp(double), log(double), tanh(double);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline void check_alignment(const void* address) {
    if ((unsigned long)address % 16) fault = MISALIGNED_VECTOR;
}
struct float4 {
    float x, y, z, w;
    float4(float x, float y, float z, float w) : x(x), y(y), z(z), w(w) {}
    float4(const float4& from) : float4(from.x, from.y, from.z, from.w) { check_alignment(&from); }
    void operator=(const float4& from) { check_alignment(this), x = from.x, y = from.y, z = from.z, w = from.w; }
};
struct double2 {
    double x, y;
    double2(double x, double y) : x(x), y(y) {}
    double2(const double2& from) : double2(from.x, from.y) { check_alignment(&from); }
    void operator=(const double2& from) { check_alignment(this), x = from.x, y = from.y; }
};
#define make_float4 float4
#define make_double2 double2

template <class Argument> Argument parameter_of(void (*kernel)(Argument));

template <auto kernel> void emulate(const void* bytes, unsigned long size) {
    using Argument = decltype(parameter_of(kernel));
    Argument argument;
    if (size != sizeof argument) {
        fault = WRONG_ARGUMENT_SIZE;
        return;
    }
    __builtin_memcpy(&argument, bytes, size);
    auto thread = [](const void* given) { kernel(*(const Argument*)given); };
    run_grid(thread, &argument, __start_shared_memory, __stop_shared_memory);
}
