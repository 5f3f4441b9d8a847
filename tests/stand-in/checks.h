// What both stand-ins share.

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define REQUIRE(condition, ...) ((condition) ? void() : violation(__VA_ARGS__))

[[noreturn]] __attribute__((format(printf, 1, 2))) static void violation(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    abort();
}

__attribute__((format(printf, 1, 2))) static void note(const char* format, ...) {
    static FILE* log = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : nullptr;
    if (!log) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(log, format, arguments);
    va_end(arguments);
    fputs("\n", log);
    fflush(log);
}

static bool gpu_is(const char* kind) { return getenv("STAND_IN_GPU") && strstr(getenv("STAND_IN_GPU"), kind); }

template <class T, class U> static CUresult give(T* place, U value) {
    *place = (T)value;
    return CUDA_SUCCESS;
}
