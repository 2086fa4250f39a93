/* What C computes for every class, operator and type. For x86-64 only:
 *
 *   gcc -O0 -ffp-contract=off -fwrapv -o reference reference.c
 *   ./reference > reference.txt
 *
 * For each type it prints a pool of n edge and random values, as bytes in hex,
 * and then a digest of the n*n results of each class and operator. Case (i, j)
 * has value i as target and value j as operand or, when comparing, as compare
 * operand, with value (i+j+1) mod n as operand.
 *
 * Where a digest differs, list the cases on both sides and compare the lists:
 *
 *   ./reference Updating Prod Float80
 *   go test -run 'TestResultsEqualC/Updating_Prod_Float80$' -cases
 *
 * For a longer run, build with -DINTEGERS=500 -DFLOATS=1000 and give
 * go test -reference FILE.
 */
#include <complex.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#if !defined(__x86_64__) || LDBL_MANT_DIG != 64
#error "long double must be the x87 format"
#endif

#ifndef INTEGERS
#define INTEGERS 40
#endif
#ifndef FLOATS
#define FLOATS 160
#endif
#define COUNT(a) (int)(sizeof(a) / sizeof *(a))

typedef unsigned __int128 u128;
typedef unsigned char element[32];

#define OPS(X) \
    X(Sum) X(Prod) X(Min) X(Max) X(And) X(Or) X(Xor) X(LogicalAnd) X(LogicalOr) X(LogicalXor) X(Read) X(Write) \
    X(SwapIfEqual) X(SwapIfNotEqual) X(SwapIfLessEqual) X(SwapIfLess) X(SwapIfGreaterEqual) X(SwapIfGreater) X(SwapMasked)
#define ENUMERATOR(op) op,
#define NAME(op) #op,
enum op { OPS(ENUMERATOR) };
static const char *op_names[] = {OPS(NAME)};

#define COMPLEX_CASES \
    case Sum: t = t + s; break; \
    case Prod: t = t * s; break; \
    case LogicalAnd: t = t && s; break; \
    case LogicalOr: t = t || s; break; \
    case LogicalXor: t = !t != !s; break; \
    case Read: break; \
    case Write: t = s; break; \
    case SwapIfEqual: if (c == t) t = s; break; \
    case SwapIfNotEqual: if (c != t) t = s; break;
#define REAL_CASES COMPLEX_CASES \
    case Min: if (s < t) t = s; break; \
    case Max: if (s > t) t = s; break; \
    case SwapIfLessEqual: if (c <= t) t = s; break; \
    case SwapIfLess: if (c < t) t = s; break; \
    case SwapIfGreaterEqual: if (c >= t) t = s; break; \
    case SwapIfGreater: if (c > t) t = s; break;
#define INTEGER_CASES REAL_CASES \
    case And: t &= s; break; \
    case Or: t |= s; break; \
    case Xor: t ^= s; break; \
    case SwapMasked: t = (s & c) | (t & ~c); break;

#define TYPES(X) \
    X(int8, int8_t, INTEGER) X(int16, int16_t, INTEGER) X(int32, int32_t, INTEGER) X(int64, int64_t, INTEGER) \
    X(uint8, uint8_t, INTEGER) X(uint16, uint16_t, INTEGER) X(uint32, uint32_t, INTEGER) X(uint64, uint64_t, INTEGER) \
    X(Int128, __int128, INTEGER) X(Uint128, u128, INTEGER) \
    X(float32, float, REAL) X(float64, double, REAL) X(Float80, long double, REAL) \
    X(complex64, float complex, COMPLEX) X(complex128, double complex, COMPLEX) X(Complex80, long double complex, COMPLEX)

/* Each returns whether the type has the operator. */
#define APPLY(name, T, kind) \
    static int apply_##name(enum op op, void *target, const void *operand, const void *compare) { \
        T t, s, c; \
        memcpy(&t, target, sizeof t), memcpy(&s, operand, sizeof s), memcpy(&c, compare, sizeof c); \
        switch (op) { kind##_CASES default: return 0; } \
        memcpy(target, &t, sizeof t); \
        return 1; \
    }
TYPES(APPLY)

#define DESCRIBE(name, T, kind) {#name, sizeof(T), kind, apply_##name},
static const struct type {
    const char *name;
    int size;
    enum { INTEGER, REAL, COMPLEX } kind;
    int (*apply)(enum op, void *, const void *, const void *);
} types[] = {TYPES(DESCRIBE)};

/* SplitMix64. */
static uint64_t draw(void) {
    static uint64_t state = 1;
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

static u128 draw128(void) {
    u128 high = draw();
    return high << 64 | draw();
}

static u128 integer_value(int size, int i) {
    u128 top = (u128)1 << (8 * size - 1), middle = (u128)1 << 4 * size;
    u128 edges[] = {0, 1, 2, 3, -1, -2, top, top - 1, top + 1, middle, middle - 1, middle + 1, -middle, middle / 2};
    return i < COUNT(edges) ? edges[i] : draw128();
}

/* The significand has its integer bit at bit 63, and is cut to the format. A long double gets noise for padding. */
static u128 encode(int size, u128 sign, u128 exponent, uint64_t significand) {
    if (size == 4) return sign << 31 | exponent << 23 | significand << 1 >> 41;
    if (size == 8) return sign << 63 | exponent << 52 | significand << 1 >> 12;
    return (u128)draw() << 80 | sign << 79 | exponent << 64 | significand;
}

/* The first SPECIALS values are paired in every way to make complex ones. */
enum { SPECIALS = 9, EDGES = 32 };

static u128 real_value(int size, int i) {
    const int digits = size == 4 ? 24 : size == 8 ? 53 : 64, bias = size == 4 ? 127 : size == 8 ? 1023 : 16383, top = 2 * bias + 1;
    const uint64_t one = 1ull << 63, last = 1ull << (64 - digits), all = -1;
    const struct { int sign, exponent; uint64_t significand; } edges[EDGES] = {
        {0, 0, 0}, {1, 0, 0}, {0, bias, one}, {1, bias + 1, 3ull << 62}, {0, top, one}, {1, top, one},
        {1, top, 7ull << 61}, {0, top - 1, all}, {0, 0, last},
        {1, bias, one}, {0, top, 3ull << 62}, {0, top, one | last}, {1, top - 1, all}, {1, 0, last}, {0, 0, 3 * last},
        {0, 0, all >> 1}, {0, 1, one}, {1, 1, one | last}, {0, bias - 1, one}, {0, bias, one | last}, {0, bias - 1, all},
        /* Half of a last place, and thereabouts. */
        {0, bias - digits, one}, {0, bias - digits, one | last}, {1, bias - digits - 1, one}, {1, bias - digits - 1, one | last},
        {0, top - 1 - digits, one},
        /* For x87: two pseudo-denormals, an unnormal, a pseudo-zero, a pseudo-infinity and a pseudo-NaN. */
        {0, 0, one}, {1, 0, all}, {0, bias, one >> 1}, {0, bias, 0}, {0, top, 0}, {1, top, one >> 1},
    };
    if (i < EDGES) return encode(size, edges[i].sign, edges[i].exponent, edges[i].significand);

    /* Exponents cluster where sums cancel, and where sums and products underflow and overflow. */
    const int clusters[][2] = {
        {bias - 2, 4}, {bias - 2, 4}, {bias - digits - 4, 2 * digits + 8}, {bias - 2 * digits - 4, digits}, {0, 1}, {0, 4},
        {top - 3, 3}, {bias / 2 - digits / 2, digits / 2 + 2}, {bias + bias / 2 - 1, 4}, {1, top - 1},
    };
    const int *cluster = clusters[draw() % COUNT(clusters)], exponent = cluster[0] + draw() % cluster[1];
    /* Runs of zeros and ones make ties and long carries. */
    uint64_t significand = draw(), run = all >> draw() % digits;
    switch (draw() % 5) {
    case 0: significand &= ~run; break;
    case 1: significand |= run; break;
    case 2: significand &= run; break;
    }
    int sign = draw() & 1;
    return encode(size, sign, exponent, exponent ? significand | one : significand >> 1);
}

static void make_value(const struct type *type, int i, unsigned char *out) {
    if (type->kind != COMPLEX) {
        u128 value = type->kind == INTEGER ? integer_value(type->size, i) : real_value(type->size, i);
        memcpy(out, &value, type->size);
        return;
    }
    for (int part = 0, size = type->size / 2; part < 2; part++) {
        int index = i < SPECIALS * SPECIALS ? (part ? i % SPECIALS : i / SPECIALS) : (int)(draw() % (4 * EDGES));
        u128 value = real_value(size, index);
        memcpy(out + part * size, &value, size);
    }
}

#define CANONICAL(T, at) { T x; memcpy(&x, at, sizeof x); if (isnan(x)) x = NAN, memcpy(at, &x, sizeof x); }

/* Settles the two things that C leaves open: which NaN arithmetic gives, and what padding holds. */
static void settle(const struct type *type, enum op op, unsigned char *result) {
    if (type->kind == INTEGER) return;
    int size = type->kind == COMPLEX ? type->size / 2 : type->size;
    for (unsigned char *at = result; at < result + type->size; at += size) {
        if (op == Sum || op == Prod) {
            if (size == 4) CANONICAL(float, at)
            if (size == 8) CANONICAL(double, at)
            if (size == 16) CANONICAL(long double, at)
        }
        if (size == 16) memset(at + 10, 0, 6);
    }
}

static void print_value(const struct type *type, const unsigned char *value, const char *after) {
    for (int i = 0; i < type->size; i++) printf("%02x", value[i]);
    fputs(after, stdout);
}

/* Returns the FNV-1a hash of the results. */
static uint64_t run(const struct type *type, enum op op, element *pool, int n, int list) {
    uint64_t digest = 0xcbf29ce484222325;
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++) {
            const unsigned char *operand = pool[op >= SwapIfEqual ? (i + j + 1) % n : j];
            element result;
            memcpy(result, pool[i], sizeof result);
            type->apply(op, result, operand, pool[j]);
            if (op == Read) memcpy(result, pool[i], sizeof result); /* It stores nothing, so padding stays. */
            else settle(type, op, result);
            for (int k = 0; k < type->size; k++) digest = (digest ^ result[k]) * 0x100000001b3;
            if (list) print_value(type, pool[i], " "), print_value(type, pool[j], " "), print_value(type, result, "\n");
        }
    return digest;
}

int main(int argc, char **argv) {
    static element pool[INTEGERS + FLOATS];
    const char *classes[] = {"Updating", "Fetching", "Comparing"};
    if (argc != 1 && argc != 4) return fputs("usage: reference [CLASS OPERATOR TYPE]\n", stderr), 2;
    for (const struct type *type = types; type < types + COUNT(types); type++) {
        int n = type->kind == INTEGER ? INTEGERS : FLOATS;
        for (int i = 0; i < n; i++) make_value(type, i, pool[i]);
        if (argc == 1) {
            printf("values %s ", type->name);
            for (int i = 0; i < n; i++) print_value(type, pool[i], i < n - 1 ? " " : "\n");
        }
        for (int class = 0; class < 3; class++)
            for (enum op op = Sum; op <= SwapMasked; op++) {
                element scratch = {0};
                if ((class == 2) != (op >= SwapIfEqual) || (class == 0 && op == Read) || !type->apply(op, scratch, scratch, scratch)) continue;
                if (argc == 1)
                    printf("%s %s %s %016lx\n", classes[class], op_names[op], type->name, run(type, op, pool, n, 0));
                else if (!strcmp(argv[1], classes[class]) && !strcmp(argv[2], op_names[op]) && !strcmp(argv[3], type->name))
                    run(type, op, pool, n, 1);
            }
    }
}
