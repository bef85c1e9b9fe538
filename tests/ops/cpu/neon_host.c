// Runs the kernels' calls under qemu, for neon.py. Usage: neon_host LIBRARY MEMORY_FILE
//
// It prints where it has mapped the file, the library's panel width and its input block. Then, for each line with a
// kernel's name, it runs that kernel on the arguments of the `Call` at the start of the file, and prints a line.
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"

static void *find(void *library, const char *name) {
    void *symbol = dlsym(library, name);
    if (!symbol) errx(1, "%s", dlerror());
    return symbol;
}

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library) errx(1, "%s", dlerror());
    void *(*pool_create)(int64_t) = find(library, "pool_create");
    void (*pool_run)(void *, const Call *, int64_t) = find(library, "pool_run");
    const int64_t *panel_width = find(library, "panel_width"), *input_block = find(library, "input_block");

    int file = open(argv[2], O_RDWR);
    Call *call = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (call == MAP_FAILED) err(1, "%s", argv[2]);
    void *pool = pool_create(1);

    setlinebuf(stdout);
    printf("%ld %ld %ld\n", (long)call, (long)*panel_width, (long)*input_block);
    for (char name[64]; scanf("%63s", name) == 1;) {
        call->kernel = find(library, name);
        pool_run(pool, call, 1);
        puts("done");
    }
}
