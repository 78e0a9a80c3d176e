// Whether this CPU has what the kernels were compiled for. The rest of the library needs only the oldest of its kind.

#if defined(__x86_64__)
#include <cpuid.h>

static int has_feature(const Feature *feature) {
    unsigned words[4], saved = 0, unused;
    __cpuid(1, words[0], words[1], words[2], words[3]);
    if (words[2] & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
#ifdef __APPLE__
    saved |= saved & 4 ? 0xe0 : 0;  // it saves AVX-512's registers from their first use on
#endif
    if ((saved & feature->registers) != feature->registers) return 0;
    int is_known = __get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3);
    return is_known && words[feature->word] >> feature->bit & 1;
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>

static int has_feature(const Feature *feature) {
    char key[64];
    int found = 0;
    size_t size = sizeof found;
    snprintf(key, sizeof key, "hw.optional.arm.%s", feature->name);
    return !sysctlbyname(key, &found, &size, NULL, 0) && found;
}
#else
#include <sys/auxv.h>

static int has_feature(const Feature *feature) { return getauxval(feature->leaf) >> feature->bit & 1; }
#endif

static int check_features(void) {
    for (const Feature *feature = features; feature->name; feature++)
        if (!has_feature(feature))
            return fail("built for %s, and this CPU lacks %s. Build it here, or with a profile for this CPU.", TARGET, feature->name);
    return 0;
}
