// A copy on x86 that writes past the cache, which spares reading each line before it is overwritten.

#ifndef __x86_64__  // another kind of host checks a cross-build
INLINE void stream(char *to, const char *from, long count) {
    for (long place = 0; place < count; place++) to[place] = from[place];
}
#else
enum { LINE = 64, PAGE = 4096, PAGES = 4 };
typedef long long Line __attribute__((vector_size(LINE)));

INLINE void move_bytes(char *to, const char *from, long count) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
}

INLINE void stream(char *to, const char *from, long count) {
    long done = MIN((long)(-(unsigned long)to % LINE), count);
    move_bytes(to, from, done);
    // The hardware fetches ahead in each page, so several at once keep more of memory busy.
    for (; done + PAGES * PAGE <= count; done += PAGES * PAGE)
        for (long line = done; line < done + PAGE; line += LINE)
            for (long place = line; place < line + PAGES * PAGE; place += PAGE) {
                Line bytes;
                __builtin_memcpy(&bytes, from + place, LINE);
                __builtin_nontemporal_store(bytes, (Line *)(to + place));
            }
    move_bytes(to + done, from + done, count - done);
    __builtin_ia32_sfence();
}
#endif
