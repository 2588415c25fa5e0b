// Follows a kernel's source: the way in for the engine, and the hooks that the compiler's checks call.
#include <hardware.cuh>

namespace emulator {

template <class... Parameters> struct Call {
    PLAIT_UNTRACED Call(Parameters... arguments) { ::kernel(arguments...); }
};

template <class... Parameters> PLAIT_PRIMITIVE void call(void (*)(Parameters...), const u64* next) {
    Call<Parameters...>{bit_cast<Parameters>(*next++)...};  // Braces evaluate from left to right.
}

template <class... Parameters> constexpr u64 count(void (*)(Parameters...)) { return sizeof...(Parameters); }

// How the data of each of the undefined-behaviour sanitiser's checks begins.
struct Location {
    const char* file;
    u32 line;
};

}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" PLAIT_UNTRACED void plait_entry(const u64* arguments) { emulator::call(kernel, arguments); }
extern "C" const u64 plait_parameters = emulator::count(kernel);
#pragma GCC visibility pop

// The compiler declares the hooks itself, in ways that vary, so these take only their symbols.
#define PLAIT_QUOTE(text) #text
#define PLAIT_PREFIXED(prefix, name) asm(PLAIT_QUOTE(prefix) name)
#define PLAIT_SYMBOL(name) PLAIT_PREFIXED(__USER_LABEL_PREFIX__, name)

#define PLAIT_CHECK(name, what)                                                                              \
    void plait_##name(const emulator::Location*) PLAIT_SYMBOL("__ubsan_handle_" #name);                    \
    PLAIT_UNTRACED void plait_##name(const emulator::Location* at) {                                         \
        PLAIT_HERE->engine->undefined(__builtin_frame_address(0), at->file, at->line, what);                 \
    }
PLAIT_CHECK(divrem_overflow, "divides an integer by zero, or the least one by -1")
PLAIT_CHECK(out_of_bounds, "indexes past the end of a pack or a table")
PLAIT_CHECK(shift_out_of_bounds, "shifts an integer by its width or more, or by less than nothing")
PLAIT_CHECK(float_cast_overflow, "converts a float to an integer that cannot hold it")
PLAIT_CHECK(add_overflow, "overflows a signed integer")
PLAIT_CHECK(sub_overflow, "overflows a signed integer")
PLAIT_CHECK(mul_overflow, "overflows a signed integer")
PLAIT_CHECK(negate_overflow, "overflows a signed integer")

#ifdef PLAIT_COUNTING
void plait_basic_block() PLAIT_SYMBOL("__sanitizer_cov_trace_pc");
PLAIT_UNTRACED void plait_basic_block() { PLAIT_HERE->engine->basic_block(__builtin_frame_address(0)); }
#endif
