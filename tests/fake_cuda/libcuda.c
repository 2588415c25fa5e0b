// cuda.bindings finds every function of the driver through this one, and Python answers it.

static void* (*resolve)(const char* name, int version);

void set_resolver(void* (*resolver)(const char*, int)) { resolve = resolver; }

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags, int* status) {
    *function = resolve(name, version);
    if (status) *status = !*function;
    return 0;
}
