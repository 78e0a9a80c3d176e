// Sums of products of signed bytes by Arm's i8mm, which multiplies two rows by two columns over eight steps.
// A vector of sums is a square: the first row's two columns, and then the second row's.

typedef i8 Pair __attribute__((ext_vector_type(16)));  // eight steps of one row or column, and then of the next
typedef i64 Halves __attribute__((ext_vector_type(2)));

INLINE Pair columns_at(const void *from) {
    Pair loaded;
    __builtin_memcpy(&loaded, from, sizeof loaded);
    return loaded;
}

INLINE Pair rows_at(const i8 *first, const i8 *second) {
    i64 upper, lower;
    __builtin_memcpy(&upper, first, sizeof upper), __builtin_memcpy(&lower, second, sizeof lower);
    return (Pair)(Halves){upper, lower};
}

INLINE vi32 add_square(vi32 sums, Pair rows, Pair columns) {
#ifdef __ARM_FEATURE_MATMUL_INT8
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
#else  // another kind of host checks a cross-build
    typedef i32 Wide __attribute__((ext_vector_type(16)));
    Wide straight = CONVERT(Wide, rows) * CONVERT(Wide, columns);
    Wide crossed = CONVERT(Wide, rows) * CONVERT(Wide, columns.s89abcdef01234567);
    sums += (vi32){
        __builtin_reduce_add(straight.lo), __builtin_reduce_add(crossed.lo),
        __builtin_reduce_add(crossed.hi), __builtin_reduce_add(straight.hi),
    };
#endif
    return sums;
}
