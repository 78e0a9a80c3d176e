// Writes a camera frame back from the CPU's cache, so that the Adreno sees it. The arguments are those of tinygrad's own.
void cache_flush(char *start, int lines) {
    for (long line = 0; line < lines; line++) __asm__ volatile("dc cvac, %0" ::"r"(start + 64 * line) : "memory");
    __asm__ volatile("dsb sy" ::: "memory");
}
